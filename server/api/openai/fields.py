"""From a JSON object to checked fields. A field that would change the answer is honoured or refused."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import msgspec

from ...generate.defaults import int_if_whole, with_defaults
from ...generate.errors import RequestError
from ...generate.llm import AsyncLLM
from ...generate.request import Json
from .aliases import ALIASES, LIMITS, MERGES
from .unsupported import UNSUPPORTED, check_unsupported

_Fields = TypeVar("_Fields", bound=msgspec.Struct)


def read_fields(llm: AsyncLLM, body: Json, shape: type[_Fields], **renamed: str) -> _Fields:
    """`renamed` maps the usual name of a field to the one that it has in this shape."""
    fields: Json = {}
    sent_as: dict[str, str] = {}  # errors use the client's own name for a field
    for given, name, value in _canonical(llm, body, shape, renamed):
        if name in fields and value != fields[name]:
            value = MERGES[name](fields[name], value) if name in MERGES else None
            if value is None:
                raise RequestError(f"`{sent_as[name]}` and `{given}` disagree. Send one.", param=given)
        fields[name], sent_as[name] = value, given
    if "max_completion_tokens" in fields:  # which overrides `max_tokens`, but not its other names
        limits = [body[name] for name in LIMITS if body.get(name) is not None and body[name] >= 0]
        if limits and type(fields["max_completion_tokens"]) is int:
            fields["max_completion_tokens"] = int(min(fields["max_completion_tokens"], *limits))
    try:
        request = msgspec.convert(with_defaults(fields, llm.processor.defaults), shape)
    except msgspec.ValidationError as error:
        found = re.search(r"at `\$\.(\w+)[^`]*`$", str(error))
        name = found[1] if found else ""
        given = sent_as.get(name, name)
        raise RequestError(str(error).replace(f"`$.{name}", f"`$.{given}"), param=given or None) from None
    for name in sent_as:
        if name not in shape.__struct_fields__:
            check_unsupported(name, fields[name], request, sent_as[name])
    model = llm.models.find(fields.get("model", ""))
    if "adapter_name" not in fields:
        return request
    adapter = llm.models.find(fields["adapter_name"], given := sent_as["adapter_name"])
    if model not in (llm.models.default, adapter):
        raise RequestError(f"`model` and `{given}` disagree. Send one.", param=given)
    return msgspec.structs.replace(request, model=adapter.name)


def _canonical(
    llm: AsyncLLM, body: Json, shape: type[msgspec.Struct], renamed: Mapping[str, str]
) -> Iterator[tuple[str, str, Any]]:
    """For each field that means something: its name as it was sent, our name, and its value."""
    own_names = getattr(
        shape, "own_names", ()
    )  # aliases elsewhere, that have their own meaning in this shape
    for given, value in body.items():
        if value is None:
            continue
        name, value = renamed.get(given, given), int_if_whole(value)
        if (alias := ALIASES.get(name)) and name not in own_names:
            try:
                ours = alias.fields(msgspec.convert(value, alias.kind))
            except (msgspec.ValidationError, ValueError) as error:
                raise RequestError(f"`{given}` is wrong: {error}", param=given) from None
            yield from ((given, *field) for field in ours.items() if field[1] is not None)
        elif name in shape.__struct_fields__ or name in UNSUPPORTED:
            yield given, name, value
        else:
            llm.log_unknown_field(given[:64])
