"""vLLM's `prompt_logprobs`: for each token of a prompt but the first, itself and the likeliest, by id."""

from __future__ import annotations

from msgspec import Raw
from msgspec.json import encode

from ...engine.ipc.messages import Token
from ...generate.context import Ticket
from ...generate.parts import Part
from .choices import LOWEST_LOGPROB, token_name
from .responses import RankedLogprob

ENTRY_BYTES = 70  # of JSON, about


class PromptLogprobs:
    """Of one prompt. Like the rest of a plain reply, it is encoded as it comes."""

    def __init__(self, pieces: list[bytes], alternatives: int, ticket: Ticket, *, echoed: bool) -> None:
        self._pieces, self._alternatives, self._ticket = pieces, alternatives, ticket
        self._skip = int(echoed)  # an echo begins with the first token, which nothing predicts
        self._json = bytearray(b"[null")

    def add(self, part: Part) -> None:
        tokens, self._skip = part.tokens[self._skip : part.from_prompt], 0
        data = b"".join(b"," + encode(self._position(token)) for token in tokens)
        self._ticket.hold_reply(len(data))
        self._json += data

    def encoded(self) -> Raw:
        return Raw(self._json + b"]")

    def _position(self, token: Token) -> dict[int, RankedLogprob]:
        ranks = {id: rank for rank, (id, _) in enumerate(token.top, 1)}
        return {
            id: RankedLogprob(max(logprob, LOWEST_LOGPROB), ranks.get(id), token_name(self._pieces[id]))
            for id, logprob in ((token.id, token.logprob), *token.top[: self._alternatives])
        }
