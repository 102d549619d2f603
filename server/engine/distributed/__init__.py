"""Tensor parallelism: a process for each rank, which the engine drives as one runner."""
