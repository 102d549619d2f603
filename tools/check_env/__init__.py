"""`nybble check_env`: what this machine has, what is in conflict, and whether the kernels are right."""
