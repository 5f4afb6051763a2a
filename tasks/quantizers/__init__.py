"""The tools that quantize, one module for each. All run as child processes."""
