"""The engine's tokens to the parts of an answer. No I/O, and nothing of any wire format."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

import msgspec

from ..engine.messages import Output, Token
from ..text.detokenizer import Detokenizer
from ..text.message_parser import MessageParser
from ..text.stops import StopStrings
from ..text.vocabulary import Vocabulary
from .job import Job, Prompt

# Tokens pile up behind a slow reader, and text behind a call that is not yet whole. This many tokens with
# 20 alternatives each, and this many characters, stay under the 128 KiB that some clients allow a line.
PART_TOKENS = 8
PART_CHARACTERS = 4096

FinishReason = Literal["stop", "length", "tool_calls"]


class CallPiece(msgspec.Struct):
    index: int  # of the call, in its answer
    name: str | None  # in the first piece of each call
    arguments: str


class Part(msgspec.Struct, gc=False):
    """A run of tokens, and the text that they released. That can lag behind them, or be empty."""

    text: str = ""
    tokens: Sequence[Token] = ()
    offsets: Sequence[int] = ()  # where each token starts in the text of the whole answer
    finish: FinishReason | None = None
    echoed: int = 0  # how many of the tokens, from the first, belong to the prompt
    reasoning: str = ""
    calls: Sequence[CallPiece] = ()


def join(parts: list[Part]) -> Part:
    calls: list[CallPiece] = []
    for piece in (piece for part in parts for piece in part.calls):
        if piece.name:
            calls.append(CallPiece(piece.index, piece.name, ""))
        calls[-1].arguments += piece.arguments
    return Part(
        text="".join(part.text for part in parts),
        tokens=[token for part in parts for token in part.tokens],
        offsets=[offset for part in parts for offset in part.offsets],
        finish=parts[-1].finish,
        echoed=sum(part.echoed for part in parts),
        reasoning="".join(part.reasoning for part in parts),
        calls=calls,
    )


class Answer:
    """One choice. Its parts join to the same text and tokens however the engine's outputs were grouped."""

    def __init__(self, job: Job, prompt: Prompt, vocabulary: Vocabulary) -> None:
        self.prompt = prompt
        self.new_tokens = 0
        self.cached_tokens = 0
        self.finish: FinishReason | None = None
        self._job = job
        context = prompt.ids if job.continues_prompt and not job.echo else ()
        self._detokenizer = Detokenizer(vocabulary, context, verbatim=bool(job.grammar) and not job.echo)
        self._stops = StopStrings(job.stops)
        parsed = job.tool_use or job.thinking != "never"
        self._parser = MessageParser(job.thinking, job.tool_use) if parsed else None
        self._characters = 0
        self._echoed = 0
        self._calls = 0

    def feed(self, output: Output) -> Iterable[Part]:
        """The last part of all, and no other, has a `finish`. It may come before the engine's last output."""
        if len(output.tokens) == 1 and self.new_tokens and not output.finish:  # nearly every step
            part = self._write(output.tokens, None)
            return self._parsed(part, self._parser) if self._parser else (part,)
        return self._parts(output)

    def _parts(self, output: Output) -> Iterator[Part]:
        self.cached_tokens = self.cached_tokens or output.cached_tokens
        if self._job.echo:
            yield from map(self._echo, _runs(self._tokens_to_echo(output)))
        finish = None if output.finish == "error" else output.finish
        runs = _runs(output.tokens) or ([()] if finish else [])
        for index, run in enumerate(runs, 1):
            part = self._write(run, finish if index == len(runs) else None)
            yield from self._parsed(part, self._parser) if self._parser else (part,)
            if self.finish:
                return

    def _tokens_to_echo(self, output: Output) -> list[Token]:
        """The engine scores prompt[1:] or nothing. The ids that it does not report go out first."""
        if self._echoed:
            return list(output.prompt_tokens)
        unscored = self.prompt.ids[:1] if self._job.scores(self.prompt) else self.prompt.ids
        return [*(Token(token, 0.0) for token in unscored), *output.prompt_tokens]

    def _echo(self, tokens: Sequence[Token]) -> Part:
        text, offsets = "", []
        for token in tokens:
            offsets.append(self._characters + len(text))
            text += self._detokenizer.feed(token.id, print_special=self._echoed >= self.prompt.added_tokens)
            self._echoed += 1
        self._characters += len(text)
        return Part(text, tokens, offsets, echoed=len(tokens))

    def _write(self, tokens: Sequence[Token], finish: FinishReason | None) -> Part:
        job, stops, parser = self._job, self._stops, self._parser
        text, offsets = "", []
        for token in tokens:
            offsets.append(self._characters)
            self.new_tokens += 1
            if token.id in job.stop_ids:
                continue
            shown = job.print_special or token.id in job.marker_ids
            characters = self._detokenizer.feed(token.id, print_special=shown)
            self._characters += len(characters)
            if job.stops and self.new_tokens >= job.min_tokens:
                characters = stops.feed(characters)
            text += characters
            if parser:
                parser.feed(characters)
            if stops.found or (parser and parser.done):
                tokens, finish = tokens[: len(offsets)], "stop"
                break
        if finish:
            rest = "" if stops.found else stops.feed(self._detokenizer.flush()) + stops.flush()
            text += rest
            if parser:
                parser.feed(rest, last=True)
            self.finish = "stop" if stops.found else finish
        return Part(text, tokens, offsets, self.finish)

    def _parsed(self, raw: Part, parser: MessageParser) -> list[Part]:
        """In place of a part of raw text, one or more that each hold one kind."""
        reasoning, content, calls = parser.take()
        if (
            not (calls or self.finish or (reasoning and content))
            and len(reasoning or content) < PART_CHARACTERS
        ):
            raw.text, raw.reasoning = content, reasoning
            return [raw]
        parts = [Part(reasoning=text) for text in _slices(reasoning)] + list(map(Part, _slices(content)))
        for name, arguments in calls:
            for start, text in enumerate(_slices(arguments)):
                parts.append(Part(calls=[CallPiece(self._calls, None if start else name, text)]))
            self._calls += 1
        if self.finish and self._calls and (self.finish == "stop" or parser.done):
            self.finish = "tool_calls"
        parts = parts or [Part()]
        parts[0].tokens, parts[0].offsets, parts[-1].finish = raw.tokens, raw.offsets, self.finish
        return parts


def _runs(tokens: Sequence[Token]) -> list[Sequence[Token]]:
    return [tokens[start : start + PART_TOKENS] for start in range(0, len(tokens), PART_TOKENS)]


def _slices(text: str) -> list[str]:
    return [text[start : start + PART_CHARACTERS] for start in range(0, len(text), PART_CHARACTERS)]
