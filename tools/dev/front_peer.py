"""Both ends of `nybble bench front`: the clients, and what gives them a token each step.

    python -m nybble.tools.dev.front_peer engine|clock API SOCKET_DESCRIPTOR PORT STREAMS TOKENS

As `engine` it speaks the engine's protocol on the socket. As `clock` it writes a byte there for each step.
"""

from __future__ import annotations

import socket
import sys
from collections.abc import Callable
from typing import BinaryIO, NamedTuple

import msgspec

from ...server.engine.ipc.messages import Generate, Output, Stats, StepOutputs, Token
from ...server.engine.ipc.wire import Channel, frame

PATIENCE_SECONDS = 120
_WORD_IDS = range(256, 316)  # runs of letters, in the synthetic checkpoint


class Api(NamedTuple):
    route: str
    conversation: str  # the field
    token: bytes  # is in the event of each token, and in no other
    last: bytes  # is in the last event


APIS = {
    "chat": Api("/v1/chat/completions", "messages", b'"delta"', b"[DONE]"),
    "responses": Api("/v1/responses", "input", b"output_text.delta", b"response.incomplete"),
    "messages": Api("/v1/messages", "messages", b"text_delta", b"message_stop"),
}


class Received(msgspec.Struct):
    events: list[list[bytes]]  # of the first stream: those up to each token's, and then the rest
    total_bytes: int  # of all streams' events


def main() -> None:
    api = APIS[sys.argv[2]]
    descriptor, port, streams, tokens = map(int, sys.argv[3:])
    front = socket.socket(fileno=descriptor)
    clients = [_ask(api, port, tokens) for _ in range(streams)]
    for client in clients:
        if b" 200 " not in (status := client.readline()):
            sys.exit(f"the server answered {status!r}")
        while client.readline().strip():
            pass
    step = _engine(front, streams, tokens) if sys.argv[1] == "engine" else lambda _: front.sendall(b".")

    received = Received([], 0)
    for index in range(tokens + 1):
        if index < tokens:
            step(index)
        # Last first: a reader that waited on each stream in turn would make each write pay to wake it.
        mark = api.token if index < tokens else api.last
        events = [_events_until(mark, client) for client in reversed(clients)]
        received.events.append(events[-1])
        received.total_bytes += sum(len(event) for each in events for event in each)
    sys.stdout.buffer.write(msgspec.msgpack.encode(received))


def _ask(api: Api, port: int, tokens: int) -> BinaryIO:
    messages = [{"role": "user", "content": "Tell me a story."}]
    body = msgspec.json.encode({api.conversation: messages, "max_tokens": tokens, "stream": True})
    head = f"POST {api.route} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
    with socket.create_connection(("127.0.0.1", port), PATIENCE_SECONDS) as connection:
        connection.sendall(head.encode() + body)
        return connection.makefile("rb")  # which keeps it open


def _engine(front: socket.socket, streams: int, tokens: int) -> Callable[[int], None]:
    channel = Channel(front)
    ids = [msgspec.msgpack.decode(channel.receive(), type=Generate).id for _ in range(streams)]
    front.setblocking(True)

    def step(index: int) -> None:
        said = (Token(_WORD_IDS[index % len(_WORD_IDS)], -1.0),)
        outputs = [Output(id, said, finish="length" if index == tokens - 1 else None) for id in ids]
        front.sendall(frame(StepOutputs(outputs, Stats(running=streams))))

    return step


def _events_until(mark: bytes, client: BinaryIO) -> list[bytes]:
    """Each is one chunk of HTTP's chunked encoding."""
    events: list[bytes] = []
    while not (events and mark in events[-1]):
        event = client.read(int(client.readline(), 16) + 2).removesuffix(b"\r\n")
        if not event.startswith(b":"):
            events.append(event)
    return events


if __name__ == "__main__":
    main()
