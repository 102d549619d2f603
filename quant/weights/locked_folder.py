"""An output folder that one run has to itself."""

from __future__ import annotations

import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ... import NybbleError


@contextmanager
def locked_folder(folder: Path, refusal: str) -> Iterator[None]:
    """Make the folder if need be, and lock it. `refusal` is the error if another run has the lock.

    The lock ends with the process, however that ends. Folders that were made here go again if left empty.
    """
    with ExitStack() as stack:
        for path in reversed((folder, *folder.parents)):
            if not path.exists():
                stack.callback(remove_if_empty, path)
        folder.mkdir(parents=True, exist_ok=True)
        handle = os.open(folder, os.O_RDONLY)
        stack.callback(os.close, handle)
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise NybbleError(refusal) from None
        except OSError:
            pass  # some network file systems cannot lock a folder
        yield


def remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
