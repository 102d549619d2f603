"""The engine's tokens to the parts of an answer: detokenizing, stop strings, reasoning and tool calls."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from ..engine.ipc.messages import Output, Token
from ..text.stops import StopStrings
from ..text.tokenizer.detokenizer import Detokenizer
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
        self._stops = StopStrings(request.stops)
        parsed = request.tool_use or request.thinking != "never"
        self._parser = MessageParser(request.thinking, request.tool_use) if parsed else None
        self._characters = self._calls = 0
        self._echo = echo  # until all of it is sent
        self._makes_echo = echo is not None and not echo.begun

    @property
    def stop_string(self) -> str | None:
        """The one that ended it, if any did."""
        return self._stops.matched

    def feed(self, output: Output) -> Iterable[Part]:
        """The last part of all, and no other, has a `finish`. It may come before the engine's last output."""
        if len(output.tokens) == 1 and self.new_tokens and not output.finish:  # nearly every step
            part = self._decode(output.tokens, None)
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
            if request.stops and self.new_tokens >= request.min_tokens:
                characters = stops.feed(characters)
            text += characters
            if parser:
                parser.feed(characters)
            if stops.found or (parser and parser.done):
                tokens, finish = tokens[: len(offsets)], "stop"
                break
        if finish:
            rest = "" if stops.found else stops.feed(self._detokenizer.flush()) + stops.flush()
            rest += stops.matched if stops.matched and request.includes_stop else ""
            text += rest
            if parser:
                parser.feed(rest, last=True)
            self.finish = "stop" if stops.found else finish
            if request.omit_stop_token and tokens and tokens[-1].id in request.stop_ids:
                tokens = tokens[:-1]
        return Part(text, tokens, offsets, self.finish)

    def _parsed(self, raw: Part, parser: MessageParser) -> list[Part]:
        """In place of a part of raw text, one or more that each hold one kind."""
        reasoning, content, calls = parser.take()
        reasoning = reasoning if self._request.shows_reasoning else ""
        one_kind = not (calls or self.finish or (reasoning and content))
        if one_kind and len(reasoning or content) < PART_CHARACTERS:
            raw.text, raw.reasoning = content, reasoning
            return [raw]
        parts = [Part(reasoning=text) for text in slices(reasoning)] + list(map(Part, slices(content)))
        for name, arguments in calls:
            for start, text in enumerate(slices(arguments)):
                parts.append(Part(calls=[ToolCallDelta(self._calls, None if start else name, text)]))
            self._calls += 1
        if self.finish and self._calls and (self.finish == "stop" or parser.done):
            self.finish = "tool_calls"
        parts = parts or [Part()]
        parts[0].tokens, parts[0].offsets, parts[-1].finish = raw.tokens, raw.offsets, self.finish
        return parts
