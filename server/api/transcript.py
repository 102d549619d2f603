"""A conversation that comes as a flat run of texts, reasoning, calls and results, gathered into turns."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal

import msgspec

from ..generate.errors import RequestError
from ..generate.request import ImageInput, Json
from ..limits import MAX_MESSAGES
from ..text.templates.template import PROBE, ChatTemplate
from .openai.messages import EarlierFunctionCall, EarlierToolCall, Function, FunctionTool

Role = Literal["system", "user", "assistant"]
Content = list[str | ImageInput]

_BETWEEN = "\n\n"  # two messages that become one
_LATER_SYSTEM = [
    {"role": role, "content": PROBE if role == "system" else "."}
    for role in ("user", "assistant", "system", "user")
]


class Transcript:
    """Neighbours of one role are joined, as many templates want roles to alternate and one system message."""

    def __init__(self, template: ChatTemplate | None, param: str) -> None:
        """`param` is the field that errors name."""
        self._template, self._param = template, param
        self._turns: list[_Turn] = []
        self._later_system: Role | None = None

    def say(self, role: Role, content: Content, *, continues: bool = False) -> None:
        """If it `continues` the last message, nothing comes between the two."""
        if role != "user" and any(isinstance(part, ImageInput) for part in content):
            raise self.invalid(f"Images go in user messages and tool results, not in {role} messages.")
        if role == "system":
            if not (text := "\n".join(part for part in content if isinstance(part, str) and part)):
                return
            content = [text]
            if self._turns and self._turns[-1].role != "system":
                role = self._later_system = self._later_system or self._role_of_later_system()
        self._turn(role).contents.append(("" if continues else _BETWEEN, content))

    def think(self, reasoning: str) -> None:
        if reasoning:
            self._turn("assistant").reasoning.append(reasoning)

    def call(self, id: str, name: str, arguments: str | Json) -> None:
        call = EarlierToolCall(EarlierFunctionCall(name, arguments), id)
        self._turn("assistant").calls.append(call.for_template())

    def result(self, id: str, content: Content) -> None:
        self._turns.append(_Turn("tool", [("", content)], call_id=id))

    def forget_earlier_reasoning(self) -> None:
        """All that came before the user's last message."""
        last = max((index for index, turn in enumerate(self._turns) if turn.role == "user"), default=0)
        for turn in self._turns[:last]:
            turn.reasoning.clear()

    def ends_in_prefill(self) -> bool:
        """Whether the answer is to continue the last turn. One with no text is dropped."""
        if not self._turns or (last := self._turns[-1]).role != "assistant":
            return False
        if last.calls:
            raise self.invalid("The conversation ends with a call of a tool. Send its result as well.")
        if not (has_text := any(any(content) for _, content in last.contents)):
            self._turns.pop()
        return has_text

    def messages(self) -> list[Json]:
        """As a `Conversation` has them."""
        if not 0 < len(self._turns) <= MAX_MESSAGES:
            raise self.invalid(f"A conversation has 1 to {MAX_MESSAGES} messages, not {len(self._turns)}.")
        return [turn.for_template() for turn in self._turns]

    def invalid(self, reason: str) -> RequestError:
        return RequestError(reason, param=self._param)

    def _turn(self, role: Role) -> _Turn:
        if not self._turns or self._turns[-1].role != role:
            self._turns.append(_Turn(role))
        return self._turns[-1]

    def _role_of_later_system(self) -> Role:
        """If the template would refuse it or drop it, the user says it. Moving it would spoil the cache."""
        return "system" if self._template and PROBE in self._template.probe(_LATER_SYSTEM) else "user"


class _Turn(msgspec.Struct):
    role: Role | Literal["tool"]
    contents: list[tuple[str, Content]] = []  # of each message in it, after what parts it from the last
    reasoning: list[str] = []
    calls: list[Json] = []
    call_id: str = ""

    def for_template(self) -> Json:
        message: Json = {"role": self.role, "content": _joined(self.contents)}
        if self.reasoning:
            message["reasoning_content"] = _BETWEEN.join(self.reasoning)
        if self.calls:
            message["tool_calls"] = self.calls
        if self.role == "tool":
            message["tool_call_id"] = self.call_id
        return message


def _joined(contents: Iterable[tuple[str, Content]]) -> Content | str:
    """A message's own parts stay apart, for the template to lay out."""
    runs: list[list[str] | ImageInput] = []  # adding to a string would take quadratic time
    for gap, content in contents:
        for index, part in enumerate(filter(None, content)):
            if isinstance(part, str) and not index and runs and isinstance(runs[-1], list):
                runs[-1] += gap, part
            else:
                runs.append([part] if isinstance(part, str) else part)
    parts = ["".join(run) if isinstance(run, list) else run for run in runs]
    return parts[0] if len(parts) == 1 and isinstance(parts[0], str) else parts or ""


def function_tool(
    name: str, description: str | None, parameters: Json | None, *, strict: bool | None, deferred: bool | None
) -> Json:
    """As a `Conversation` has it."""
    try:
        function = Function(name, description, parameters, strict, deferred)
    except ValueError as error:
        raise RequestError(f"The tool {name[:128]!r} is wrong: {error}.", param="tools") from None
    tool: Json = msgspec.to_builtins(FunctionTool("function", function))
    return tool


def check_callers(name: str, allowed: list[str] | None) -> None:
    if allowed is not None and "direct" not in allowed:
        reason = f"The `allowed_callers` of {name[:128]!r} must include 'direct': the server runs no code."
        raise RequestError(reason, param="tools", code="unsupported_parameter")


def hosted_tool(kind: str) -> RequestError:
    return RequestError(
        f"Tools of type {kind[:64]!r} are not served. The server runs no tool itself, and the model can only "
        "call functions with a JSON schema. Leave this one out, or turn it off in the client.",
        param="tools",
        code="unsupported_parameter",
    )
