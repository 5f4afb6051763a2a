"""The DuckDB catalog: its schema, publishing and safe querying."""
