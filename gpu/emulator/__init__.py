"""A driver that executes our kernels' PTX on the CPU, and stops at the first hazard."""
