"""Benchmarks of the kernels, the engine and a running server. `command.py` lists them."""
