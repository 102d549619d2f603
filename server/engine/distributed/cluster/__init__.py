"""Ranks on a Ray cluster. Call `joining.join` before importing the modules that import Ray."""
