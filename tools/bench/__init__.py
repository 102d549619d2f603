"""Benchmarks of kernels, of decoding and of a running server."""
