"""Where compiled code, self-check results and measurements are kept between starts.

Everything here can be made again, so a cache that is damaged, full or read-only costs only time. What it
cannot take goes to a fallback: a folder private to this user, in the temporary folder or in shared memory.
"""

from __future__ import annotations

import fcntl
import hashlib
import logging
import os
import shutil
import stat
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path

from .driver import DeviceError

log = logging.getLogger(__name__)

SHARED_MEMORY = "/dev/shm"  # which a container with a read-only root still has
LOCK_SECONDS = 120.0  # a builder that takes longer may be frozen, and a second build does no harm
SEAL_BYTES = 32
BAKED_VARIABLE = "NYBBLE_KERNEL_DIR"  # a folder from `nybble compile --output`, read before the cache


def cache_folder(name: str) -> Path:
    """A folder under NYBBLE_CACHE_DIR or the user's cache, which may be read-only, or else its fallback."""
    folder = _root() / name
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        mistaken = os.environ.get("NYBBLE_CACHE_DIR") and not os.path.isdir(_root())  # noqa: PTH112
        if mistaken or not (fallback := next(_fallbacks(folder, make=True), None)):
            raise _unwritable(folder, error) from error
        _warn_once(_root(), error.strerror, fallback.parent)
        return fallback
    return folder


def baked_folder() -> Path | None:
    return Path(named) if (named := os.environ.get(BAKED_VARIABLE)) else None


def require_writable(name: str) -> Path:
    """`cache_folder` with no fallback, for a command whose whole purpose is to fill the cache."""
    folder = _root() / name
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise _unwritable(folder, error) from error
    return folder


def write_atomically(path: Path, data: bytes) -> Path:
    """Another process sees the whole file or none of it. Returns where it went: `path`, or a fallback."""
    try:
        return _replace(path, data)
    except OSError as error:
        for fallback in _fallbacks(path.parent, make=True):
            with suppress(OSError):
                written = _replace(fallback / path.name, data)
                _warn_once(_root(), error.strerror, fallback.parent)
                return written
        raise _unwritable(path.parent, error) from error


def copies(path: Path) -> Iterator[Path]:
    """The files that `write_atomically(path)` may have left. Any of them may be damaged."""
    for folder in (path.parent, *_fallbacks(path.parent, make=False)):
        if os.path.isfile(folder / path.name):  # noqa: PTH113 (`is_file` raises where it may not look)
            yield folder / path.name


def sealed(data: bytes) -> bytes:
    """The data with its digest, so that damage shows. That goes last, where a library's loader ignores it."""
    return data + hashlib.sha256(data).digest()


def find_sealed(path: Path) -> tuple[Path, bytes] | None:
    """The first intact copy, and its data."""
    for copy in copies(path):
        with suppress(OSError):
            stored = copy.read_bytes()
            if sealed(data := stored[:-SEAL_BYTES]) == stored:
                return copy, data
    return None


def remember(path: Path, data: bytes) -> None:
    """Seal and write an entry. A failure is only a warning."""
    try:
        write_atomically(path, sealed(data))
    except DeviceError as error:
        log.warning("%s", error)


@contextmanager
def making(path: Path) -> Iterator[None]:
    """Lock an entry, so that processes which start together share one build of it."""
    lock, deadline = path.with_suffix(".lock"), time.monotonic() + LOCK_SECONDS
    with ExitStack() as stack:
        with suppress(OSError):  # a read-only folder, or a network file system with no locks
            while not _try_lock(lock, stack) and time.monotonic() < deadline:
                time.sleep(0.01)
        yield


def _try_lock(lock: Path, stack: ExitStack) -> bool:
    """The holder removes the file as it leaves, so a lock counts only if its file is still the named one."""
    with ExitStack() as attempt:
        file = attempt.enter_context(lock.open("w"))
        with suppress(BlockingIOError, FileNotFoundError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.path.samestat(os.fstat(file.fileno()), lock.stat()):
                attempt.callback(_remove, lock)
                stack.push(attempt.pop_all())
                return True
    return False


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()


def _replace(path: Path, data: bytes) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)  # the cache may be deleted while a server starts
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        draft = Path(scratch) / path.name
        draft.write_bytes(data)
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        return draft.replace(path)


def _root() -> Path:
    if named := os.environ.get("NYBBLE_CACHE_DIR"):
        return Path(named)
    try:
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "nybble"
    except RuntimeError:  # a container's user may have neither HOME nor an account
        return Path("/nonexistent/.cache/nybble")


def _fallbacks(folder: Path, *, make: bool) -> Iterator[Path]:
    """Code is loaded from them, so one that another user made, or could write to, is skipped."""
    name = f"{folder.name}-{hashlib.sha256(os.fsencode(folder.absolute())).hexdigest()[:16]}"
    for place in (os.environ.get("TMPDIR") or "/tmp", SHARED_MEMORY):
        own = Path(place) / f"nybble-{os.geteuid()}"
        with suppress(OSError):
            if make:
                own.mkdir(0o700, exist_ok=True)
            status = own.lstat()
            if stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid() and not status.st_mode & 0o077:
                if make:
                    (own / name).mkdir(exist_ok=True)
                yield own / name


@cache
def _warn_once(root: Path, reason: str | None, fallback: Path) -> None:
    log.warning(
        "cannot write to the cache %s: %s. Using %s; set NYBBLE_CACHE_DIR to choose.", root, reason, fallback
    )


def _unwritable(folder: Path, error: OSError) -> DeviceError:
    return DeviceError(
        f"cannot write to the cache {folder}: {error.strerror}. Point NYBBLE_CACHE_DIR elsewhere."
    )
