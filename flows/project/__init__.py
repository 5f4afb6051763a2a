"""`lossbook.toml`: its form, the run that it describes, and its schedules."""
