"""The operations in NumPy and float32: the reference for the kernels, and a device for any machine."""
