"""The OpenAI-compatible routes, over plain HTTP, SSE and WebSocket. A request passes through, in order:

routes, websocket          its transport, its key and its line in the log
admission, upload, body    a place in the queue, and a JSON object
fields, requests           a checked request
job                        token ids, and all else that the engine needs
reply                      the engine
answer, choices            text, and then OpenAI's JSON

`service.py` joins the steps, and is the place to start reading.
"""
