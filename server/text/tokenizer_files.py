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

from ... import NybbleError
from ...models.plain_file import read_plain
from .bpe import Json
from .from_byte_level import TIKTOKEN_LINE, from_tekken, from_tiktoken, from_vocab_and_merges
from .from_sentencepiece import from_sentencepiece
from .settings import Added, Id, TokenizerSettings

FILES = ("tokenizer.json", "tokenizer.model", "tekken.json", "tiktoken.model", "vocab.json")  # best first
MOST_JSON_BYTES, MOST_MODEL_BYTES = 256 << 20, 16 << 20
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
class Loaded:
    tokenizer: tokenizers.Tokenizer
    tokens: Set[str]  # all of them
    added: dict[str, Added]  # by content
    special_tokens: dict[str, str]  # by name, with the defaults that the vocabulary has


def find_file(folder: Path, settings: TokenizerSettings) -> Path:
    versions = {name: found[1] for name in settings.versioned_files if (found := _VERSIONED.fullmatch(name))}
    newest_first = sorted(versions, key=lambda name: list(map(int, versions[name].split("."))), reverse=True)
    for name in (*newest_first, *FILES):
        if (folder / name).exists():
            return folder / name
    raise NybbleError(f"{folder} has no {', '.join(FILES[:-1])} or vocab.json with merges.txt. {REMEDY}")


def load(path: Path, settings: TokenizerSettings, rows: int) -> Loaded:
    """`rows` is how many tokens the model has room for."""
    if path.name.startswith("tokenizer.") and path.suffix == ".json":
        data = read_plain(path, MOST_JSON_BYTES).removeprefix(BOM_UTF8)
    else:
        data = msgspec.json.encode(convert(path, settings))
    file = msgspec.json.decode(data, type=_File)
    tokenizer = tokenizers.Tokenizer.from_str(data.decode())
    # Quantizing and training scripts leave these on in the file, and they would alter prompts silently.
    tokenizer.truncation = tokenizer.padding = None

    added = {token.content: token for token in file.added_tokens}
    tokens = {*dict(file.model.vocab), *added}
    named = {name: t for name, t in settings.default_tokens.items() if t in tokens} | settings.special_tokens
    # As in transformers, the settings' tokens join the file's, at the next ids. Conversion has placed them.
    listed = (
        list(settings.added.values()) if path.name.startswith("tokenizer.") and path.suffix == ".json" else []
    )
    known = {*added, *(token.content for token in listed)}
    # A padding token such as "!" is ordinary text as well, which an answer must print.
    unlisted = [t for t in (*named.values(), *settings.extra_tokens) if t not in known and len(t) > 1]
    for token in (*listed, *(Added(content, special=True) for content in unlisted)):
        if (
            token.content
            and token != added.get(token.content)
            and (token.content in tokens or len(tokens) < rows)
        ):
            tokenizer.add_tokens([library_token(token)])
            added[token.content] = token
            tokens.add(token.content)
    return Loaded(tokenizer, tokens, added, named)


def convert(path: Path, settings: TokenizerSettings) -> Json:
    """What tokenizer.json would say. Raises ValueError for a file that cannot be converted."""
    if path.name == "vocab.json":
        return from_vocab_and_merges(path, settings)
    if path.name == "tekken.json":
        return from_tekken(path)
    data = read_plain(path, MOST_MODEL_BYTES)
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
