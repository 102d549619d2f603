"""Tiny checkpoints made from a seed."""
