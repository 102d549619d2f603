"""Splits an assistant's text, as it arrives, into reasoning, content and calls of tools."""

from __future__ import annotations

import re

from ..stops import StopStrings
from .calls import Call, CallReader, CallStart, starts_of
from .formats import MessageFormat, Thinking, ToolUse, words
from .scanner import Reading, Scanner

# A call in a thought was meant, and not rehearsed, if the text ends this soon after it with no answer.
MAX_CHARACTERS_AFTER_CALL = 200
_ANY, _BACKTICKS, _LANGUAGE = re.compile(".*", re.DOTALL), re.compile("`*"), re.compile(r"\w*")
_FENCE = 3  # backticks, or more


class MessageParser:
    """The result does not depend on how the text is chunked, and takes time linear in it.

    Nothing is dropped but the markers of reasoning or a call, and the whitespace beside them. A call that
    breaks off comes out as content. If its arguments had begun to stream, they stay unfinished JSON.
    """

    def __init__(
        self,
        thinking: Thinking,
        use: ToolUse | None,
        format: MessageFormat | None = None,
        stops: StopStrings | None = None,
        *,
        inline: bool = False,
        continues: bool = False,
    ) -> None:
        """`stops` end the text after the thought. `inline` leaves the thought in the content, with markers.

        If the text `continues` a message that the prompt has begun, whitespace at its start is kept.
        """
        self.done = False  # a stop string has come, or the one call that was allowed
        self._format, self._inline = format or MessageFormat(), inline
        self._scanner = Scanner()
        self._calls = CallReader(self._scanner, use) if use else None
        self._first_starts, self._starts = starts_of(use.format, use.enforced) if use else ([], [])
        marked = [start for start in self._starts if start.opening and not start.proof]
        self._starts_in_thought = [] if use and use.enforced else marked
        # Code may quote a call. It was meant only if the text ends with it, and the code was left open.
        self._starts_in_code = [
            start._replace(proof=("end",)) for start in self._starts if start.proof != ("marker",)
        ]
        self._tracks_code = bool(use and not use.enforced)
        self._backticks = 0  # that opened the code which the text is in
        self._stops = stops
        self._answering, self._may_stop = False, True
        self._content: list[str] = []
        self._reasoning = self._content if inline else []
        self._reader = self._message(thinking, continues)
        if thinking == "never":
            next(self._reader)

    @property
    def whole_calls(self) -> int:
        return self._calls.whole if self._calls else 0

    def feed(self, text: str, *, last: bool = False, may_stop: bool = True, truncated: bool = False) -> None:
        if not self.done:
            self._may_stop, self._scanner.truncated = may_stop, truncated
            self._supply(text, last)
            next(self._reader, None)

    def take(self) -> tuple[str, str, list[Call]]:
        """The reasoning, content and calls found since the last time."""
        reasoning, content = "" if self._inline else "".join(self._reasoning), "".join(self._content)
        self._reasoning.clear()  # in place, since the reader holds their `append`
        self._content.clear()
        return reasoning, content, self._calls.take() if self._calls else []

    def _supply(self, text: str, last: bool) -> None:
        if (stops := self._stops) and self._answering and self._may_stop:
            text = stops.feed(text) + (stops.flush() if last else "")
            self.done = stops.found
        self._scanner.feed(text, last=last or self.done)

    def _message(self, thinking: Thinking, continues: bool) -> Reading[None]:
        scanner = self._scanner
        opened = thinking != "never" and (yield from scanner.skip(self._format.thought.opening))
        if opened or thinking == "begun":
            yield from self._thought(from_start=opened or not continues)
        if self._stops and self._format.opening in self._format.frames:  # they are not to match in it
            yield from self._frame((self._format.opening,))
        self._answering = True
        self._supply(scanner.withdraw(), scanner.ended)
        yield from self._answer()
        self.done |= bool(self._calls and self._calls.done)

    def _thought(self, *, from_start: bool = True) -> Reading[None]:
        """From after its opening."""
        scanner, thought, emit = self._scanner, self._format.thought, self._reasoning.append
        markers = (thought.closing, *(start.lead for start in self._starts_in_thought))
        if from_start:
            yield from scanner.spaces()
            self._drop()
        while (yield from scanner.until(markers, emit, hold=False)):
            if (yield from scanner.word(thought.closing)):
                yield from scanner.skip(thought.gap)
                yield from scanner.word("\n", "\n\n", thought.gap[len(thought.gap.rstrip()) :])
                self._drop()
                return
            if (yield from self._calls_that_end_thought()):
                return
            if not scanner.held:
                scanner.advance()
            emit(scanner.take())

    def _calls_that_end_thought(self) -> Reading[bool]:
        """If False, what it has read is more of the thought."""
        if not self._calls:
            return False
        scanner, closing = self._scanner, self._format.thought.closing
        starts = self._fitting(self._starts_in_thought, (yield from scanner.peek()))
        run = yield from self._calls.run(starts, hold=True)
        if not run.calls:  # a string that it left open may have run past the end of the thought
            scanner.rewind(len(scanner.peek_held().partition(closing)[0]))
            return False
        scanner.rewind(run.characters)
        after = yield from scanner.run(_ANY, MAX_CHARACTERS_AFTER_CALL)
        only_closes = after.strip() == closing
        ends = len(after) < MAX_CHARACTERS_AFTER_CALL and not scanner.truncated
        meant = ends and (only_closes or closing not in after)
        if not (meant and only_closes):
            scanner.rewind(run.characters)
        if meant:
            self._calls.give(run.calls)
            scanner.take()
        return meant

    def _answer(self) -> Reading[None]:
        scanner, format, emit = self._scanner, self._format, self._content.append
        openings = [*format.frames, *([format.thought.opening] if format.has_channels else [])]
        markers = (*(words(each)[0] for each in openings), *(start.lead for start in self._starts))
        markers += ("`",) * self._tracks_code
        if format.opening not in format.frames and (yield from scanner.word(format.opening)):
            scanner.take()
        at_start = True
        while not (self._calls and self._calls.done):
            if not at_start and not (yield from scanner.until(markers, emit, hold=False)):
                return
            if format.has_channels and (yield from scanner.skip(format.thought.opening)):
                yield from self._thought()
                at_start = True
            elif (yield from self._run_of_calls(at_start, in_code=self._backticks >= _FENCE)):
                at_start = False
            elif (yield from self._frame(format.frames)):
                at_start, self._backticks = True, 0
            elif self._tracks_code and (yield from scanner.peek()) == "`":
                yield from self._edge_of_code(at_start)
                at_start = False
            else:
                if not at_start:
                    scanner.advance()
                    emit(scanner.take())
                at_start = False

    def _edge_of_code(self, at_start: bool) -> Reading[None]:
        """Read backticks. Some models put a call in a fence, but then that is how the answer begins."""
        scanner, opened = self._scanner, self._backticks
        count = len((yield from scanner.run(_BACKTICKS)))
        if opened >= _FENCE:
            self._backticks = opened if count < opened else 0
        else:
            self._backticks = 0 if count == opened else count
        if wraps_answer := at_start and count >= _FENCE:
            yield from scanner.run(_LANGUAGE)
            yield from scanner.spaces()
        self._content.append(scanner.take())
        if self._backticks:
            yield from self._run_of_calls(False, in_code=not wraps_answer)

    def _run_of_calls(self, at_start: bool, *, in_code: bool) -> Reading[bool]:
        if not self._calls:
            return False
        scanner, later = self._scanner, self._starts_in_code if in_code else self._starts
        starts = self._first_starts if at_start else self._fitting(later, (yield from scanner.peek()))
        run = yield from self._calls.run(starts)
        if not scanner.held:
            return False
        self._calls.give(run.calls)
        self._content.append(scanner.take()[run.characters :])
        return True

    def _frame(self, patterns: tuple[str, ...]) -> Reading[bool]:
        for pattern in patterns:
            if (yield from self._scanner.skip(pattern)):
                yield from self._scanner.word(pattern[len(pattern.rstrip()) :])
                self._drop(of_thought=self._format.has_channels)
                return True
        return False

    def _drop(self, *, of_thought: bool = True) -> None:
        markers = self._scanner.take()
        if self._inline and of_thought:
            self._content.append(markers)

    @staticmethod
    def _fitting(starts: list[CallStart], first: str) -> list[CallStart]:
        return [start for start in starts if start.lead[0] == first]
