"""Fuzzers for the parsers that nybble has of its own. `make fuzz` runs them; see `__main__.py`."""
