"""The largest requests that the limits allow: one kind for each way in which a request's cost multiplies."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from ....gpu.sampling import MAX_BIASES, MAX_TOP_LOGPROBS
from ....server import limits
from ....server.api.openai.choices import ChatChoices
from ....server.limits import MAX_CHOICES, MAX_MESSAGES, MAX_SAMPLES
from ...bench.load_traffic import WORDS, Json

CHAT, COMPLETIONS, WEBSOCKET = "/v1/chat/completions", "/v1/completions", "/v1/ws"
ROOM_BYTES = limits.BODY_BYTES - 1000  # for a body's bulk


@dataclass(frozen=True)
class Hog:
    """So many clients send this again and again. On a WebSocket, each sends it as often as it may at once."""

    name: str
    route: str
    body: Callable[[], Json]
    clients: int = 4
    ends: Literal["answered", "too long", "unread"] = "answered"


def hogs(session_len: int, ids: Sequence[int], seed: int) -> Iterator[Hog]:
    """`ids` are ordinary tokens of the model."""
    rng, widest = random.Random(seed), len(f"{max(ids)},")
    prompts, alternatives = MAX_CHOICES // MAX_SAMPLES, MAX_TOP_LOGPROBS
    long_answer = {"max_tokens": session_len // 2, "ignore_eos": True}
    chat = {"messages": [{"role": "user", "content": "Go on."}], "n": MAX_SAMPLES} | long_answer

    def text() -> str:
        words = " ".join(rng.choices(WORDS, k=1000))
        return (words * (ROOM_BYTES // len(words) + 1))[:ROOM_BYTES]

    def tokens(count: int) -> Json:
        length = min(session_len - 16, ROOM_BYTES // widest // count - 1)
        return {"prompt": [rng.choices(ids, k=length) for _ in range(count)], "max_tokens": 16}

    def samples(**fields: object) -> Callable[[], Json]:
        return lambda: tokens(prompts) | {"n": MAX_SAMPLES} | fields

    def messages() -> Json:
        turn = text()[: ROOM_BYTES // MAX_MESSAGES - 40]
        roles = ["user", "assistant"] * (MAX_MESSAGES // 2)
        return {"messages": [{"role": role, "content": turn} for role in roles]}

    def scores() -> Json:
        each = MAX_SAMPLES * (1 + alternatives) * ChatChoices.logprob_bytes
        most = min(limits.MAX_REPLY_BYTES // each, session_len // 2)
        return chat | {"max_tokens": most, "logprobs": True, "top_logprobs": alternatives}

    def steered() -> Json:
        fields = {f"{rng.choice(WORDS)}{n}": {"type": "string", "maxLength": n + 1} for n in range(2000)}
        schema = {"type": "object", "properties": fields, "required": list(fields)}
        return chat | {
            "ignore_eos": False,
            "response_format": {"type": "json_schema", "json_schema": {"name": "large", "schema": schema}},
            "stop": [f"{n:#>{limits.MAX_STOP_CHARACTERS}}" for n in range(limits.MAX_STOPS)],
            "logit_bias": dict.fromkeys(map(str, range(min(MAX_BIASES, max(ids)))), 0.1),
        }

    arrays, requests = limits.MAX_CONTAINERS, limits.MAX_OPEN_REQUESTS
    unread = {"prompt": ["Go on."] * prompts, "n": MAX_SAMPLES, "logprobs": alternatives, "stream": True}
    yield Hog("a text that fills the body", COMPLETIONS, lambda: {"prompt": text()}, 16, "too long")
    yield Hog(f"{MAX_MESSAGES:,} messages", CHAT, messages, ends="too long")
    yield Hog(f"{arrays:,} arrays", COMPLETIONS, lambda: {"prompt": "a", "user": [[0]] * (arrays - 9)})
    yield Hog("/tokenize, with names", "/tokenize", lambda: {"prompt": text(), "return_token_strs": True})
    yield Hog("/detokenize", "/detokenize", lambda: {"tokens": rng.choices(ids, k=ROOM_BYTES // widest)})
    yield Hog(f"{MAX_CHOICES:,} prompts", COMPLETIONS, lambda: tokens(MAX_CHOICES))
    yield Hog(f"{prompts} long prompts, n {MAX_SAMPLES}", COMPLETIONS, samples())
    yield Hog("the same, only echoed", COMPLETIONS, samples(echo=True, max_tokens=0))
    yield Hog("the same, scored", COMPLETIONS, samples(echo=True, logprobs=alternatives, stream=True))
    yield Hog(f"n {MAX_SAMPLES}, {alternatives} alternatives, plain", CHAT, scores)
    yield Hog("such a stream, never read", COMPLETIONS, lambda: unread | long_answer, ends="unread")
    yield Hog(f"n {MAX_SAMPLES}, a schema, stops and biases", CHAT, steered)
    yield Hog(f"{requests:,} requests on a WebSocket", WEBSOCKET, lambda: {"prompt": "Go on."}, 1)
