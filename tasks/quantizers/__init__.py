"""The tools that quantize, which table.py lists. All run as child processes."""
