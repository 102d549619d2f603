"""Calibration text from files as people save them, and from the usual sets on the hub."""

from __future__ import annotations

import gzip
import importlib
import io
import json
import zlib
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from ... import NybbleError
from ...models.checkpoint.plain_file import refuse_lfs_pointer
from ...models.checkpoint.text_file import as_text
from ...server.text.templates.template import ChatTemplate, ConversationRefused

NAMED = {  # the repository, and one file of it
    "wikitext2": ("Salesforce/wikitext", "wikitext-2-raw-v1/train-00000-of-00001.parquet"),
    "c4": ("allenai/c4", "en/c4-validation.00000-of-00008.json.gz"),
    "pileval": ("mit-han-lab/pile-val-backup", "val.jsonl.zst"),
}
JSON_KINDS = (".json", ".jsonl", ".ndjson")
DATE = datetime(2025, 6, 12, 9, 30)  # that templates are told
PIECE = 1 << 16  # characters of a long line that are read at a time
MAX_RECORD = 1 << 28  # characters in a .json file, or in one line of a .jsonl

TEXTS, CHATS = ("text", "content"), ("messages", "conversations", "conversation")
QUESTIONS = ("instruction", "prompt", "question", "input")
ANSWERS = ("output", "completion", "response", "answer")
SPEAKERS = {"human": "user", "gpt": "assistant", "bot": "assistant"}  # ShareGPT's names


def find_text(name: str) -> Path:
    """A file, or else a named set in the hub's cache."""
    if (path := Path(name).expanduser()).is_file():
        return path
    if (key := name.strip().lower().replace("-", "")) not in NAMED:
        raise NybbleError(f"there is no file {name!r}, and the named sets are {', '.join(NAMED)}")
    from huggingface_hub import hf_hub_download  # slow to import

    repository, file = NAMED[key]
    if not file.endswith(".gz"):
        _pyarrow(name)  # before the download, not after
    try:
        return Path(hf_hub_download(repository, file, repo_type="dataset"))
    except Exception as error:  # the client passes on the errors of whichever transport it uses
        reason = f"{type(error).__name__}: {error}".splitlines()[0]
    raise NybbleError(
        f"cannot download {name} from {repository} ({reason}): give a file, or leave out --calib-dataset "
        "to use the built-in text"
    )


def read_corpus(path: Path, template: ChatTemplate | None, *, blank_lines: bool = False) -> Iterator[str]:
    """The file's text, in pieces, and only as much as is asked for. Chats are rendered by the template."""
    name = Path(path.name.lower().removesuffix(".gz").removesuffix(".zst"))
    try:
        if name.suffix == ".parquet":
            with path.open("rb") as table:
                batches = _pyarrow(path.name).parquet.ParquetFile(table).iter_batches(256)
                rows = (row for batch in batches for row in batch.to_pylist())
                yield from _documents(path, ((f"row {n}", row) for n, row in enumerate(rows, 1)), template)
            return
        with path.open("rb") as stored, as_text(path, _decompressed(path, stored)) as file:
            if name.suffix in JSON_KINDS:
                yield from _documents(path, _records(path, file), template)
            else:
                yield from _lines(path, file, blank_lines)
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise NybbleError(f"cannot read {path}: {error}") from None


def _decompressed(path: Path, stored: io.BufferedReader) -> Any:
    refuse_lfs_pointer(path, stored.peek())
    if path.suffix.lower() == ".zst":
        return io.BufferedReader(_pyarrow(path.name).input_stream(stored, "zstd"))
    return gzip.open(stored) if path.suffix.lower() == ".gz" else stored


def _lines(path: Path, file: TextIO, blank_lines: bool) -> Iterator[str]:
    at_start = True
    for piece in iter(partial(file.readline, PIECE), ""):
        if "\0" in piece:
            raise NybbleError(f"{path} is not text: give a .txt, .json, .jsonl or .parquet file")
        if blank_lines or piece.strip() or not at_start:
            yield piece
        at_start = piece.endswith("\n")


def _records(path: Path, file: TextIO) -> Iterator[tuple[str, Any]]:
    """Either suffix is found on either layout: one JSON value to a line, or one value in all."""
    lines = enumerate(iter(partial(file.readline, MAX_RECORD), ""), 1)
    for count, (number, line) in enumerate((number, line) for number, line in lines if line.strip()):
        try:
            value = _parse(path, line, number)
        except NybbleError:
            if count:
                raise
            value = _parse(path, line + file.read(MAX_RECORD - len(line)), number)
        if isinstance(value, dict) and len(value) == 1:  # {"data": [...]} and {"messages": [...]}
            (inner,) = value.values()
            value = inner if isinstance(inner, list) else value
        if isinstance(value, list) and not (value and _is_message(value[0])):
            yield from ((f"record {n}", each) for n, each in enumerate(value, 1))
        else:
            yield f"line {number}", value


def _parse(path: Path, text: str, first_line: int) -> Any:
    if len(text) >= MAX_RECORD:
        raise NybbleError(
            f"{path} has a JSON value of over {MAX_RECORD} characters: save one record to a line"
        )
    try:
        return json.loads(text.lstrip("\ufeff").rstrip(), strict=False)
    except json.JSONDecodeError as error:
        raise NybbleError(f"{path}, line {first_line + error.lineno - 1}, is not JSON: {error.msg}") from None
    except RecursionError:
        raise NybbleError(f"{path}, line {first_line}, is nested too deeply") from None


def _documents(
    path: Path, records: Iterator[tuple[str, Any]], template: ChatTemplate | None
) -> Iterator[str]:
    for place, record in records:
        try:
            text = _text_of(record, template)
        except (ConversationRefused, ValueError) as error:
            raise NybbleError(f"{path}, {place}: {error}") from None
        if text.strip():  # JSON can spell half of a surrogate pair, which is no character
            yield text.encode(errors="replace").decode().rstrip("\r\n") + "\n"


def render_chat(template: ChatTemplate, messages: Sequence[Mapping[str, Any]]) -> str:
    """Many templates write the date. Today's would change the text at midnight, and no run could resume."""
    return template.render(messages, variables={"strftime_now": DATE.strftime}, add_generation_prompt=False)


def _text_of(record: Any, template: ChatTemplate | None) -> str:
    if record is None or isinstance(record, str):
        return record or ""
    if isinstance(record, list):
        messages = [_message(each) for each in record]
        if template and messages:
            return render_chat(template, messages)
        return "\n".join(message["content"] for message in messages)
    fields = _fields(record)
    for key in (*CHATS, *TEXTS):
        if isinstance(fields.get(key), str | list):
            return _text_of(fields[key], template)
    question, answer = (
        "\n".join(filter(None, (_content(fields.get(key)) for key in keys))) for keys in (QUESTIONS, ANSWERS)
    )
    if question or answer:
        turns = (("user", question), ("assistant", answer))
        return _text_of([{"role": role, "content": text} for role, text in turns if text], template)
    if fields and not any(key in fields and fields[key] is None for key in (*CHATS, *TEXTS)):
        raise ValueError(
            f'expected "text", "messages", or "prompt" and "completion", and found {list(fields)[:8]}'
        )
    return ""


def _fields(record: Any) -> Mapping[str, Any]:
    if not isinstance(record, dict):
        raise ValueError(f"expected text or an object, and found {str(record)[:40]}")
    return {key.strip().lower(): value for key, value in record.items()}


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and any(
        set(keys) <= set(_fields(value)) for keys in (("role", "content"), ("from", "value"))
    )


def _message(value: Any) -> dict[str, str]:
    fields = _fields(value)
    if not isinstance(role := fields.get("role") or fields.get("from"), str):
        raise ValueError(f'expected a message with "role" and "content", and found {list(fields)[:8]}')
    role = role.strip().lower()
    content = _content(fields.get("content") or fields.get("value"))
    return {"role": SPEAKERS.get(role, role), "content": content}


def _content(value: Any) -> str:
    """Of OpenAI's list of parts, the texts, each on a line."""
    if isinstance(value, list):
        texts = (part.get("text") if isinstance(part, dict) else part for part in value)
        return "\n".join(str(text) for text in texts if text)
    return "" if value is None else str(value)


def _pyarrow(name: str) -> Any:
    try:
        importlib.import_module("pyarrow.parquet")
    except ImportError:
        raise NybbleError(f"reading {name} needs pyarrow: install nybble's datasets extra") from None
    return importlib.import_module("pyarrow")
