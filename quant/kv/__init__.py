"""Quantizing the KV cache."""
