"""How each family of models writes a tool call. The parser, the grammar and the prompt all follow it."""

from __future__ import annotations

import json
import re
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any

MARKER = re.compile(r"<[^>]+>|\[[A-Z_]+\]")


@dataclass(frozen=True, slots=True)
class ToolFormat:
    """An answer's calls are `opening`, a call, `between`, a call ... `closing`.

    A call is {"name": NAME, `arguments_key`: ARGUMENTS}, or with no key, NAME `after_name` ARGUMENTS.
    With no opening, calls can only begin the answer.
    """

    opening: str = ""
    between: str = ""
    closing: str = ""
    arguments_key: str | None = None
    after_name: str = ""
    one_call_a_turn: bool = False  # the template refuses a message with more
    short_ids: bool = False  # the template refuses an id that is not nine letters and digits
    tools_role: str | None = None  # of a message that lists the tools, where the template cannot
    result_role: str | None = None  # of a tool's result, likewise

    def frame(self, name: str) -> tuple[str, str]:
        """What comes before a call's arguments, and what after."""
        if self.arguments_key is None:
            return name + self.after_name, ""
        return f'{{"name": {as_json(name)}, "{self.arguments_key}": ', "}"

    def write(self, calls: Sequence[tuple[str, Any]]) -> str:
        written = (as_json(arguments).join(self.frame(name)) for name, arguments in calls)
        return self.opening + self.between.join(written) + self.closing

    @property
    def markers(self) -> list[str]:
        return MARKER.findall(self.opening + self.between + self.closing + self.after_name)


QWEN = ToolFormat("<tool_call>\n", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>", "arguments")
LLAMA3 = ToolFormat(between="; ", arguments_key="parameters", one_call_a_turn=True)
MISTRAL = ToolFormat("[TOOL_CALLS] [", ", ", "]", "arguments", short_ids=True)
MISTRAL_ARGS = ToolFormat("[TOOL_CALLS]", "[TOOL_CALLS]", after_name="[ARGS]", short_ids=True)
INTERNLM = ToolFormat(
    "<|action_start|><|plugin|>\n",
    "<|action_end|>\n<|action_start|><|plugin|>\n",
    "<|action_end|>",
    "parameters",
    tools_role="system name=<|plugin|>",
    result_role="environment name=<|plugin|>",
)
GLM4 = ToolFormat(between="<|assistant|>", after_name="\n", result_role="observation")
FORMATS = (QWEN, LLAMA3, MISTRAL, MISTRAL_ARGS, INTERNLM, GLM4)
RESULT_TAGS = ("<tool_response>", "</tool_response>")  # around a result that has no role of its own


def choose_format(template: str, pieces: Container[bytes]) -> ToolFormat:
    """InternLM's and GLM-4's templates never write a call, so their vocabularies tell."""
    if "<tool_call>" in template:
        return QWEN
    if "[TOOL_CALLS]" in template:
        return MISTRAL_ARGS if "[ARGS]" in template else MISTRAL
    if "<|start_header_id|>" in template:
        return LLAMA3
    if "<|action_start|>" in template or b"<|action_start|>" in pieces:
        return INTERNLM
    if "<|observation|>" in template or b"<|observation|>" in pieces:
        return GLM4
    return QWEN  # the one that other models most likely saw in training


def words(text: str) -> list[str]:
    """Its markers and other characters, between which models vary the whitespace."""
    return re.findall(rf"{MARKER.pattern}|\S", text)


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    parameters: dict[str, Any] | None = None  # a JSON schema
    strict: bool = False


@dataclass(frozen=True, slots=True)
class ToolUse:
    """What one request lets the model call."""

    format: ToolFormat
    tools: Sequence[Tool]
    required: bool = False
    several: bool = True
