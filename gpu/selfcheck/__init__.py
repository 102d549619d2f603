"""Compares the kernels with the NumPy reference, on the device that will serve, before it serves."""
