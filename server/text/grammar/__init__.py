"""Structured output: from JSON schemas, patterns and tools to a grammar."""
