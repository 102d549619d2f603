"""The `cpu` device's vector kernels: C++ in core/, compiled at first start. Weights stay packed."""
