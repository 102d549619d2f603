"""`nybble bench soak`: rough traffic for a server of its own, with every answer and resource checked."""
