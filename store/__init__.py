"""Content-addressed objects, records, keys and locks. Knows nothing of models, Prefect or DuckDB."""
