"""CUDA sources, compiled at start-up. Each file's header is its contract."""
