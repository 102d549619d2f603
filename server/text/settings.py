"""What a checkpoint says about its tokenizer outside tokenizer.json: named tokens and the chat template."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import msgspec

from ... import NybbleError
from ...models.json_file import read_json
from ...models.plain_file import read_plain, refuse_foreign_link

MOST_TEMPLATE_BYTES = 1 << 20
_File = TypeVar("_File")


@dataclass(frozen=True, slots=True)
class TokenizerSettings:
    special_tokens: dict[str, str]  # by the names that templates use: "bos_token", "eos_token", ...
    add_bos_token: bool | None  # None leaves it to tokenizer.json
    chat_template: str | None


class _TokenObject(msgspec.Struct):
    content: str


class _NamedTemplate(msgspec.Struct):
    name: str
    template: str


class _SpecialTokens(msgspec.Struct):
    bos_token: str | _TokenObject | None = None
    eos_token: str | _TokenObject | None = None
    unk_token: str | _TokenObject | None = None
    sep_token: str | _TokenObject | None = None
    pad_token: str | _TokenObject | None = None
    cls_token: str | _TokenObject | None = None
    mask_token: str | _TokenObject | None = None


class _Config(_SpecialTokens):
    add_bos_token: bool | None = None
    chat_template: str | list[_NamedTemplate] | None = None


def read_settings(folder: Path) -> TokenizerSettings:
    config = _read(folder / "tokenizer_config.json", _Config)
    older = _read(folder / "special_tokens_map.json", _SpecialTokens)
    special_tokens = {
        name: token if isinstance(token, str) else token.content
        for name in _SpecialTokens.__struct_fields__
        if (token := getattr(config, name) or getattr(older, name))
    }
    return TokenizerSettings(special_tokens, config.add_bos_token, _read_template(folder, config))


def _read_template(folder: Path, config: _Config) -> str | None:
    path = folder / "chat_template.jinja"
    if path.exists():
        refuse_foreign_link(path)
        try:
            return read_plain(path, MOST_TEMPLATE_BYTES).decode("utf-8-sig").replace("\r\n", "\n")
        except UnicodeDecodeError as error:
            raise NybbleError(f"cannot read {path}: {error}") from None
    stored = config.chat_template or _read(folder / "chat_template.json", _Config).chat_template
    if isinstance(stored, list):
        return _one_template({entry.name: entry.template for entry in stored})
    return stored or None


def _one_template(named: dict[str, str]) -> str | None:
    """Where there is one named tool_use, it takes the conversations that have tools."""
    if "default" not in named or "tool_use" not in named:
        return named.get("default")
    # Jinja drops a template's last newline, and the one after each of these tags.
    tool_use, default = (named[name].removesuffix("\n") for name in ("tool_use", "default"))
    return "{% if tools %}\n" + tool_use + "{%+ else %}\n" + default + "{%+ endif %}"


def _read(path: Path, shape: type[_File]) -> _File:
    """Each of these files is optional."""
    try:
        return msgspec.convert(read_json(path) if path.exists() else {}, shape)
    except msgspec.ValidationError as error:
        raise NybbleError(f"{path}: {error}") from None
