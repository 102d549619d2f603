"""The OpenAI-compatible routes, over plain HTTP, SSE and WebSocket."""
