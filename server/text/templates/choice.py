"""What --chat-template names: a built-in template, a Jinja file, or LMDeploy's JSON."""

from __future__ import annotations

import io
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from .... import NybbleError
from ....models.checkpoint.text_file import as_text
from .builtin import INTERNVL, TEMPLATES
from .lmdeploy import BUILT_IN, Markers

CHECKPOINT_TEMPLATE = "hf"  # LMDeploy's name for the checkpoint's own template
MARKER_TEMPLATES = BUILT_IN | INTERNVL
MAX_FILE_BYTES = 1 << 20
KEYS = ("model_name", "model_path", "capability", *(field.name for field in fields(Markers)))
_JSON_START = re.compile(r'\s*\{\s*["\'}]')  # where Jinja has {{, {% or {#


@dataclass(frozen=True, slots=True)
class TemplateChoice:
    """The default leaves everything to the checkpoint."""

    source: str | None = None  # Jinja
    needs_prefix: bool = False  # the template does not write BOS, so the tokenizer adds it
    system: str | None = None  # for a conversation that has no system message
    stop_words: tuple[str, ...] = ()
    wraps_strings: bool = True  # whether `pipeline` takes a string for a user's turn


def template_names() -> list[str]:
    return sorted({CHECKPOINT_TEMPLATE, *MARKER_TEMPLATES, *TEMPLATES})


def choose_template(text: str | None) -> TemplateChoice:
    if text is None:
        return TemplateChoice()
    if text.lower() in template_names():
        return from_keys({"model_name": text}, "the chat template")
    if _JSON_START.match(text):
        return from_keys(read_keys(text, "the chat template"), "the chat template")
    content = read_template_file(text)
    if text.lower().endswith(".json") or _JSON_START.match(content):
        return from_keys(read_keys(content, text), text)
    if "messages" not in content:
        raise NybbleError(f"{text} is neither LMDeploy's JSON nor a Jinja template that uses `messages`")
    return TemplateChoice(content)


def read_template_file(name: str) -> str:
    """The user names it, so it may be a pipe."""
    try:
        with Path(name).expanduser().open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise NybbleError(f"{name} is larger than a chat template may be, which is 1 MiB")
        with as_text(Path(name), io.BufferedReader(io.BytesIO(data))) as text:
            return text.read()
    except FileNotFoundError:
        raise NybbleError(
            f"there is no file or built-in chat template {name!r}{_hint(name, template_names())}; "
            "`nybble list` prints the names"
        ) from None
    except (OSError, ValueError, RuntimeError) as error:
        raise NybbleError(f"cannot read the chat template {name[:200]!r}: {error}") from None


def read_keys(text: str, origin: str) -> dict[str, Any]:
    """Null counts as absent. An unknown key is refused, since it is most likely a typo."""
    try:
        given = json.loads(text, strict=False)
        json.dumps(given, ensure_ascii=False).encode()  # which fails on half of a surrogate pair
    except (ValueError, RecursionError) as error:
        raise NybbleError(f"{origin} is not valid JSON: {error}") from None
    if not isinstance(given, dict):
        raise NybbleError(f"{origin} must hold a JSON object, with keys such as user and assistant")
    keys = {key.strip().lower(): value for key, value in given.items() if value is not None}
    if unknown := [key for key in keys if key not in KEYS]:
        hint = _hint(unknown[0], KEYS) or f"; the keys are {', '.join(KEYS)}"
        raise NybbleError(f"{origin} has the unknown key {unknown[0]!r}{hint}")
    return keys


def from_keys(keys: Mapping[str, Any], origin: str) -> TemplateChoice:
    given = {key: _checked(key, value, origin) for key, value in keys.items() if value is not None}
    given.pop("model_path", None)
    name = given.pop("model_name", CHECKPOINT_TEMPLATE).lower()
    capability = given.pop("capability", "chat").lower()
    if capability not in ("chat", "completion"):
        raise NybbleError(f"{origin}: capability is {capability!r}, expected chat or completion")
    wraps = capability == "chat"
    if name in TEMPLATES and not given:  # a family's template has the roles that its tool calls need
        return TemplateChoice(TEMPLATES[name].source, False, None, TEMPLATES[name].end_of_turn, wraps)
    if name in MARKER_TEMPLATES or given.keys() - {"meta_instruction", "stop_words"}:
        markers = replace(MARKER_TEMPLATES.get(name, Markers(meta_instruction="")), **given)
        return TemplateChoice(markers.jinja(), True, None, markers.stop_words, wraps)
    if name != CHECKPOINT_TEMPLATE:
        raise NybbleError(
            f"{origin}: {name!r} is not a built-in template{_hint(name, template_names())}, "
            "and no keys such as user and assistant describe a new one"
        )
    return TemplateChoice(None, False, given.get("meta_instruction"), given.get("stop_words", ()), wraps)


def _checked(key: str, value: object, origin: str) -> Any:
    if key != "stop_words":
        if isinstance(value, str):
            return value
        raise NybbleError(f"{origin}: {key} is {value!r:.80}, expected a string")
    words = [value] if isinstance(value, str) else value
    if isinstance(words, list | tuple) and len(words) <= 64 and all(isinstance(each, str) for each in words):
        return tuple(words)
    raise NybbleError(f"{origin}: stop_words is {value!r:.80}, expected a list of at most 64 strings")


def _hint(word: str, known: Iterable[str]) -> str:
    near = get_close_matches(word.lower(), list(known), n=1)
    return f" (did you mean {near[0]}?)" if near else ""
