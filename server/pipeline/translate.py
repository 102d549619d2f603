"""From a prompt and its `GenerationConfig` to the neutral request."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from ..api.openai.formats import ResponseFormat, canonical_format, constraint_of
from ..api.openai.messages import Messages
from ..generate.defaults import int_if_whole, with_defaults
from ..generate.errors import RequestError
from ..generate.inputs import InputProcessor
from ..generate.request import Conversation, GenerationRequest, Json, SamplingParams, Stops, TopCount
from ..text.tokenizer.chosen import split_stop_words
from .configs import GenerationConfig

Prompt = str | tuple[Any, Any] | Sequence[Mapping[str, Any]]  # a tuple is a text and its images
_CONFIG_PATHS = {".seed`": ".random_seed`", ".min_tokens`": ".min_new_tokens`"}  # errors use its own names


def generation_request(
    prompt: Prompt, config: GenerationConfig, preprocess: bool, processor: InputProcessor
) -> GenerationRequest:
    if not (preprocess or isinstance(prompt, str)):
        raise RequestError(
            "`do_preprocess=False` is for strings. Messages and images need the chat template."
        )
    wraps = preprocess and processor.template_choice.wraps_strings and processor.tokenizer.template
    if isinstance(prompt, str) and wraps:
        prompt = [{"role": "user", "content": prompt}]
    stop_ids, stops = split_stop_words(_words(config.stop_words), processor.tokenizer)
    fields = config.sampling_fields() | {
        "stop_token_ids": stop_ids + _ids(config.stop_token_ids, "stop_token_ids"),
        "bad_token_ids": _ids(config.bad_token_ids, "bad_token_ids"),
        "bad_words": _words(config.bad_words),
    }
    return GenerationRequest(
        inputs=[_text(prompt, "A prompt")] if isinstance(prompt, str) else _conversation(prompt),
        sampling=_checked(with_defaults(fields, processor.defaults), SamplingParams, "gen_config"),
        constraint=constraint_of(_format(config.response_format)),
        stops=_checked(stops, Stops, "stop_words"),
        max_tokens=config.max_new_tokens,
        clamp_max_tokens=True,
        logprobs=_checked(int_if_whole(config.logprobs), TopCount | None, "logprobs"),
        reasoning="inline",
        omit_stop_token=True,
        field_names={"constraint": "response_format"},
    )


def scoring_request(text: str | list[int]) -> GenerationRequest:
    checked = _text(text, "A text") if isinstance(text, str) else _checked(text, list[int], "input_ids")
    return GenerationRequest(inputs=[checked], max_tokens=0, score_prompt=True)


def _conversation(messages: object) -> Conversation:
    return Conversation([message.for_template() for message in _checked(messages, Messages, "messages")])


def _format(given: object) -> Any:
    if given in (None, ""):
        return None
    try:
        canonical = canonical_format(_checked(given, Json, "response_format"))
    except ValueError as error:
        raise RequestError(f"`response_format` is wrong: {error}") from None
    return _checked(canonical, ResponseFormat | None, "response_format")


def _checked(value: object, kind: Any, name: str) -> Any:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        reason, _, path = str(error).partition(" - at `$")
        raise RequestError(f"{reason} - at `{name}{_CONFIG_PATHS.get(path, path) or '`'}") from None


def _text(text: object, what: str) -> str:
    """Unlike a request's JSON, a Python string may hold half a surrogate pair, which no tokenizer takes."""
    if not isinstance(text, str) or text.encode(errors="replace").decode() != text:
        raise RequestError(f"{what} must be a string of whole characters, not {text!a:.80}.")
    return text


def _words(given: Sequence[str] | None) -> list[str]:
    words = [given] if isinstance(given, str) else given or ()
    return [_text(word, "A stop word or a bad word") for word in words]


def _ids(given: Sequence[int] | None, field: str) -> list[int]:
    try:
        return [] if given is None else list(map(int, given))
    except (TypeError, ValueError):
        raise RequestError(f"`{field}` must be a list of token ids, not {given!a:.80}.") from None
