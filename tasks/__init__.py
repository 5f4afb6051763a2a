"""The computations: reading, tokenizing, cutting windows, mixing and scoring."""
