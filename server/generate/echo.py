"""A prompt, as the first parts of its answers."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence

from ..engine.ipc.client import token_bytes
from ..engine.ipc.messages import Token
from ..text.tokenizer.detokenizer import Detokenizer
from .context import Ticket
from .parts import Part, runs, slices
from .prepare import PreparedRequest, TokenizedPrompt

TEXT_TOKENS = 256  # are decoded at a time, when only their text is sent


class Echo:
    """It is made once, as the prompt's first choice is answered, and kept until the last has read it."""

    def __init__(self, request: PreparedRequest, prompt: TokenizedPrompt, ticket: Ticket) -> None:
        self.begun = False
        self.parts: list[Part] = []
        self._request, self._prompt, self._hold = request, prompt, ticket.hold_reply
        self._detokenizer = Detokenizer(request.vocabulary)
        self._readers = request.n
        self._tokens = self._characters = self._bytes = 0

    def feed(self, scored: Sequence[Token]) -> Iterator[Part]:
        """The engine scores prompt[1:] or nothing."""
        self.begun = True
        for part in self._scored(scored) if self._request.score_prompt else self._text():
            if self._readers > 1:
                self.parts.append(part)
                size = len(part.text) + token_bytes(part.tokens)
                self._hold(size)
                self._bytes += size
            yield part

    def release(self) -> tuple[Detokenizer, int]:
        """For a choice that has read it all: a detokenizer to continue with, and the characters so far."""
        self._readers -= 1
        if not self._readers:
            self.parts = []
            self._hold(-self._bytes)
        return copy.copy(self._detokenizer), self._characters

    def _text(self) -> Iterator[Part]:
        ids = self._prompt.ids
        while run := ids[self._tokens : self._tokens + TEXT_TOKENS]:
            yield from map(Part, slices("".join(map(self._decode, run))) or [""])

    def _scored(self, scored: Sequence[Token]) -> Iterator[Part]:
        for run in runs(scored if self._tokens else (Token(self._prompt.ids[0], 0.0), *scored)):
            text, offsets = "", []
            for token in run:
                offsets.append(self._characters)
                text += self._decode(token.id)
            yield Part(text, run, offsets, from_prompt=len(run))

    def _decode(self, token: int) -> str:
        text = self._detokenizer.feed(token, print_special=self._tokens >= self._prompt.added_tokens)
        self._tokens += 1
        self._characters += len(text)
        return text
