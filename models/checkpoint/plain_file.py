"""Opens the files of a checkpoint, which may come from anyone and so may be anything."""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from ... import NybbleError

_DIGEST = re.compile(r"[0-9a-f]{30,}")


@contextmanager
def open_plain(path: Path) -> Iterator[BinaryIO]:
    """Only a regular file: a pipe would block for ever, and a device has no end."""
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise NybbleError(f"cannot read {path}: it is not a regular file")
        with path.open("rb") as file:
            refuse_lfs_pointer(path, file.peek())
            yield file
    except OSError as error:
        raise NybbleError(f"cannot read {path}: {error.strerror}") from None


def read_plain(path: Path, max_bytes: int) -> bytes:
    with open_plain(path) as file:
        if (size := os.fstat(file.fileno()).st_size) > max_bytes:
            raise NybbleError(
                f"{path} has {size} bytes, and the limit for such a file is {max_bytes >> 20} MiB"
            )
        return file.read(size)


def refuse_lfs_pointer(path: Path, start: bytes) -> None:
    """A clone made without Git LFS has a few lines of text in place of each large file."""
    if start.startswith(b"version https://git-lfs"):
        raise NybbleError(f"{path} is a Git LFS pointer, not the file itself: run `git lfs pull` there")


def refuse_foreign_link(path: Path) -> None:
    """For a file that may hold any text and is passed on, as a template is to clients.

    Git and tar keep links, so a checkpoint could point one at a secret. A link out of the folder must lead to
    a file of its own name, or to one named by its digest, as all are in the hub's cache.
    """
    target = Path(os.path.realpath(path))
    inside = target.is_relative_to(os.path.realpath(path.parent))
    if not (inside or target.name == path.name or _DIGEST.fullmatch(target.name)):
        raise NybbleError(
            f"{path} is a link to {target}, outside its folder: if that is meant, copy the file in"
        )
