"""The chat page. Its files are served as they are written, and hold nothing that needs a key."""
