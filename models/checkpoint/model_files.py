"""Which files of a folder, beside the weights, are its model's.

People keep their own work in these folders. So a file counts only if it has a standard name, or if another
of the model's files names it.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from ... import NybbleError
from .json_file import read_json
from .plain_file import read_plain, refuse_foreign_link
from .quantization import SIDE_FILES
from .sentence_transformers import EMBEDDING_FILES

ADAPTER = "adapter_config.json"
CONFIG_FILES = (
    "config.json",
    "generation_config.json",
    ADAPTER,
    *SIDE_FILES,
    "preprocessor_config.json",
    "processor_config.json",
)
VOCABULARIES = ("tokenizer.json", "tokenizer.model")
OTHER_VOCABULARIES = ("vocab.json", "merges.txt", "tekken.json", "tiktoken.model")
TOKENIZER_SETTINGS = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
)
NAMED_TEMPLATES = "additional_chat_templates/*.jinja"
MAX_BYTES = 256 << 20

_MISTRAL_VOCABULARY = re.compile(r"tokenizer\.model\.v\d+(m\d+)?")
_LICENCE = re.compile(r"(LICEN[CS]E|NOTICE)([-_.](MODEL|CODE|APACHE|MIT))?(\.(txt|md))?", re.IGNORECASE)
_RELATIVE_IMPORT = re.compile(rb"^[ \t]*from +\.(?:(\w+) +import| import +([\w, ]+))", re.MULTILINE)
# Settings that say where the original's files were, which is private and no longer true.
_PATH_KEYS = (
    "_name_or_path",
    "name_or_path",
    "transformers_weights",
    "tokenizer_file",
    "special_tokens_map_file",
)


def model_files(folder: Path) -> set[str]:
    """Its configs, its tokenizer, and the code that they name."""
    configs = _files_in(folder).intersection(CONFIG_FILES)
    embedding = {name for name in EMBEDDING_FILES if (folder / name).is_file()}
    return configs | embedding | _code(folder, configs) | tokenizer_files(folder)


def tokenizer_files(folder: Path) -> set[str]:
    listed = _settings(folder / "tokenizer_config.json").get("fast_tokenizer_files")
    versions = [name for name in _strings(listed) if re.fullmatch(r"tokenizer\.[\d.]+\.json", name)]
    return {
        *_files_in(folder) & {*VOCABULARIES, *OTHER_VOCABULARIES, *TOKENIZER_SETTINGS, *versions},
        *filter(_MISTRAL_VOCABULARY.fullmatch, _files_in(folder)),
        *(str(path.relative_to(folder)) for path in folder.glob(NAMED_TEMPLATES) if path.is_file()),
        *_code(folder, ["tokenizer_config.json"]),
    }


def licence_files(folder: Path) -> set[str]:
    """A copy of a model must carry these, but the name alone does not show that one is the model's."""
    return set(filter(_LICENCE.fullmatch, _files_in(folder)))


def read_for_copy(folder: Path, names: Iterable[str]) -> dict[str, bytes]:
    """Copies are often published, so they follow no link to a secret, and keep no path of this machine."""
    files = {}
    for name in sorted(names):
        refuse_foreign_link(path := folder / name)
        files[name] = read_plain(path, MAX_BYTES)
        if name in ("config.json", "tokenizer_config.json"):
            settings = read_json(path)
            if (kept := _without_paths(settings)) != settings:
                files[name] = (json.dumps(kept, indent=2) + "\n").encode()
    return files


def _without_paths(settings: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_paths(value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if key not in _PATH_KEYS
    }


def _code(folder: Path, configs: Iterable[str]) -> set[str]:
    """The modules in `auto_map`, and those that they import. Other tools run them, and we never do."""
    classes = (name for config in configs for name in _auto_classes(_settings(folder / config)))
    waiting = [name.rpartition("--")[2].partition(".")[0] for name in classes]  # [repository--]module.Class
    present, found = _files_in(folder), set()
    while waiting:
        if (file := f"{waiting.pop()}.py") in present and file not in found:
            found.add(file)
            for module, modules in _RELATIVE_IMPORT.findall(read_plain(folder / file, MAX_BYTES)):
                waiting += (module or modules).decode().replace(",", " ").split()
    return found


def _auto_classes(settings: dict[str, Any]) -> Iterator[str]:
    yield from _strings(settings.get("auto_map"))
    for section in settings.values():
        if isinstance(section, dict):
            yield from _auto_classes(section)


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _strings(each)


def _settings(path: Path) -> dict[str, Any]:
    """A missing or damaged file names no others."""
    with suppress(NybbleError):
        return read_json(path)
    return {}


def _files_in(folder: Path) -> set[str]:
    return {path.name for path in folder.iterdir() if path.is_file()}
