"""The output folder. A run works in a hidden folder inside it, where an interrupted run finds its work again.

    .partial/job.json      the settings, which a run must share to resume
    .partial/progress.npz  the count of finished layers, and the residuals that follow them
    .partial/draft/        the files so far, renamed to ready/ when all are written

The files then move up, config.json last, and until that is there no tool takes the folder for a model.
Renaming one whole folder would be simpler, but fails if the output is a mounted volume.
"""

from __future__ import annotations

import json
import os
import shutil
import time
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from .. import NybbleError
from ..models.json_file import read_json
from .arrays import Floats
from .locked_folder import locked_folder

PARTIAL = ".partial"
UNSEEN = (PARTIAL, "lost+found", ".DS_Store")
SAVING_SHARE = 0.1  # of the time, at most, goes on saving progress


class WorkDir:
    def __init__(self, folder: Path) -> None:
        self.folder, self.partial = folder, folder / PARTIAL
        self.draft, self._ready = self.partial / "draft", self.partial / "ready"
        self._job, self._progress = self.partial / "job.json", self.partial / "progress.npz"
        self._next_save = 0.0

    @property
    def is_ready(self) -> bool:
        """Whether only `publish` is left to do."""
        return self._ready.exists()

    @property
    def has_work(self) -> bool:
        """Whether there is anything to lose."""
        return self.is_ready or any(self.partial.rglob("*.safetensors"))

    def require_space(self, needed: int) -> None:
        needed -= sum(path.stat().st_size for path in self.partial.rglob("*") if path.is_file())
        if (free := shutil.disk_usage(self.folder).free) < needed:
            raise NybbleError(
                f"{self.folder} needs {needed / 1e6:,.1f} MB, and its disk has {free / 1e6:,.1f} MB free: "
                "make room, or give a --work-dir on another disk"
            )

    def begin(self, job: Mapping[str, Any]) -> None:
        """Start the job, or take it up again."""
        if not self.has_work or not self._job.exists():
            self.draft.mkdir(parents=True, exist_ok=True)
            write(self._job, json.dumps(job).encode())
        earlier = read_json(self._job)
        if changes := [f"{key} was {earlier.get(key)}" for key in job if earlier.get(key) != job[key]]:
            raise NybbleError(
                f"{self.folder} holds an unfinished run in which {', '.join(changes)}: repeat that command "
                f"to finish it, delete {self.partial} to give it up, or give another --work-dir"
            )

    def progress(self) -> tuple[int, list[Floats]]:
        """What `save_progress` last saved. A damaged file costs only the time to start again."""
        with (
            suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile),
            np.load(self._progress) as saved,
        ):
            return int(saved["layers"]), [saved[f"arr_{n}"] for n in range(len(saved.files) - 1)]
        return 0, []

    def save_progress(self, layers: int, residuals: Sequence[Floats], *, always: bool) -> None:
        if (start := time.monotonic()) >= self._next_save or always:
            with _replacing(self._progress) as file:
                np.savez(file, *residuals, layers=layers)
            self._next_save = start + (time.monotonic() - start) / SAVING_SHARE

    def publish(self) -> None:
        if not self.is_ready:
            self.draft.rename(self._ready)
        for path in sorted(self._ready.iterdir(), key=lambda path: path.name == "config.json"):
            path.rename(self.folder / path.name)
        shutil.rmtree(self.partial)


@contextmanager
def claim(folder: Path, welcome: Sequence[str] = ()) -> Iterator[WorkDir]:
    """Lock a folder that holds nothing but `welcome` files and unfinished work. It is made if need be."""
    busy = f"{folder} is in use by another run: wait for it, or give another --work-dir"
    try:
        if folder.is_file():
            raise NybbleError(f"{folder} is a file: give a new or empty folder as --work-dir")
        with locked_folder(folder, busy):
            work = WorkDir(folder)
            others = sorted({path.name for path in folder.iterdir()} - {*UNSEEN, *welcome})
            if others and not work.is_ready:
                raise NybbleError(
                    f"{folder} is in use: it holds {len(others)} file{'s' * (len(others) > 1)}, such as "
                    f"{others[0]}. Give a new or empty folder as --work-dir"
                )
            try:
                yield work
            finally:
                if not work.has_work:
                    shutil.rmtree(work.partial, ignore_errors=True)
    except OSError as error:
        raise NybbleError(
            f"cannot work in {folder} ({error}). Mend that and repeat the command, which will resume"
        ) from None


def write(path: Path, data: bytes) -> None:
    with _replacing(path) as file:
        file.write(data)


@contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
    """Even after a power cut, the file is whole or as it was."""
    unfinished = path.with_name(f"{path.name}.unfinished")
    with unfinished.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
    unfinished.replace(path)
