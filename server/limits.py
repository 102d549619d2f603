"""The server's limits and deadlines. docs/reliability.md says what happens past each."""

from __future__ import annotations

# One request
BODY_BYTES = 4 << 20  # once decompressed; also of a WebSocket's message
BODY_BYTES_PER_TOKEN = 32  # more, for each token of the session length
IMAGE_BODY_BYTES = 64 << 20  # more again, for a vision model
MAX_NESTING = 256  # levels of JSON
MAX_CONTAINERS = 1 << 18  # arrays and objects, which cost the most to parse
MAX_SEPARATORS = 4 << 20  # commas and quotes: a bound on the values in a body that has room for images
MAX_MESSAGES = 16_384
MAX_TOOLS = 512
MAX_STOPS = 64
MAX_STOP_CHARACTERS = 1024
MAX_BAD_WORD_CHARACTERS = 128
MAX_ALLOWED_TOKENS = 1 << 19
MAX_SALT_CHARACTERS = 1024
MAX_SAMPLES = 128  # `n`
MAX_CHOICES = 1024  # prompts times samples
MAX_EMBEDDINGS = 2048  # inputs
MAX_REPLY_BYTES = 256 << 20  # made and not yet sent: all of a plain reply, or the backlog of a stream

# All the open requests together
DEFAULT_QUEUE = 8192  # sequences, running or waiting
QUEUE_BYTES = 256 << 20  # of their bodies, parsed or tokenized
QUEUE_BODIES = 16  # or room for this many of the largest bodies, if that is more
REPLIES_BYTES = 512 << 20
STORE_BYTES = 256 << 20  # of finished responses, for `previous_response_id`
RETRY_SECONDS = 1
MAX_LOGGED_CHARACTERS = 200  # of a path, or a client's X-Request-Id
MAX_LOGGED_FIELDS = 100  # names of unknown fields
TOKENIZER_THREADS = 3
SLICE_TOKENS = 1 << 16  # that one call works on while it holds the GIL
LARGE_TEXT_BYTES = 256 << 10  # larger texts share one more thread, as each can take hundreds of MB

# One WebSocket
MAX_OPEN_REQUESTS = 4096
MAX_ID_CHARACTERS = 256
HEARTBEAT_SECONDS = 60.0
OUTBOX_MESSAGES = 256

# Slow clients
HEADER_SECONDS = 620.0  # it also closes idle connections, which a load balancer may keep for 600 s
BODY_SECONDS = 30.0
BODY_BYTES_PER_SECOND = 64 << 10  # a body gets another second for each this many bytes
MAX_UNREAD_STEPS = 16_384  # that a reader may fall behind the engine
STALLED_READER_SECONDS = 120

# The watchdog
UNHEALTHY_SECONDS = 3.0  # with no sign of life from the engine: /health fails
SILENCE_SECONDS = 10.0  # and now it is ended
LOAD_STALL_SECONDS = 600.0  # in start-up, with no CPU used

# Stopping
DEFAULT_GRACE_SECONDS = 25.0  # with the next two, within the 30 s that Kubernetes gives
EXIT_SECONDS = 1.5  # for the engine's process to end once its socket has closed; then it is killed
GOODBYE_SECONDS = 0.5  # for open connections to send what they have left; aiohttp may spend it three times
