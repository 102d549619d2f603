"""Text files as people save them: UTF-8 or UTF-16, with or without a BOM, and with any line ends."""

from __future__ import annotations

import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from ... import NybbleError
from .plain_file import read_plain


@contextmanager
def as_text(path: Path, file: Any) -> Iterator[TextIO]:
    """`file` is a stream of the bytes of `path` that can `peek`."""
    try:
        with io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4])) as text:
            yield text
    except UnicodeError as error:
        raise NybbleError(f"{path} is not UTF-8 or UTF-16 ({error}): save it as UTF-8") from None


def read_text(path: Path, max_bytes: int) -> str:
    with as_text(path, io.BufferedReader(io.BytesIO(read_plain(path, max_bytes)))) as text:
        return text.read()
