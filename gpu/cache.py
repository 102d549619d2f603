"""Where compiled code and verdicts are kept between starts."""

from __future__ import annotations

import fcntl
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from .driver import DeviceError


def cache_folder(name: str) -> Path:
    """A folder under NYBBLE_CACHE_DIR or the user's cache."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = Path(os.environ.get("NYBBLE_CACHE_DIR") or home / "nybble") / name
    with _explained(folder):
        folder.mkdir(parents=True, exist_ok=True)
    return folder


def write_atomically(path: Path, data: bytes) -> None:
    """Another process sees the whole file or none of it."""
    with _explained(path.parent), tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        draft = Path(scratch) / path.name
        draft.write_bytes(data)
        draft.replace(path)


@contextmanager
def making(path: Path) -> Iterator[None]:
    """Take turns at a missing entry, so that ranks which start together share one build of it."""
    with _explained(path.parent):
        lock = path.with_suffix(".lock").open("w")
    with lock:
        with suppress(OSError):  # some network file systems have no locks, and a second build does no harm
            fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            yield
        finally:
            path.with_suffix(".lock").unlink(missing_ok=True)


@contextmanager
def _explained(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DeviceError(
            f"cannot write to the cache {folder}: {error.strerror}. Point NYBBLE_CACHE_DIR elsewhere."
        ) from error
