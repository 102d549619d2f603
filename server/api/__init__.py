"""One thin translator for each API: its bodies into the neutral request, and the stream's parts back out.

To add an API, write its handlers and its `Dialect`, and give each handler a line in `routes.py`.
"""
