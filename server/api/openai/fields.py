"""From a JSON object to a request. A field that would change its answer is honoured or refused."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from ....models.checkpoint.json_file import JsonSettings
from .aliases import ALIASES, LIMITS, MERGES
from .errors import ApiError
from .requests import GenerationRequest, Request
from .unsupported import UNSUPPORTED, check_unsupported

log = logging.getLogger(__name__)

_Request = TypeVar("_Request", bound=Request)

MAX_LOGGED_FIELDS = 100
CHECKPOINT_DEFAULTS = ("do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty")


class RequestReader:
    """Checks requests, and logs the name of each unknown field the first time that it is sent."""

    def __init__(self, defaults: Mapping[str, Any]) -> None:
        self._defaults = defaults
        self._logged: set[str] = set()

    def read(self, body: dict[str, Any], shape: type[_Request]) -> _Request:
        fields: dict[str, Any] = {}
        sent_as: dict[str, str] = {}  # errors use the client's own name for a field
        for given, name, value in self._translated(body, shape):
            if name in fields and value != fields[name]:
                value = MERGES[name](fields[name], value) if name in MERGES else None
                if value is None:
                    raise ApiError(f"`{sent_as[name]}` and `{given}` disagree. Send one.", param=given)
            fields[name], sent_as[name] = value, given
        if "temperature" in fields:  # which holds over a checkpoint that does not sample
            fields.setdefault("do_sample", True)
        if "max_completion_tokens" in fields:  # which holds over `max_tokens`, but not over its other names
            limits = [body[name] for name in LIMITS if body.get(name) is not None and body[name] >= 0]
            if limits and type(fields["max_completion_tokens"]) is int:
                fields["max_completion_tokens"] = int(min(fields["max_completion_tokens"], *limits))
        try:
            request = msgspec.convert({**self._defaults, **fields}, shape)
        except msgspec.ValidationError as error:
            found = re.search(r"at `\$\.(\w+)[^`]*`$", str(error))
            name = found[1] if found else ""
            given = sent_as.get(name, name)
            raise ApiError(str(error).replace(f"`$.{name}", f"`$.{given}"), param=given or None) from None
        for name in sent_as:
            if name not in shape.__struct_fields__:
                check_unsupported(name, fields[name], request, sent_as[name])
        return request

    def _translated(self, body: dict[str, Any], shape: type[Request]) -> Iterator[tuple[str, str, Any]]:
        """For each field that means something: its name as it was sent, our name, and its value."""
        for given, value in body.items():
            if value is None:
                continue
            name, value = shape.renamed.get(given, given), _whole_if_possible(value)
            if alias := ALIASES.get(name):
                try:
                    ours = alias.fields(msgspec.convert(value, alias.kind))
                except (msgspec.ValidationError, ValueError) as error:
                    raise ApiError(f"`{given}` is wrong: {error}", param=given) from None
                yield from ((given, *field) for field in ours.items() if field[1] is not None)
            elif name in shape.__struct_fields__ or name in UNSUPPORTED:
                yield given, name, value
            else:
                self._log_once(given[:64])

    def _log_once(self, name: str) -> None:
        if name not in self._logged and len(self._logged) < MAX_LOGGED_FIELDS:
            self._logged.add(name)
            log.info("ignoring the unknown request field %a", name)


def read_defaults(folder: Path) -> dict[str, Any]:
    """The checkpoint's sampling settings, for the fields that a request leaves out.

    Files that were written by hand have "false", 0 or "0.7", which are taken as they were meant.
    """
    path = folder / "generation_config.json"
    if not path.exists():
        return {}
    stored, defaults = JsonSettings.read(path), {}
    for name in filter(stored.__contains__, CHECKPOINT_DEFAULTS):
        value = _whole_if_possible(stored.values[name])
        if name == "top_p" and isinstance(value, int | float) and value > 1:
            log.warning("top_p is %s in %s, which keeps every token", value, path)
            continue
        given = {name: value.strip() if isinstance(value, str) else value}
        try:
            defaults[name] = getattr(msgspec.convert(given, GenerationRequest, strict=False), name)
        except msgspec.ValidationError as error:
            raise stored.fault(name, str(error).removeprefix("Expected ").partition(" - at ")[0]) from None
    return defaults


def _whole_if_possible(value: object) -> object:
    """JSON has one kind of number, and some clients write 100 as 100.0."""
    return int(value) if isinstance(value, float) and value.is_integer() else value
