"""Calibration sets: recipes, the packers that turn documents into rows, exports, and the overlap check."""
