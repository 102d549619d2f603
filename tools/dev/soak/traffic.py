"""What a soak asks, and how each client behaves while it is answered. Everything follows from one seed."""

from __future__ import annotations

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

import msgspec

from ....gpu.spans import PAGE_TOKENS
from ...bench.load_traffic import WORDS, Json
from .answers import SoakReply
from .dialects import APIS, Api

Transport = Literal["plain", "sse", "websocket"]
Ending = Literal["read", "leave", "cancel"]

TRANSPORTS: tuple[Transport, ...] = ("plain", "sse", "websocket")
MIN_SESSION = 8 * PAGE_TOKENS
LONG_ANSWER_TOKENS = 48
ANY_WORDS = "[a-z ]*"  # a grammar with one state, so that an answer can be resumed at any token
# Of 1,000 requests.
SCENARIOS = {
    "read": 747,
    "read slowly": 3,
    "leave early": 60,
    "leave in prefill": 20,
    "leave while decoding": 50,
    "cancel": 60,
    "malformed": 60,
}
_SAMPLINGS: list[Json] = [
    {"temperature": 0},
    {"temperature": 0},
    {"temperature": 0, "repetition_penalty": 1.3},
    {"temperature": 1},
    {"temperature": 0.7, "top_k": 20},
    {"temperature": 1.2, "top_p": 0.9},
    {"temperature": 1, "min_p": 0.05},
]
_UNFILTERED = {"top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1}  # whatever the checkpoint says


@dataclass(eq=False)
class SoakCase:
    """A request that is sent again and again, and its answer when it ran alone."""

    body: Json
    solo: SoakReply = field(default_factory=SoakReply)

    @property
    def kind(self) -> str:
        return "chat.completions" if "messages" in self.body else "completions"

    @property
    def fits_any_api(self) -> bool:
        """The other APIs give one answer to a chat, and no token ids to judge a near-tie by."""
        return "messages" in self.body and not self.body.keys() & {"n", "return_token_ids"}


@dataclass(frozen=True)
class Malformed:
    data: bytes
    status: int
    is_object: bool = False  # so it can be the body of a valid WebSocket message
    route: str = "/v1/completions"


@dataclass(frozen=True)
class ClientAction:
    """One request. A client that leaves or cancels does so after `chunks`, or else after `patience`."""

    scenario: str
    transport: Transport
    case: SoakCase | Malformed
    ending: Ending = "read"
    chunks: int | None = None
    patience: float = 0.0  # as a share of the time that answers are taking
    stall_seconds: float = 0.0  # for which it does not read, once the reply has begun
    api: Api = "completions"


class SoakTraffic:
    def __init__(self, seed: int, cases: int, ids: Sequence[int]) -> None:
        """`ids` are ordinary tokens of the model."""
        self._rng, self._ids = random.Random(seed), ids
        self.short = [self._case(self._rng.randint(1, 8)) for _ in range(cases)]
        self.long = [self._case(LONG_ANSWER_TOKENS, ignore_eos=True) for _ in range(1 + cases // 16)]
        # Some 400 KB of reply, which fills every buffer on the way to a client that is not reading.
        self.bulky = self._scored(4 * PAGE_TOKENS, logprobs=20, n=3)
        self.chats = [self._chat() for _ in range(2 + cases // 8)]  # to be sent through every API
        self._malformed = _malformed()

    @property
    def cases(self) -> list[SoakCase]:
        return [*self.short, *self.long, self.bulky, *self.chats]

    def actions(self) -> Iterator[ClientAction]:
        """The largest replies come first, so that even a short warm-up has memory at its peak."""
        for transport in TRANSPORTS:
            yield ClientAction("read slowly", transport, self.bulky, chunks=1, stall_seconds=0.5)
        while True:
            (scenario,) = self._rng.choices(list(SCENARIOS), list(SCENARIOS.values()))
            action = self._action(scenario, self._rng.choice(TRANSPORTS))
            if (
                action.transport != "websocket"
                and isinstance(case := action.case, SoakCase)
                and case.fits_any_api
            ):
                action = replace(action, api=self._rng.choice(APIS))
            yield action

    def _action(self, scenario: str, transport: Transport) -> ClientAction:
        rng, action = self._rng, partial(ClientAction, scenario, transport)
        if scenario == "read":
            return action(rng.choice(rng.choices([self.short, self.chats, self.long], [37, 12, 1])[0]))
        if scenario == "read slowly":
            endings: list[Ending] = ["read", "leave", "cancel" if transport == "websocket" else "read"]
            return action(self.bulky, rng.choice(endings), 1, 2.0, rng.uniform(0.2, 1))
        if scenario == "leave early":  # a new prompt, so that a cache that never evicts shows as growth
            return action(self._case(8), "leave", None, rng.random() ** 2)
        if scenario == "leave in prefill":  # a prompt that is scored gives a chunk for each step of prefill
            return action(self._scored(3 * PAGE_TOKENS, logprobs=0), "leave", 1, 1.0)
        if scenario == "leave while decoding":
            return action(rng.choice(rng.choice([self.long, self.chats])), "leave", 2, rng.uniform(1, 1.3))
        if scenario == "cancel":
            case, chunks = rng.choice(rng.choice([self.short, self.long])), rng.choice([None, 1, 2])
            return ClientAction(scenario, "websocket", case, "cancel", chunks, rng.random() ** 2)
        usual = transport == "websocket" or rng.random() < 0.6
        return action(rng.choice(self._malformed if usual else _MALFORMED_ELSEWHERE))

    def _chat(self) -> SoakCase:
        text = " ".join(self._rng.choices(WORDS, k=self._rng.randint(1, 12)))
        body = {"messages": [{"role": "user", "content": text}], "max_tokens": self._rng.randint(1, 8)}
        return SoakCase(body | _UNFILTERED | {"temperature": 0})

    def _case(self, max_tokens: int, **fields: Any) -> SoakCase:
        rng = self._rng
        body: Json = {"max_tokens": max_tokens, "seed": rng.randrange(1 << 16)} | _UNFILTERED
        body |= rng.choice(_SAMPLINGS) | self._prompt() | fields
        if rng.random() < 0.1:
            body["n"] = 2
        if rng.random() < 0.3 and not fields:
            body["stop"] = rng.sample(["e", "t", " a", "o ", "in", "s"], 2)
        elif rng.random() < 0.05 and not fields:
            body["response_format"] = {"type": "regex_schema", "regex_schema": ANY_WORDS}
        return SoakCase(body)

    def _prompt(self) -> Json:
        rng, form = self._rng, self._rng.random()
        if form < 0.6:
            text = " ".join(rng.choices(WORDS, k=rng.randint(1, 12)))
            return {"prompt": text} if form < 0.2 else {"messages": [{"role": "user", "content": text}]}
        # These end at a page's edge, or cross it while they decode. Some have the same second page.
        first = rng.choices(self._ids, k=PAGE_TOKENS)
        second = self._ids[:PAGE_TOKENS] if form < 0.7 else []
        return {"prompt": [*first, *second, *first][: PAGE_TOKENS + len(second) + rng.randint(-4, 2)]}

    def _scored(self, tokens: int, **fields: Any) -> SoakCase:
        body = {"prompt": self._rng.choices(self._ids, k=tokens), "echo": True, "max_tokens": 1}
        return SoakCase(body | _UNFILTERED | {"temperature": 0} | fields)


def _malformed() -> list[Malformed]:
    """All for /v1/completions."""
    raw = [b"", b'{"prompt": "a', b"[1, 2]", b'{"prompt": "\xff"}', b'{"prompt": ' + b"[" * 2000]
    refused: list[Json] = [
        {},
        {"prompt": ""},
        {"prompt": [1, "a"]},
        {"prompt": [2**31]},
        {"prompt": "a", "max_tokens": 2**31},
        {"prompt": "a", "temperature": "nan"},
        {"prompt": "a", "logit_bias": {"-1": 1}},
        {"prompt": "a", "stop": ["a"] * 1000},
        {"prompt": "a", "response_format": {"type": "regex_schema", "regex_schema": "("}},
    ]
    return [
        *(Malformed(data, 400) for data in raw),
        *(Malformed(msgspec.json.encode(body), 400, True) for body in refused),
        Malformed(b'{"prompt": "a", "model": "another"}', 404, True),
    ]


_MALFORMED_ELSEWHERE = [
    Malformed(data, status, route=route)
    for route, data, status in (
        ("/v1/responses", b'{"input": "a', 400),
        ("/v1/responses", b'{"input": "a", "tools": [{"type": "web_search"}]}', 400),
        ("/v1/responses", b'{"input": "a", "previous_response_id": "resp_0"}', 400),
        ("/v1/responses", b'{"input": [{"id": "msg_0"}]}', 404),
        ("/v1/messages", b"[1, 2]", 400),
        ("/v1/messages", b'{"messages": [{"role": "user", "content": "a"}]}', 400),
        (
            "/v1/messages",
            b'{"messages": [{"role": "user", "content": [{"type": ""}]}], "max_tokens": 1}',
            400,
        ),
    )
]
