"""The engine's process, and how the front process talks to it."""
