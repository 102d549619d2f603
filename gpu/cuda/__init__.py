"""Our CUDA kernels behind the device interface: compiler, launchers and the CuPy driver."""
