"""Tensor parallelism: a process for each rank, and the engine's handle on them all."""
