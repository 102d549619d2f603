"""Transport alone: HTTP, SSE and WebSocket. It serves any table of routes, and knows no API's bodies.

listener, connections      the socket
server, access, context    a request's route, its key, and its line in the log
post, or websocket         its life, from its first byte to its last
admission, upload, body    a ticket for the queue, and a JSON object for the route's handler
sse                        a streamed reply
"""
