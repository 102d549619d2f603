"""Finds a checkpoint's tokenizer in any of the files that transformers reads one from. No code is run."""

from __future__ import annotations

import re
from codecs import BOM_UTF8
from collections.abc import Iterator, Set
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import msgspec
import tokenizers

from .... import NybbleError
from ....models.checkpoint.plain_file import read_plain
from .bpe import Json
from .from_byte_level import TIKTOKEN_LINE, from_tekken, from_tiktoken, from_vocab_and_merges
from .from_sentencepiece import from_sentencepiece
from .settings import Added, Id, TokenizerSettings

FILES = ("tokenizer.json", "tokenizer.model", "tekken.json", "tiktoken.model", "vocab.json")  # best first
MAX_JSON_BYTES, MAX_MODEL_BYTES = 256 << 20, 16 << 20
MAX_GAPS = 1 << 17
REMEDY = (
    "Copy tokenizer.json from the base model, or write it with transformers: "
    "AutoTokenizer.from_pretrained(folder).save_pretrained(folder)"
)
_VERSIONED = re.compile(
    r"tokenizer\.([0-5](?:\.\d{1,9})*)\.json"
)  # for transformers of that version or later


class _Model(msgspec.Struct):
    vocab: dict[str, Id] | list[tuple[str, float]] = {}


class _File(msgspec.Struct):
    model: _Model
    added_tokens: list[Added] = []


@dataclass(frozen=True, slots=True)
class LoadedTokenizer:
    tokenizer: tokenizers.Tokenizer
    tokens: Set[str]  # all of them
    gaps: set[int]  # ids that hold only a filler
    added: dict[str, Added]  # by content
    special_tokens: dict[str, str]  # by name, with the defaults that the vocabulary has


def find_file(folder: Path, settings: TokenizerSettings) -> Path:
    versions = {name: found[1] for name in settings.versioned_files if (found := _VERSIONED.fullmatch(name))}
    newest_first = sorted(versions, key=lambda name: list(map(int, versions[name].split("."))), reverse=True)
    for name in (*newest_first, *FILES):
        if (folder / name).exists():
            return folder / name
    raise NybbleError(f"{folder} has no {', '.join(FILES[:-1])} or vocab.json with merges.txt. {REMEDY}")


def load(path: Path, settings: TokenizerSettings, rows: int) -> LoadedTokenizer:
    """`rows` is how many tokens the model has room for."""
    native = path.name.startswith("tokenizer.") and path.suffix == ".json"
    data = read_plain(path, MAX_JSON_BYTES) if native else msgspec.json.encode(convert(path, settings))
    data = data.removeprefix(BOM_UTF8)
    file = msgspec.json.decode(data, type=_File)
    data, gaps = _fill_gaps(data, file)
    tokenizer = tokenizers.Tokenizer.from_str(data.decode())
    # Quantizing and training scripts leave these on in the file, and they would alter prompts silently.
    tokenizer.truncation = tokenizer.padding = None

    added = {token.content: token for token in file.added_tokens if token.content}
    tokens = {*dict(file.model.vocab), *added}
    named = {name: t for name, t in settings.default_tokens.items() if t in tokens} | settings.special_tokens
    # As in transformers, the settings' tokens join the file's, at the next ids. Conversion has placed some.
    more = {
        token.content: token
        for number, token in settings.added.items()
        if native and (number in settings.flagged_ids or token.content not in added)
    }
    for content in (*named.values(), *settings.extra_tokens):
        if content not in added and len(content) > 1:  # a padding token such as "!" is ordinary text as well
            more.setdefault(content, Added(content, special=True))
    for content, token in more.items():
        if content and (content in tokens or len(tokens) + len(gaps) < rows):
            added[content] = token
            tokens.add(content)
    tokenizer.add_tokens([library_token(token) for content, token in more.items() if content in added])
    return LoadedTokenizer(tokenizer, tokens, gaps, added, named)


def _fill_gaps(data: bytes, file: _File) -> tuple[bytes, set[int]]:
    """The library numbers a new token by counting the others, which after a gap gives an id in use."""
    ids = file.model.vocab
    if isinstance(ids, list) or len(ids) > max(ids.values(), default=-1):
        return data, set()
    whole = msgspec.json.decode(data)
    stated = msgspec.convert({t["content"]: t["id"] for t in whole.get("added_tokens", ())}, dict[str, Id])
    ids = stated | ids
    if (missing := max(ids.values()) + 1 - len(ids)) > MAX_GAPS:
        raise ValueError(f"it has no token for {missing} of its ids, expected at most {MAX_GAPS}")
    gaps = set(range(max(ids.values()))) - set(ids.values())
    whole["model"]["vocab"] = ids | {f" gap {number}": number for number in gaps}  # no word is spelled so
    return msgspec.json.encode(whole), gaps


def convert(path: Path, settings: TokenizerSettings) -> Json:
    """What tokenizer.json would say. Raises ValueError for a file that cannot be converted."""
    if path.name == "vocab.json":
        return from_vocab_and_merges(path, settings)
    if path.name == "tekken.json":
        return from_tekken(path)
    data = read_plain(path, MAX_MODEL_BYTES)
    return from_tiktoken(data, settings) if TIKTOKEN_LINE.match(data) else from_sentencepiece(data, settings)


def library_token(token: Added) -> tokenizers.AddedToken:
    return tokenizers.AddedToken(**msgspec.structs.asdict(token))


@contextmanager
def blaming(path: Path) -> Iterator[None]:
    """The library raises plain `Exception`, and where it panics, not even that."""
    try:
        yield
    except NybbleError:
        raise
    except BaseException as error:
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        raise NybbleError(f"cannot read {path}: {error!s:.500}. {REMEDY}") from None
