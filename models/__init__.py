"""Configs, checkpoints, blocks, and the one decoder that runs them for every family."""
