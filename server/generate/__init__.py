"""The neutral request, and the stream of events that answers it."""
