"""Our CUDA kernels behind the device interface: compiler, launchers and the driver for a real card."""
