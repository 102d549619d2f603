"""How each process writes its log, on stderr."""

from __future__ import annotations

import json
import logging
from contextlib import suppress
from datetime import UTC, datetime
from typing import Literal

LogFormat = Literal["plain", "text", "json"]  # plain is for commands that a person watches


class LogFormatter(logging.Formatter):
    """A record's `fields` are keys of its JSON. As text, they are in its message already."""

    def __init__(self, kind: LogFormat, prefix: str = "") -> None:
        super().__init__()
        self._kind, self._prefix = kind, prefix

    def format(self, record: logging.LogRecord) -> str:
        message = self._prefix + super().format(record)
        if self._kind == "plain":
            return f"nybble: {message}"
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        if self._kind == "text":
            return f"{time} {record.levelname} nybble: {message}"
        return json.dumps(
            {"time": time, "level": record.levelname, "message": message, **getattr(record, "fields", {})}
        )


def start_log(kind: LogFormat, prefix: str = "", level: int = logging.INFO) -> None:
    """It may be called again, once the format is known. A program's own handlers are left alone."""
    ours = logging.StreamHandler()
    ours.setFormatter(LogFormatter(kind))
    logging.basicConfig(handlers=[ours])
    for handler in logging.root.handlers:
        if isinstance(handler.formatter, LogFormatter):
            handler.setFormatter(LogFormatter(kind, prefix))
    logging.getLogger("nybble").setLevel(level)


def error_in(line: str) -> str | None:
    """The reason, if this is the line with which a server gives up."""
    if line.startswith("Error: "):
        return line.removeprefix("Error: ")
    with suppress(ValueError):
        if isinstance(record := json.loads(line), dict) and record.get("level") == "ERROR":
            return str(record.get("message"))
    return None
