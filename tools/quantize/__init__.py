"""`nybble quantize` and `nybble calibrate`."""
