"""The engine's tokens to the parts of an answer: detokenizing, stop strings, reasoning and tool calls."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from ..engine.ipc.messages import Output, Token
from ..text.stops import StopStrings
from ..text.tokenizer.detokenizer import Detokenizer
from ..text.tools.calls import Call
from ..text.tools.parser import MessageParser
from .echo import Echo
from .parts import PART_CHARACTERS, FinishReason, Part, ToolCallDelta, runs, slices
from .prepare import PreparedRequest, TokenizedPrompt


class Answer:
    """One choice. Its parts join to the same text and tokens however the engine's outputs were grouped."""

    def __init__(self, request: PreparedRequest, prompt: TokenizedPrompt, echo: Echo | None) -> None:
        self.prompt = prompt
        self.new_tokens = self.cached_tokens = 0
        self.finish: FinishReason | None = None
        self._request = request
        context = prompt.ids if request.continues and not request.echo else ()
        verbatim = bool(request.grammar) and not request.echo
        self._detokenizer = Detokenizer(request.vocabulary, context, verbatim=verbatim)
        self._stops = StopStrings(request.stops, inclusive=request.includes_stop)
        self._answer_stops = StopStrings(request.answer_stops, inclusive=request.includes_stop)
        self._parser = request.message_format and MessageParser(
            request.thinking,
            request.tool_use,
            request.message_format,
            self._answer_stops if request.answer_stops else None,
            inline=request.reasoning == "inline",
            continues=request.continues,
        )
        # Whether a token's text, unless it is a stop token, is all that there is to its part.
        self._plain = not (request.stops or self._parser or request.marker_ids or request.print_special)
        self._special_stop: str | None = None
        self._characters = self._calls = 0
        self._echo = echo  # until all of it is sent
        self._makes_echo = echo is not None and not echo.begun

    @property
    def stop_string(self) -> str | None:
        """The one that ended it, if any did."""
        return self._answer_stops.matched or self._stops.matched or self._special_stop

    def feed(self, output: Output) -> Iterable[Part]:
        """The last part of all, and no other, has a `finish`. It may come before the engine's last output."""
        if len(tokens := output.tokens) == 1 and self.new_tokens and not output.finish:  # nearly every step
            if self._plain and (id := tokens[0].id) not in self._request.stop_ids:
                text, offset = self._detokenizer.feed(id), self._characters
                self.new_tokens += 1
                self._characters = offset + len(text)
                return (Part(text, tokens, [offset]),)
            part = self._decode(tokens, None)
            return self._parsed(part, self._parser) if self._parser else (part,)
        return self._parts(output)

    def _parts(self, output: Output) -> Iterator[Part]:
        self.cached_tokens = self.cached_tokens or output.cached_tokens
        finish = None if output.finish == "error" else output.finish
        groups = runs(output.tokens) or ([()] if finish else [])
        if echo := self._echo:
            yield from echo.feed(output.prompt_tokens) if self._makes_echo else echo.parts
            if groups:
                (self._detokenizer, self._characters), self._echo = echo.release(), None
        else:
            yield from (Part(tokens=run, from_prompt=len(run)) for run in runs(output.prompt_tokens))
        for index, run in enumerate(groups, 1):
            part = self._decode(run, finish if index == len(groups) else None)
            yield from self._parsed(part, self._parser) if self._parser else (part,)
            if self.finish:
                return

    def _decode(self, tokens: Sequence[Token], finish: FinishReason | None) -> Part:
        request, stops, parser = self._request, self._stops, self._parser
        text, offsets = "", []
        for token in tokens:
            offsets.append(self._characters)
            self.new_tokens += 1
            is_stop = token.id in request.stop_ids
            if is_stop and not request.includes_stop:
                continue
            shown = request.print_special or (token.id in request.marker_ids and not is_stop)
            characters = self._detokenizer.feed(token.id, print_special=shown)
            self._characters += len(characters)
            may_stop = self.new_tokens >= request.min_tokens
            if request.stops and may_stop:
                characters = stops.feed(characters)
            text += characters
            if parser:
                parser.feed(characters, may_stop=may_stop)
            if stops.found or (parser and parser.done):
                tokens, finish = tokens[: len(offsets)], "stop"
                break
        if finish:
            rest = "" if stops.found else stops.feed(self._detokenizer.flush()) + stops.flush()
            text += rest
            if parser:
                parser.feed(rest, last=True, truncated=finish == "length")
            if finish == "stop" and tokens:
                self._special_stop = request.special_stops.get(tokens[-1].id)
            self.finish = "stop" if self.stop_string else finish
            if request.omit_stop_token and tokens and tokens[-1].id in request.stop_ids:
                tokens = tokens[:-1]
        return Part(text, tokens, offsets, self.finish)

    def _parsed(self, raw: Part, parser: MessageParser) -> list[Part]:
        """In place of a part of raw text, one or more that each hold one kind."""
        reasoning, content, calls = parser.take()
        reasoning = "" if self._request.reasoning == "hidden" else reasoning
        one_kind = not (calls or self.finish or (reasoning and content))
        if one_kind and len(reasoning or content) < PART_CHARACTERS:
            raw.text, raw.reasoning = content, reasoning
            return [raw]
        going_on = bool(calls) and calls[0].name is None  # so it comes before any text
        parts = [
            *self._deltas(calls[:going_on]),
            *(Part(reasoning=text) for text in slices(reasoning)),
            *map(Part, slices(content)),
            *self._deltas(calls[going_on:]),
        ]
        # Clients run every call that they were sent, so none may have broken off.
        if self.finish == "stop" and 0 < parser.whole_calls == self._calls:
            self.finish = "tool_calls"
        parts = parts or [Part()]
        parts[0].tokens, parts[0].offsets, parts[-1].finish = raw.tokens, raw.offsets, self.finish
        return parts

    def _deltas(self, calls: Sequence[Call]) -> Iterator[Part]:
        for name, arguments in calls:
            self._calls += name is not None
            for start, text in enumerate(slices(arguments)):
                yield Part(calls=[ToolCallDelta(self._calls - 1, None if start else name, text)])
