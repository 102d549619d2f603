"""The engine's tokens to the parts of an answer. No I/O, and nothing of any wire format."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Literal

import msgspec

from ..engine.messages import Output, Token
from ..text.detokenizer import Detokenizer
from ..text.stops import StopStrings
from ..text.vocabulary import Vocabulary
from .errors import ApiError
from .job import Job

# Tokens pile up behind a slow reader. This many, with 20 alternatives each, stay under the 128 KiB that
# some clients allow a line.
PART_TOKENS = 8

FinishReason = Literal["stop", "length"]


class Part(msgspec.Struct):
    """A run of tokens, and the text that they released. That can lag behind them, or be empty."""

    text: str
    tokens: Sequence[Token]
    offsets: list[int]  # where each token starts in the text of the whole answer
    echoed: int = 0  # how many of the tokens, from the first, belong to the prompt
    finish: FinishReason | None = None


def join(parts: list[Part]) -> Part:
    return Part(
        text="".join(part.text for part in parts),
        tokens=[token for part in parts for token in part.tokens],
        offsets=[offset for part in parts for offset in part.offsets],
        echoed=sum(part.echoed for part in parts),
        finish=parts[-1].finish,
    )


class Answer:
    """The parts join to the same text and tokens however the engine's outputs were grouped."""

    def __init__(self, job: Job, vocabulary: Vocabulary) -> None:
        self._job = job
        context = job.prompt if job.continues_prompt and not job.echo else ()
        self._detokenizer = Detokenizer(vocabulary, context)
        self._stops = StopStrings(job.stops)
        self._characters = 0
        self._echoed = 0
        self.new_tokens = 0
        self.finished = False

    def feed(self, output: Output) -> Iterator[Part]:
        """The last part of all, and no other, has a `finish`. It may come before the engine's last output."""
        if self._job.echo:
            for run in _runs(self._tokens_to_echo(output)):
                yield self._echo(run)
        finish = None if output.finish == "error" else output.finish
        runs = _runs(output.tokens) or ([()] if finish else [])
        for index, run in enumerate(runs, 1):
            yield self._write(run, finish if index == len(runs) else None)
            if self.finished:
                return
        if output.finish == "error":
            raise ApiError(output.error or "The engine failed.", status=500)

    def _tokens_to_echo(self, output: Output) -> list[Token]:
        """The engine scores prompt[1:] or nothing. The ids that it does not report go out first."""
        if self._echoed:
            return list(output.prompt_tokens)
        unscored = self._job.prompt[:1] if self._job.score_prompt else self._job.prompt
        return [*(Token(token, 0.0) for token in unscored), *output.prompt_tokens]

    def _echo(self, tokens: Sequence[Token]) -> Part:
        text, offsets = "", []
        for token in tokens:
            offsets.append(self._characters + len(text))
            text += self._detokenizer.feed(token.id, print_special=self._echoed >= self._job.added_tokens)
            self._echoed += 1
        self._characters += len(text)
        return Part(text, tokens, offsets, echoed=len(tokens))

    def _write(self, tokens: Sequence[Token], finish: FinishReason | None) -> Part:
        text, offsets = "", []
        for token in tokens:
            offsets.append(self._characters)
            if token.id not in self._job.stop_ids:
                characters = self._detokenizer.feed(token.id)
                self._characters += len(characters)
                text += self._stops.feed(characters)
                if self._stops.found:
                    break
        if finish and not self._stops.found:
            text += self._stops.feed(self._detokenizer.flush()) + self._stops.flush()
        if self._stops.found:
            tokens, finish = tokens[: len(offsets)], "stop"
        self.new_tokens += len(tokens)
        self.finished = finish is not None
        return Part(text, tokens, offsets, finish=finish)


def _runs(tokens: Sequence[Token]) -> list[Sequence[Token]]:
    return [tokens[start : start + PART_TOKENS] for start in range(0, len(tokens), PART_TOKENS)]
