"""Quantizing weights: AWQ, round to nearest, and SmoothQuant."""
