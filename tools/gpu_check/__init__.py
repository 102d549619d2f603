"""`nybble gpu-check`: the tests that need a real GPU, in one run."""
