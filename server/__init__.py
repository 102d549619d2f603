"""From a request to its tokens: HTTP in front, text in between, the engine behind."""
