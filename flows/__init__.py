"""Prefect flows that compose the tasks, with the local server, schedules and the Dask runner."""
