"""The operations in NumPy and float32, which are the reference for all kernels; native/ makes them fast."""
