"""CUDA sources, compiled at start-up. A .cu file holds one kernel, and its header comment is its contract."""
