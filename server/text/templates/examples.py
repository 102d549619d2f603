"""Learns how a model answers, by rendering a known thought, answer and calls through its own template.

Only the assistant's turn is looked at: from the end of the generation prompt to the token that stops it.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Container, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any

from ..tools import conventions
from ..tools.formats import INDEX, MARKER, NAME, THINK, MessageFormat, Thought, ToolFormat, words
from ..tools.learn import IDS, NAMES, PARAMETERS, described_format, learn_format, shared_end, shared_start
from .history import AS_PART, HistoryShape
from .template import ChatTemplate

Json = dict[str, Any]

MAX_TURN_CHARACTERS = 8192  # of an example, where real ones have a few hundred
_QUESTION, _ANSWER, _THOUGHT, _RESULT = "probe_question", "probe_answer", "probe_thought", "probe_result"
_ASK, _SAY = {"role": "user", "content": _QUESTION}, {"role": "assistant", "content": _ANSWER}
_TOOL = {"role": "tool", "content": _RESULT, "tool_call_id": IDS[0]}
_TOOLS = [
    {"type": "function", "function": {"name": name, "description": ".", "parameters": PARAMETERS}}
    for name in NAMES
]
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning", "thought", "tool_plan", AS_PART)
_THINKING_ON = {"enable_thinking": True, "thinking": True}
_WORD_TAG = re.compile(r"<[^<>]+>(\w+<[^<>]+>)")
_SHAPES = [
    *(
        HistoryShape(text_arguments=text, null_content=null)
        for null, text in product((False, True), repeat=2)
    ),
    HistoryShape(ids="named"),  # the template writes the id in place of the name
]


@dataclass(frozen=True, slots=True)
class Learnt:
    calls: ToolFormat
    message: MessageFormat
    reasons: bool
    history: HistoryShape
    stops: tuple[str, ...]  # markers that end a turn, where a call ends it otherwise than an answer


def learn(template: ChatTemplate, pieces: Container[bytes], stops: Collection[str]) -> Learnt:
    """`stops` are the tokens that are known to end a turn."""
    examples = _Examples(template, stops)
    shape = next((each for each in _SHAPES if NAMES[0] in examples.turn([_calling()], each)), _SHAPES[0])
    reasoning_key, thought, after_thought = examples.thought(shape)
    thought = thought or conventions.assumed_thought(template.source, pieces)
    examples.ignore(thought or THINK)

    shapes = (each for each in _SHAPES if NAMES[0] in examples.turn([_calling()], each))
    formats = ((learn_format(partial(examples.calls, each)), each) for each in shapes)
    calls, shape = next(((format, each) for format, each in formats if format), (None, shape))
    opening, closing = examples.around_answer(shape)
    if thought and after_thought is not None:
        gap = after_thought.removesuffix(opening)
        if calls and after_thought.endswith(NAME):
            gap = after_thought.partition(words(calls.opening + calls.head)[0])[0]
        thought = replace(thought, gap=gap)
    message = MessageFormat(thought or THINK, opening, closing, conventions.other_headers(opening))

    own_stops = tuple(
        stop for stop in (examples.stops(calls, shape, message) if calls else ()) if stop.encode() in pieces
    )
    if calls:
        calls = _before_stops(calls, [*stops, *own_stops])
    else:
        described = described_format(template.probe([_ASK], _TOOLS))
        calls = described or conventions.assumed_format(template.source, pieces)
        if calls.result_role == "tool" and _RESULT not in examples.turn([_SAY, _TOOL]):
            calls = replace(calls, result_role=None)
    history = examples.history(replace(shape, reasoning_key=reasoning_key), calls)
    return Learnt(conventions.with_variants(calls), message, bool(thought), history, own_stops)


class _Examples:
    def __init__(self, template: ChatTemplate, stops: Collection[str]) -> None:
        self._template, self._stops = template, stops
        self._tools = _TOOLS if template.probe([_ASK], _TOOLS) else None
        self._prompt = self.turn([], add_generation_prompt=True)
        self._header, found, self._ending = self.turn([_SAY]).partition(_ANSWER)
        if not found:
            self._header = self._prompt
        self._empty_thought = re.compile("(?!)")

    def turn(
        self,
        messages: Sequence[Json],
        shape: HistoryShape = _SHAPES[0],
        variables: Json | None = None,
        *,
        add_generation_prompt: bool = False,
    ) -> str:
        """What follows the question, or "" if the template refuses."""
        adapted = [_ASK, *map(shape.with_reasoning, shape.with_calls(messages))]
        text = self._template.probe(
            adapted, self._tools, variables, add_generation_prompt=add_generation_prompt
        )
        return text.rpartition(_QUESTION)[2][:MAX_TURN_CHARACTERS] if _QUESTION in text else ""

    def thought(self, shape: HistoryShape) -> tuple[str, Thought | None, str | None]:
        """The key that the template reads it from, its markers, and the text from there to what follows."""
        keys = [
            key for key in _REASONING_KEYS if ("thinking" if key == AS_PART else key) in self._template.source
        ]
        for variables, message, key in product(({}, _THINKING_ON), (_SAY, _calling()), keys):
            thinking = replace(shape, reasoning_key=key).with_reasoning(
                message | {"reasoning_content": _THOUGHT}
            )
            if key != "reasoning_content":
                del thinking["reasoning_content"]
            before, _, after = self.turn([thinking], shape, variables).partition(_THOUGHT)
            following = re.search(f"{_ANSWER}|{NAMES[0]}", after)
            if not following or not (after := after[: following.start()]).strip() or "'type'" in before:
                continue
            prompt = self.turn([], shape, variables, add_generation_prompt=True)
            earlier = self.turn([_SAY, _ASK | {"content": "?"}], shape, variables)
            opening, closing = _thought_markers(before, after, prompt, earlier)
            if MARKER.search(closing) and opening.strip() and '"type"' not in opening:
                rest = after.partition(closing)[2] + (NAME if message is not _SAY else "")
                return key, Thought(opening.rstrip(), closing), rest
        return _REASONING_KEYS[0], None, None

    def ignore(self, thought: Thought) -> None:
        """Many templates put an empty thought before an answer, or its opening in the prompt."""
        opening, closing = re.escape(thought.opening.strip()), re.escape(thought.closing)
        self._empty_thought = re.compile(rf"(?:{opening}\s*)?{closing}\s*|{opening}\s*\Z")

    def calls(self, shape: HistoryShape, arguments: Sequence[Json]) -> str:
        """What the model writes to make them."""
        before, name, after = self.turn([_calling(arguments)], shape).partition(NAMES[0])
        before, prompt, header = (
            self._empty_thought.sub("", each) for each in (before, self._prompt, self._header)
        )
        start = shared_start(before, header)
        if before.startswith(prompt.rstrip()) and not before.startswith(header.rstrip()):
            start = shared_start(before, prompt)
        after = after.removesuffix(self._after_turn(after))
        if MARKER.fullmatch(end := self._ending.strip()):  # some go on to write a second turn
            last = after.rfind("probe_") + 1
            after = after[:last] + after[last:].partition(end)[0]
        opening = before.removeprefix(start).lstrip("\n")
        if (first := MARKER.match(opening)) and prompt.endswith(first[0]):  # the turn's header, once more
            opening = opening[first.end() :]
        return opening + name + after if name else ""

    def around_answer(self, shape: HistoryShape) -> tuple[str, str]:
        """What the model writes before its text, and after it."""
        prompt, header = (self._empty_thought.sub("", each) for each in (self._prompt, self._header))
        opening = header.removeprefix(prompt) if header.startswith(prompt) else ""
        if not opening.strip() or self._prompt == self.turn([]):
            return "", ""
        closing = self._ending.removesuffix(self._after_turn(self.turn([_calling()], shape)))
        return opening, closing.rstrip() if closing != self._ending else ""

    def _after_turn(self, calls: str) -> str:
        """The end that they share with an answer, which the model does not write, or which stops it."""
        shared = shared_end(calls, self._ending)
        if sum(map(self._ending.count, self._stops)) == 1:
            return shared.removeprefix(_cut(shared, self._stops))
        return shared

    def stops(self, calls: ToolFormat, shape: HistoryShape, message: MessageFormat) -> tuple[str, ...]:
        """Such as Harmony's <|call|> and <|return|>, which a checkpoint's config may not list."""
        ends = words(calls.closing)[-1:] + words(self._ending)[-1:]
        alike = shared_end(self.turn([_calling()], shape), self._ending).strip()
        if alike or len(ends) < 2 or not all(map(MARKER.fullmatch, ends)):
            return ()
        inner = (calls.opening, calls.head, calls.between or "", message.thought.closing)
        return tuple(end for end in ends if not any(end in pattern for pattern in inner))

    def history(self, shape: HistoryShape, calls: ToolFormat) -> HistoryShape:
        one = _calling()
        if NAMES[0] not in (alone := self.turn([one], shape)):
            return shape
        long_id = one | {"tool_calls": [one["tool_calls"][0] | {"id": "call_" + "0" * 24}]}
        if f"functions.{NAME}:{INDEX}" in calls.text:
            shape = replace(shape, ids="named")
        elif "[TOOL_CALLS]" in calls.opening or not self.turn([long_id], shape):
            shape = replace(shape, ids="short")
        named = replace(shape, named_results=True)
        if _RESULT not in (answered := self.turn([one, _TOOL], shape)):
            shape = named if _RESULT in self.turn([one, _TOOL], named) else shape
        elif re.search(r"\b(None|null|unknown)\b", answered.removeprefix(alone)):
            shape = named  # it has printed what it did not find
        saying = one | {"content": _ANSWER}
        if NAMES[0] not in self.turn([saying], shape):
            apart = replace(shape, text_of_calls="before")
            shape = (
                apart if NAMES[0] in self.turn([saying], apart) else replace(shape, text_of_calls="left out")
            )
        return replace(
            shape,
            one_call_a_turn=NAMES[1] not in self.turn([_calling([{}, {}])], shape),
            results_follow_calls=answered.count(NAMES[0]) > alone.count(NAMES[0]),
            reasoning_or_text=not self.turn([saying | {"reasoning_content": _THOUGHT}], shape),
        )


def _thought_markers(before: str, after: str, prompt: str, earlier: str) -> tuple[str, str]:
    """From the text around a thought, the generation prompt, and an earlier answer that has none."""
    first = MARKER.search(after)
    closing = after[: first.end() if first else None].strip()
    # A tag may be a word between two tokens, as <|open|>think<|sep|> is.
    if (tag := _WORD_TAG.match(after)) and (last := re.search(rf"<[^<>]+>{re.escape(tag[1])}\Z", before)):
        return last[0], tag[0]
    opening = before.removeprefix(shared_start(before, prompt, earlier))
    if not opening.strip() and prompt.startswith(before) and closing not in prompt[len(before) :]:
        opening = prompt[len(before) :]  # only the generation prompt writes it
    if not opening.strip():  # every turn opens a thought
        opening = before[max((each.start() for each in MARKER.finditer(before)), default=0) :]
    return opening, closing


def _calling(arguments: Sequence[Json] = ({"probe_ka": "."},)) -> Json:
    calls = [
        {"id": id, "type": "function", "function": {"name": name, "arguments": each}}
        for id, name, each in zip(IDS, NAMES, arguments, strict=False)
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _before_stops(calls: ToolFormat, stops: Sequence[str]) -> ToolFormat:
    """Without what the model cannot write, since a token has stopped it."""
    stopped = any(stop in (calls.between or "") for stop in stops)
    return replace(
        calls, closing=_cut(calls.closing, stops).rstrip(), between=None if stopped else calls.between
    )


def _cut(text: str, stops: Collection[str]) -> str:
    return text[: min((text.find(stop) for stop in stops if stop in text), default=len(text))]
