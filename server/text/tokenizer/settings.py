"""What a checkpoint says about its tokenizer beside the vocabulary: added and named tokens, and templates."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from .... import NybbleError
from ....models.checkpoint.json_file import JsonSettings, read_json
from ....models.checkpoint.plain_file import refuse_foreign_link
from ....models.checkpoint.text_file import read_text

MAX_TEMPLATE_BYTES, MAX_IDS = 1 << 20, 1 << 22
Id = Annotated[int, msgspec.Meta(ge=0, lt=MAX_IDS)]  # the library allocates by the highest, or aborts
# The tokenizer's class in transformers, where the checkpoint names none.
CLASS_OF_FAMILY = {
    **dict.fromkeys(("qwen2", "qwen3", "qwen3_moe"), "Qwen2Tokenizer"),
    **dict.fromkeys(("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"), "Qwen3_5Tokenizer"),
    **dict.fromkeys(("llama", "mistral", "mixtral"), "LlamaTokenizer"),
}
_DEFAULT_TOKENS = {
    "LlamaTokenizer": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "Qwen2Tokenizer": dict.fromkeys(("eos_token", "unk_token", "pad_token"), "<|endoftext|>"),
    "Qwen3_5Tokenizer": dict.fromkeys(("eos_token", "unk_token", "pad_token"), "<|endoftext|>"),
    "GPT2Tokenizer": dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>"),
}
_Shape = TypeVar("_Shape")


class AddedToken(msgspec.Struct, frozen=True):
    """A token that is matched in the text before any merging."""

    content: str
    special: bool = False
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool = False


class _NamedTemplate(msgspec.Struct):
    name: str
    template: str


class _SpecialTokens(msgspec.Struct):
    bos_token: str | AddedToken | None = None
    eos_token: str | AddedToken | None = None
    unk_token: str | AddedToken | None = None
    sep_token: str | AddedToken | None = None
    pad_token: str | AddedToken | None = None
    cls_token: str | AddedToken | None = None
    mask_token: str | AddedToken | None = None


class TokenizerConfig(_SpecialTokens):
    """tokenizer_config.json. special_tokens_map.json and chat_template.json each hold a part of it."""

    tokenizer_class: str | None = None
    fast_tokenizer_files: list[str] | None = None  # that stand in for tokenizer.json
    added_tokens_decoder: dict[Id, AddedToken] | None = None
    additional_special_tokens: list[str | AddedToken] | None = None
    extra_special_tokens: Any = None  # a list like the above, or tokens by name
    chat_control_tokens: list[str] | None = None  # that only the template may write
    add_bos_token: bool | None = None  # None leaves it to the vocabulary's file
    add_eos_token: bool | None = None
    add_prefix_space: bool | None = None
    legacy: bool | None = None  # if false, the dummy prefix precedes only the text, not each of its parts
    chat_template: str | list[_NamedTemplate] | dict[str, str] | None = None


@dataclass(frozen=True, slots=True)
class TokenizerSettings:
    config: TokenizerConfig
    family: str | None
    tokenizer_class: str | None
    added: dict[int, AddedToken]
    flagged_ids: set[int]  # of `added`, those whose flags are stated. added_tokens.json has none.
    special_tokens: dict[str, str]  # by the names that templates use: "bos_token", "image_token", ...
    default_tokens: dict[str, str]  # the class's, for names that no file has
    extra_tokens: list[str]  # special, with no name
    chat_template: str | None
    tool_use_template: str | None  # takes the conversations that have tools


def read_settings(folder: Path) -> TokenizerSettings:
    newer, older = (
        _read_config(folder / f"{name}.json") for name in ("tokenizer_config", "special_tokens_map")
    )
    # The older file wins in a checkpoint from before added_tokens_decoder.
    keys = older | newer if "added_tokens_decoder" in newer else newer | older
    config = _convert(keys, TokenizerConfig, folder / "tokenizer_config.json")
    named, extra = _special_tokens(config, keys, folder)

    path, specials = folder / "added_tokens.json", {*named.values(), *extra}
    numbers = _convert(read_json(path) if path.exists() else {}, dict[str, Id], path)
    added = {number: AddedToken(content, special=content in specials) for content, number in numbers.items()}

    family = _read_family(folder)
    tokenizer_class = (config.tokenizer_class or "").removesuffix("Fast") or CLASS_OF_FAMILY.get(family or "")
    defaults = _DEFAULT_TOKENS.get(tokenizer_class or "", {})
    templates = read_template_files(folder)
    stored = _stored_templates(config, folder) if "default" not in templates else {}
    return TokenizerSettings(
        config=config,
        family=family,
        tokenizer_class=tokenizer_class,
        added=dict(sorted((added | (config.added_tokens_decoder or {})).items())),
        flagged_ids=set(config.added_tokens_decoder or ()),
        special_tokens=named,
        default_tokens={name: token for name, token in defaults.items() if name not in keys},
        extra_tokens=extra,
        chat_template=(stored | templates).get("default"),
        tool_use_template=(stored | templates).get("tool_use"),
    )


def read_template_files(folder: Path) -> dict[str, str]:
    """By name. A blank file counts as absent."""
    more, templates = folder / "additional_chat_templates", {}
    for name, path in (
        ("default", folder / "chat_template.jinja"),
        ("default", more / "default.jinja"),
        ("tool_use", more / "tool_use.jinja"),
    ):
        if path.exists():
            refuse_foreign_link(path)
            if (source := read_text(path, MAX_TEMPLATE_BYTES)).strip():
                templates[name] = source
    return templates


def _stored_templates(config: TokenizerConfig, folder: Path) -> dict[str, str]:
    if templates := _by_name(config):
        return templates
    path = folder / "chat_template.json"
    return _by_name(_convert(_read_config(path), TokenizerConfig, path))


def _by_name(config: TokenizerConfig) -> dict[str, str]:
    stored = config.chat_template or {}
    if isinstance(stored, list):
        stored = {entry.name: entry.template for entry in stored}
    named = {"default": stored} if isinstance(stored, str) else stored
    return {name: source for name, source in named.items() if source.strip()}


def _special_tokens(
    config: TokenizerConfig, keys: dict[str, Any], folder: Path
) -> tuple[dict[str, str], list[str]]:
    """Those with names, and those without."""
    named = {name: getattr(config, name) for name in _SpecialTokens.__struct_fields__}
    named |= {
        name: token for name, token in keys.items() if name.endswith("_token") and isinstance(token, str)
    }
    more, path = config.extra_special_tokens or [], folder / "tokenizer_config.json"
    if isinstance(more, dict):
        named, more = named | _convert(more, dict[str, str | AddedToken | None], path), []
    extra = _convert(more, list[str | AddedToken], path) or config.additional_special_tokens or []
    return {name: _text(token) for name, token in named.items() if token}, list(map(_text, extra))


def _text(token: str | AddedToken) -> str:
    return token if isinstance(token, str) else token.content


def _read_family(folder: Path) -> str | None:
    """Of a vision model, that of its language model, if that has a section of its own."""
    if not (path := folder / "config.json").exists():
        return None
    settings = JsonSettings.read(path)
    language = settings.section(settings.spelling("llm_config", "text_config"))
    return str(language.values.get("model_type") or settings.values.get("model_type")).strip().lower()


def _read_config(path: Path) -> dict[str, Any]:
    """Each of these files is optional. It is checked alone, so that an error names the right one."""
    keys = read_json(path) if path.exists() else {}
    _convert(keys, TokenizerConfig, path)
    return keys


def _convert(value: object, shape: type[_Shape], path: Path) -> _Shape:
    try:
        return msgspec.convert(value, shape, str_keys=True)
    except msgspec.ValidationError as error:
        raise NybbleError(f"{path}: {error}") from None
