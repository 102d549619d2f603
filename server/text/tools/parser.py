"""Splits an assistant's text, as it arrives, into reasoning, content and calls of tools."""

from __future__ import annotations

from contextlib import suppress
from typing import Literal, NamedTuple

import msgspec

from .formats import QWEN, ToolUse, as_json, words
from .scanner import Reading, Scanner
from .tagged_call import OPENING, read_tagged_call

THINK, END_THINK = "<think>", "</think>"
Thinking = Literal["never", "maybe", "begun"]  # as the prompt leaves it


class Call(NamedTuple):
    name: str
    arguments: str  # a JSON object, as the model wrote it if it wrote JSON


class MessageParser:
    """The result does not depend on how the text is chunked.

    A call is held until it is whole, because text that turns out not to be one must come out as content.
    Nothing is dropped but the markers of reasoning or a call, and the whitespace beside them.
    """

    def __init__(self, thinking: Thinking, use: ToolUse | None) -> None:
        self.done = False  # the one call that was allowed has been made
        self._scanner = Scanner()
        self._reasoning: list[str] = []
        self._content: list[str] = []
        self._calls: list[Call] = []
        self._reader = self._message(thinking, use)

    def feed(self, text: str, *, last: bool = False) -> None:
        self._scanner.unread += text
        self._scanner.ended = last
        next(self._reader, None)

    def take(self) -> tuple[str, str, list[Call]]:
        """The reasoning, content and calls found since the last time."""
        found = "".join(self._reasoning), "".join(self._content), self._calls
        self._reasoning.clear()  # in place, since the reader holds their `append`
        self._content.clear()
        self._calls = []
        return found

    def _message(self, thinking: Thinking, use: ToolUse | None) -> Reading[None]:
        scanner, emit = self._scanner, self._content.append
        if thinking == "begun" or (thinking == "maybe" and (yield from scanner.spaced([THINK]))):
            yield from self._read_reasoning()
        scanner.put_back()
        if use:
            opening = words(use.format.opening)
            yield from self._run_of_calls(use)
            while opening and not self.done and (yield from scanner.pass_until(opening[0], emit)):
                yield from self._run_of_calls(use)
        if not self.done:
            yield from scanner.pass_rest(emit)

    def _read_reasoning(self) -> Reading[None]:
        scanner = self._scanner
        yield from scanner.spaces()
        scanner.take()
        yield from scanner.pass_until(END_THINK, self._reasoning.append)
        yield from scanner.word(END_THINK)
        yield from scanner.word("\n", "\n\n")
        scanner.take()

    def _run_of_calls(self, use: ToolUse) -> Reading[None]:
        scanner, format = self._scanner, use.format
        call = yield from self._call(format.opening, use)
        if not call:
            self._content.append(scanner.take())
            return
        while call:
            scanner.take()
            self._calls.append(call)
            if not use.several:
                self.done = True
                return
            call = yield from self._call(format.between, use)
        scanner.put_back()
        if (yield from scanner.spaced(words(format.closing))):
            scanner.take()
        scanner.put_back()
        yield from scanner.spaces()
        scanner.take()

    def _call(self, before: str, use: ToolUse) -> Reading[Call | None]:
        scanner, names = self._scanner, [tool.name for tool in use.tools]
        if not (yield from scanner.spaced(words(before))):
            return None
        yield from scanner.spaces()
        if use.format is QWEN and (yield from scanner.word(OPENING)):
            tagged = yield from read_tagged_call(scanner, use.tools)
            with suppress(RecursionError):  # the decoder has a little more stack than the encoder
                return Call(tagged[0], as_json(tagged[1])) if tagged else None
            return None
        name = None
        if use.format.arguments_key is None:
            name = yield from scanner.word(*names)
            if not name or not (yield from scanner.spaced(words(use.format.after_name))):
                return None
            yield from scanner.spaces()
        text = yield from scanner.json_object()
        call = _decode(name, text) if text else None
        return call if call and call.name in names else None


class _NamedCall(msgspec.Struct):
    """Models mix up the two keys, whatever their family."""

    name: str
    arguments: msgspec.Raw = msgspec.Raw()
    parameters: msgspec.Raw = msgspec.Raw()


def _decode(name: str | None, text: str) -> Call | None:
    try:
        if name is None:
            call = msgspec.json.decode(text, type=_NamedCall)
            name, text = call.name, bytes(call.arguments or call.parameters).decode() or _no_arguments(text)
        if isinstance(arguments := msgspec.json.decode(text), str):  # quoted, as the API has it
            text, arguments = arguments, msgspec.json.decode(arguments)
    except (msgspec.DecodeError, RecursionError):
        return None
    return Call(name, text) if isinstance(arguments, dict) else None


def _no_arguments(call: str) -> str:
    """A name alone is a call. Other keys may hold the arguments, and must not be lost."""
    return "{}" if msgspec.json.decode(call).keys() == {"name"} else "null"
