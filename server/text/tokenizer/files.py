"""Finds a checkpoint's tokenizer in any of the files that transformers reads one from. No code is run."""

from __future__ import annotations

import re
from collections.abc import Iterator, Set
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import msgspec
import tokenizers

from .... import NybbleError
from ....models.checkpoint.plain_file import read_plain
from ....models.checkpoint.text_file import read_text
from .bpe import Json
from .from_byte_level import TIKTOKEN_LINE, from_tekken, from_tiktoken, from_vocab_and_merges
from .from_sentencepiece import from_sentencepiece
from .settings import AddedToken, Id, TokenizerSettings

FILES = ("tokenizer.json", "tokenizer.model", "tekken.json", "tiktoken.model", "vocab.json")  # best first
MAX_JSON_BYTES, MAX_MODEL_BYTES = 256 << 20, 16 << 20
MAX_GAPS = 1 << 17
REMEDY = (
    "Copy tokenizer.json from the base model, or write it with transformers: "
    "AutoTokenizer.from_pretrained(folder).save_pretrained(folder)"
)
# For that version of transformers, or a later one.
_VERSIONED = re.compile(r"tokenizer\.([0-5](?:\.\d{1,9})*)\.json")


class _Model(msgspec.Struct):
    vocab: dict[str, Id] | list[tuple[str, float]] = {}


class _File(msgspec.Struct):
    model: _Model
    added_tokens: list[AddedToken] = []


@dataclass(frozen=True, slots=True)
class LoadedTokenizer:
    tokenizer: tokenizers.Tokenizer
    tokens: Set[str]  # all of them
    gaps: set[int]  # ids that hold only a filler
    added: dict[str, AddedToken]  # by content
    special_tokens: dict[str, str]  # by name, with the defaults that the vocabulary has


def find_file(folder: Path, settings: TokenizerSettings) -> Path:
    listed = settings.config.fast_tokenizer_files or []
    versions = {name: found[1] for name in listed if (found := _VERSIONED.fullmatch(name))}
    newest_first = sorted(versions, key=lambda name: list(map(int, versions[name].split("."))), reverse=True)
    for name in (*newest_first, *FILES):
        if (folder / name).exists():
            return folder / name
    raise NybbleError(f"{folder} has no {', '.join(FILES[:-1])} or vocab.json with merges.txt. {REMEDY}")


def load(path: Path, settings: TokenizerSettings, vocab_size: int) -> LoadedTokenizer:
    native = path.name.startswith("tokenizer.") and path.suffix == ".json"
    text = read_text(path, MAX_JSON_BYTES) if native else _as_json(convert(path, settings))
    file = msgspec.json.decode(text, type=_File)
    text, gaps = _fill_gaps(text, file)
    tokenizer = tokenizers.Tokenizer.from_str(text)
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
            more.setdefault(content, AddedToken(content, special=True))
    for content, token in more.items():
        if content and (content in tokens or len(tokens) + len(gaps) < vocab_size):
            added[content] = token
            tokens.add(content)
    tokenizer.add_tokens([library_token(token) for content, token in more.items() if content in added])
    return LoadedTokenizer(tokenizer, tokens, gaps, added, named)


def _fill_gaps(text: str, file: _File) -> tuple[str, set[int]]:
    """The library numbers a new token by counting the others, which after a gap gives an id in use."""
    ids = file.model.vocab
    if isinstance(ids, list) or len(ids) > max(ids.values(), default=-1):
        return text, set()
    whole = msgspec.json.decode(text)
    stated = msgspec.convert({t["content"]: t["id"] for t in whole.get("added_tokens", ())}, dict[str, Id])
    ids = stated | ids
    if (missing := max(ids.values()) + 1 - len(ids)) > MAX_GAPS:
        raise ValueError(f"it has no token for {missing} of its ids, expected at most {MAX_GAPS}")
    gaps = set(range(max(ids.values()))) - set(ids.values())
    whole["model"]["vocab"] = ids | {f" gap {number}": number for number in gaps}  # unlike any real token
    return _as_json(whole), gaps


def _as_json(value: Json) -> str:
    return msgspec.json.encode(value).decode()


def convert(path: Path, settings: TokenizerSettings) -> Json:
    """What tokenizer.json would say. Raises ValueError for a file that cannot be converted."""
    if path.name == "vocab.json":
        return from_vocab_and_merges(path, settings)
    if path.name == "tekken.json":
        return from_tekken(path)
    data = read_plain(path, MAX_MODEL_BYTES)
    text = data.decode("utf-8-sig", "replace")  # a tiktoken file is text, and a sentencepiece model is not
    return from_tiktoken(text, settings) if TIKTOKEN_LINE.match(text) else from_sentencepiece(data, settings)


def library_token(token: AddedToken) -> tokenizers.AddedToken:
    return tokenizers.AddedToken(**msgspec.structs.asdict(token))


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Names the file in any error. `tokenizers` raises a bare `Exception`, or a Rust panic."""
    try:
        yield
    except NybbleError:
        raise
    except BaseException as error:
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        raise NybbleError(f"cannot read {path}: {error!s:.500}. {REMEDY}") from None
