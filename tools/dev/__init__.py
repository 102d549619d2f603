"""What only nybble's developers run, and the synthetic checkpoints that tests and checks use."""
