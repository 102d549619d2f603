"""`nybble gpu-check`: all that only a real card can show, in one run."""
