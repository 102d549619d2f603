"""From a JSON object to a request. A field that would change its meaning is honoured or refused."""

from __future__ import annotations

import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from ...models.json_file import read_json
from .errors import ApiError
from .requests import GenerationRequest, Request

log = logging.getLogger(__name__)

_Request = TypeVar("_Request", bound=Request)

MAX_LOGGED_FIELDS = 100
CHECKPOINT_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")

# Fields of OpenAI's API and its common extensions. Where a request's type lacks one, it is refused unless
# it has one of these values, which change nothing.
UNSUPPORTED: dict[str, list[object]] = {
    "add_generation_prompt": [True],
    "add_special_tokens": [False],
    "allowed_token_ids": [],
    "audio": [],
    "bad_words": [[]],
    "chat_template": [],
    "chat_template_kwargs": [{}],
    "continue_final_message": [False],
    "do_preprocess": [True],
    "do_sample": [True],
    "documents": [[]],
    "ebnf": [],
    "echo": [False],
    "function_call": ["none", "auto"],
    "functions": [[]],
    "grammar": [""],
    "guided_choice": [],
    "guided_grammar": [],
    "guided_json": [],
    "guided_regex": [],
    "include_stop_str_in_output": [False],
    "input_ids": [],
    "json_schema": [],
    "modalities": [["text"]],
    "moderation": [],
    "prompt_logprobs": [],
    "regex": [],
    "repetition_ngram_size": [0],
    "structured_outputs": [],
    "suffix": [""],
    "tool_choice": ["none", "auto"],
    "tools": [[]],
    "truncate_prompt_tokens": [],
    "use_beam_search": [False],
    "web_search_options": [],
}
_REMEDIES = {
    "echo": "/v1/completions",
    "function_call": "`tool_choice`",
    "functions": "`tools`",
    **dict.fromkeys(["tools", "tool_choice", "chat_template_kwargs"], "/v1/chat/completions"),
    **dict.fromkeys(
        ["guided_choice", "guided_json", "guided_regex", "json_schema", "regex", "structured_outputs"],
        "`response_format`",
    ),
}


class RequestReader:
    """Checks requests, and logs the name of each unknown field the first time that it is sent."""

    def __init__(self, defaults: Mapping[str, Any]) -> None:
        self._defaults = defaults
        self._logged: set[str] = set()

    def read(self, body: dict[str, Any], shape: type[_Request]) -> _Request:
        fields = dict(self._defaults)
        for name, value in body.items():
            if value is None:
                continue
            if name in shape.__struct_fields__:
                fields[name] = _whole_if_possible(value)
            elif name not in UNSUPPORTED:
                self._log_once(name[:64])
            elif value not in UNSUPPORTED[name]:
                remedy = f" Use {_REMEDIES[name]}." if name in _REMEDIES else ""
                raise ApiError(
                    f"`{name}` is not supported here.{remedy}", param=name, code="unsupported_parameter"
                )
        try:
            return msgspec.convert(fields, shape)
        except msgspec.ValidationError as error:
            field = re.search(r"at `\$\.(\w+)[^`]*`$", str(error))
            raise ApiError(str(error), param=field[1] if field else None) from None

    def _log_once(self, name: str) -> None:
        if name not in self._logged and len(self._logged) < MAX_LOGGED_FIELDS:
            self._logged.add(name)
            log.info("ignoring the unknown request field %a", name)


def read_defaults(folder: Path) -> dict[str, Any]:
    """The checkpoint's sampling settings, for the fields that a request leaves out."""
    path = folder / "generation_config.json"
    stored = read_json(path) if path.exists() else {}
    defaults = {}
    for name in CHECKPOINT_DEFAULTS:
        if (value := _whole_if_possible(stored.get(name))) is not None:
            try:
                msgspec.convert({name: value}, GenerationRequest)
                defaults[name] = value
            except msgspec.ValidationError as error:
                log.warning("not using a default of %s: %s", path, error)
    return defaults | {"temperature": 0} if stored.get("do_sample") is False else defaults


def _whole_if_possible(value: object) -> object:
    """JSON has one kind of number, and some clients write 100 as 100.0."""
    return int(value) if isinstance(value, float) and value.is_integer() else value
