"""Prefect tasks, the local server and Dask."""
