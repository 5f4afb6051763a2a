"""How each engine is set up for a model, and loads it. The scorers themselves are in `tasks/engines`."""
