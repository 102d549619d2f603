"""The folder that `convert` writes. The model is drafted in a hidden folder inside it, and then moves up.

config.json is the first file to go and the last to come, so at no moment does half a model look like one.
"""

from __future__ import annotations

import fcntl
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path

from .. import NybbleError
from ..models.source import CONFIG_FILES

DRAFT = ".converting"
TOKENIZER_FILES = (
    *("tokenizer.*", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.*", "merges.txt", "*.tiktoken", "chat_template.*"),
)
# Left beside a new model, any of these would be read as a part of it.
MODEL_FILES = (*CONFIG_FILES, *TOKENIZER_FILES, "model*.safetensors*", "pytorch_model*.bin*")


def matches(path: Path, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(path.name, pattern) for pattern in patterns)


@contextmanager
def drafted(folder: Path, *, overwrite: bool) -> Iterator[Path]:
    """A folder to write in. After a failure, `folder` is as it was."""
    made = []
    try:
        made = [path for path in (folder, *folder.parents) if not path.exists()]
        folder.mkdir(parents=True, exist_ok=True)
        with _locked(folder):
            held = sorted({path.name for path in folder.iterdir()} - {DRAFT, "lost+found"})
            if held and not overwrite:
                raise NybbleError(
                    f"{folder} is not empty (it holds {held[0]}): give another --dst-path, or --overwrite"
                )
            draft = folder / DRAFT
            shutil.rmtree(draft, ignore_errors=True)  # of a run that was killed
            try:
                draft.mkdir()
                yield draft
                _publish(draft, folder)
            finally:
                shutil.rmtree(draft, ignore_errors=True)
    except OSError as error:
        raise NybbleError(f"cannot write the model to {folder}: {error}") from None
    finally:
        for path in made:
            with suppress(OSError):  # it stays if there is anything in it
                path.rmdir()


def _publish(draft: Path, folder: Path) -> None:
    new = sorted(draft.iterdir(), key=lambda path: path.name == "config.json")
    for path in new:  # or a power cut could keep the renames and lose the data
        with path.open("rb") as file:
            os.fsync(file.fileno())
    old = [path for path in folder.iterdir() if matches(path, MODEL_FILES) and not path.is_dir()]
    for path in sorted(old, key=lambda path: path.name != "config.json"):
        path.unlink()
    for path in new:
        path.replace(folder / path.name)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    handle = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise NybbleError(f"another run is writing to {folder}: give another --dst-path") from None
        except OSError:
            pass  # some network file systems cannot lock a folder
        yield
    finally:
        os.close(handle)
