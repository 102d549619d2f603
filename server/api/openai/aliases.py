"""Other servers' names for what a request here can say, and how each becomes our own fields."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta

from ...generate.request import Json, Stop, Stops
from . import formats
from .requests import Salt

Limit = Annotated[int, Meta(ge=-2)]  # llama.cpp's -1 and -2 are none
Budget = Annotated[int, Meta(ge=-1)]


class Alias(NamedTuple):
    kind: Any  # the type of its value
    fields: Callable[[Any], Json]  # it may raise ValueError. A field that is None is not set.


class TextPart(msgspec.Struct):
    text: str


class Reasoning(msgspec.Struct):
    """OpenRouter's object, which SGLang reads too."""

    effort: str | None = None
    reasoning_effort: str | None = None
    enabled: bool | None = None
    enable: bool | None = None
    exclude: bool | None = None
    max_tokens: Budget | None = None


class Thinking(msgspec.Struct):
    """Anthropic's and DeepSeek's object, which SGLang reads too."""

    type: str = "enabled"
    effort: str | None = None
    budget_tokens: Budget | None = None


def _renamed(names: str, ours: str, kind: Any = Any) -> dict[str, Alias]:
    return dict.fromkeys(names.split(), Alias(kind, lambda value: {ours: value}))


def _format(names: str, kind: Any, make: Callable[[Any], Json | None]) -> dict[str, Alias]:
    return dict.fromkeys(
        names.split(), Alias(kind, lambda value: {"response_format": None if value == "" else make(value)})
    )


def _system(given: str | list[TextPart]) -> Json:
    return {"system": given if isinstance(given, str) else "\n".join(part.text for part in given)}


def _reasoning(given: Reasoning) -> Json:
    return {
        "reasoning_effort": given.effort or given.reasoning_effort,
        "enable_thinking": given.enable if given.enabled is None else given.enabled,
        "include_reasoning": False if given.exclude else None,
        "thinking_token_budget": given.max_tokens,
    }


def _thinking(given: Thinking | bool) -> Json:
    if isinstance(given, bool):
        return {"enable_thinking": given}
    return {
        "enable_thinking": given.type != "disabled",
        "reasoning_effort": given.effort,
        "thinking_token_budget": given.budget_tokens,
    }


def _structured(name: str) -> dict[str, Alias]:
    return {name: Alias(formats.StructuredOutputs, partial(formats.structured_fields, name))}


LIMITS = ("max_new_tokens", "max_output_tokens", "n_predict")
ADAPTER_FIELDS = ("adapter_name", "lora_path")  # LMDeploy's and SGLang's ways to name an adapter
NoNames = Annotated[list[str], Meta(max_length=0)]
SALTS = ("cache_salt", "extra_key")

# One of our own names is here if it has more forms than its type.
ALIASES = {
    **dict.fromkeys(LIMITS, Alias(Limit, lambda count: {"max_tokens": count if count >= 0 else None})),
    **dict.fromkeys(ADAPTER_FIELDS, Alias(str | NoNames, lambda name: {"adapter_name": name or None})),
    **_renamed("random_seed sampling_seed", "seed"),
    **_renamed("repeat_penalty", "repetition_penalty"),
    **_renamed("return_tokens", "return_token_ids"),
    **_renamed("no_stop_trim", "include_stop_str_in_output"),
    **_renamed("add_special", "add_special_tokens"),
    **_renamed("cache_salt extra_key", "cache_salt", Salt),
    **_renamed("thinking_budget_tokens reasoning_budget_tokens max_thinking_tokens", "thinking_token_budget"),
    **dict.fromkeys(
        ["stop", "stop_words", "stop_sequences"],
        Alias(Stop | Stops, lambda stops: {"stop": [stops] if isinstance(stops, str) else stops}),
    ),
    **dict.fromkeys(["system", "system_prompt", "instructions"], Alias(str | list[TextPart], _system)),
    "reasoning": Alias(Reasoning, _reasoning),
    "thinking": Alias(Thinking | bool, _thinking),
    "reasoning_format": Alias(
        Literal["auto", "deepseek", "none"], lambda name: {"separate_reasoning": name != "none"}
    ),
    **_format("response_format", Json, formats.canonical_format),
    **_format("guided_json json_schema", Json | str, formats.schema_format),
    **_format("guided_regex regex", str, formats.regex_format),
    **_format("guided_grammar", str, formats.grammar_format),
    **_format("guided_choice", formats.Alternatives, formats.choice_format),
    **_structured("structured_outputs"),
    **_structured("guided_decoding"),
}

# How the values of a field that came under two names combine. None means that they cannot.
MERGES: dict[str, Callable[[Any, Any], Any]] = {
    "max_tokens": lambda first, second: min(first, second) if type(first) is type(second) is int else None,
    "stop": lambda first, second: list(dict.fromkeys(first + second)),
    "cache_salt": lambda first, second: repr(sorted([first, second])),
    "response_format": formats.narrower_format,
}
