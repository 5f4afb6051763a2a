"""The Python API. Import its names from `lossbook` itself."""
