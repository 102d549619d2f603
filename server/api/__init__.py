"""One thin translator for each API dialect."""
