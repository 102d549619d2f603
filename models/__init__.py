"""Configs, checkpoints and the one decoder that serves every family."""
