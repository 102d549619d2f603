"""The output folder. A run works in a hidden folder inside it, where an interrupted run finds its work again.

    .partial/job.json      the settings, which a run must share to resume
    .partial/progress.npz  the count of finished layers, and the residuals that follow them
    .partial/sensitivity.npz  the same for the first pass of `mixed`, with what it has measured
    .partial/choices       the precisions that `mixed` gave the layers so far
    .partial/draft/        the files so far, renamed to ready/ when all are written
    .partial/moved         where the calibration file went, if the folder held one

The files then move up, config.json last, and until that is there no tool takes the folder for a model.
Renaming one whole folder would be simpler, but fails if the output is a mounted volume.
People publish the folder, so what `calibrate` saved in it, which holds their text, first moves out.
"""

from __future__ import annotations

import itertools
import json
import os
import shutil
import time
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, Literal

import numpy as np

from ... import NybbleError
from ...models.checkpoint.json_file import read_json
from .arrays import Floats
from .calibration import FILE as CALIBRATION
from .locked_folder import locked_folder, remove_if_empty

PARTIAL, UNFINISHED = ".partial", ".unfinished"
IN_PARTIAL = (
    "job.json",
    "progress.npz",
    "sensitivity.npz",
    "choices",
    "draft",
    "ready",
    "moved",
    CALIBRATION,
)
IGNORED = (PARTIAL, "lost+found", ".DS_Store")
SAVING_SHARE = 0.1  # of the time, at most, goes on saving progress

Stage = Literal["progress", "sensitivity"]


class WorkDir:
    def __init__(self, folder: Path) -> None:
        self.folder, self.partial = folder, folder / PARTIAL
        self.draft, self._ready = self.partial / "draft", self.partial / "ready"
        self._job = self.partial / "job.json"
        self._moved = self.partial / "moved"
        self._next_save = 0.0

    @property
    def calibration(self) -> Path | None:
        """The file that `calibrate` saved in this folder, wherever it is now."""
        if (path := self.folder / CALIBRATION).exists():
            return path
        return Path(os.fsdecode(self._moved.read_bytes())) if self._moved.exists() else None

    @property
    def is_ready(self) -> bool:
        """Whether only `publish` is left to do."""
        return self._ready.exists()

    @property
    def has_work(self) -> bool:
        """Whether there is anything to lose."""
        saved = (any(self.partial.rglob(name)) for name in ("*.safetensors", "sensitivity.npz"))
        return self.is_ready or any(saved)

    def require_space(self, needed: int) -> None:
        needed -= sum(path.stat().st_size for path in self.partial.rglob("*") if path.is_file())
        if (free := shutil.disk_usage(self.folder).free) < needed:
            raise NybbleError(
                f"{self.folder} needs {needed / 1e6:,.1f} MB, and its disk has {free / 1e6:,.1f} MB free: "
                "make room, or give a --work-dir on another disk"
            )

    def require_way_out(self) -> None:
        """For the calibration file. Beside a mounted volume may be a container's disk, which is not kept."""
        folder = self.folder.resolve()
        if (folder / CALIBRATION).exists() and (folder.is_mount() or not os.access(folder.parent, os.W_OK)):
            raise NybbleError(
                f"{self.folder / CALIBRATION} holds your text, so it cannot stay with the model, and there "
                f"is no place for it beside {folder}: move it out, and give it as --calib-dataset"
            )

    def begin(self, job: Mapping[str, Any]) -> None:
        """Start the job, or resume it."""
        if not self.has_work or not self._job.exists():
            shutil.rmtree(self.partial, ignore_errors=True)  # work of unknown settings is of no use
            self.draft.mkdir(parents=True)
            write(self._job, json.dumps(job).encode())
        earlier = read_json(self._job)
        changed = [key for key in {**job, **earlier} if earlier.get(key) != job.get(key)]
        if changes := ", ".join(f"{key} was {earlier.get(key, 'absent')}" for key in changed):
            raise NybbleError(
                f"{self.folder} holds an unfinished run in which {changes}: repeat that command on the same "
                f"files to finish it, delete {self.partial} to give it up, or give another --work-dir"
            )

    def settle(self, choices: str) -> None:
        """Layers that were written with other choices, as another device may make, will be written again."""
        if (path := self.partial / "choices").exists() and path.read_bytes() != choices.encode():
            (self.partial / "progress.npz").unlink(missing_ok=True)
        write(path, choices.encode())

    def progress(self, stage: Stage = "progress") -> tuple[int, list[Floats]]:
        """What `save_progress` last saved. A damaged file costs only the time to start again."""
        with (
            suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile),
            np.load(self.partial / f"{stage}.npz") as saved,
        ):
            return int(saved["layers"]), [saved[f"arr_{n}"] for n in range(len(saved.files) - 1)]
        return 0, []

    def save_progress(
        self, layers: int, residuals: Sequence[Floats], *, always: bool, stage: Stage = "progress"
    ) -> None:
        if (start := time.monotonic()) >= self._next_save or always:
            with replacing(self.partial / f"{stage}.npz") as file:
                np.savez(file, *residuals, layers=layers)
            self._next_save = start + (time.monotonic() - start) / SAVING_SHARE

    def publish(self) -> Path | None:
        """Returns where the calibration file went, if the folder held one."""
        if not self.is_ready:
            self.draft.rename(self._ready)
        files = sorted(self._ready.iterdir(), key=lambda path: path.name == "config.json")
        if taken := [path.name for path in files if os.path.lexists(self.folder / path.name)]:
            raise NybbleError(
                f"{self.folder / taken[0]} has appeared during the run, and the output has a file of that "
                "name: move it away and repeat the command, which will resume"
            )
        if (self._ready / "config.json").exists() and (self.folder / CALIBRATION).exists():
            self._move_calibration_out()
        moved = self.calibration
        for path in files:
            path.rename(self.folder / path.name)
        shutil.rmtree(self.partial)
        return moved

    def _move_calibration_out(self) -> None:
        folder = self.folder.resolve()
        for number in itertools.count(1):
            home = folder.with_name(f"{folder.name}-calibration{f'-{number}' * (number > 1)}")
            with suppress(FileExistsError):
                home.mkdir(folder.stat().st_mode & 0o777)  # no more people can read it than before
                break
        try:
            write(self._moved, os.fsencode(home / CALIBRATION))
            (folder / CALIBRATION).rename(home / CALIBRATION)
        finally:
            remove_if_empty(home)


@contextmanager
def claim(folder: Path, allowed: Sequence[str] = ()) -> Iterator[WorkDir]:
    """Lock a folder that holds nothing but `allowed` files and unfinished work. It is made if need be."""
    busy = f"{folder} is in use by another run: wait for it, or give another --work-dir"
    try:
        if folder.is_file():
            raise NybbleError(f"{folder} is a file: give a new or empty folder as --work-dir")
        with locked_folder(folder, busy):
            work = WorkDir(folder)
            others = sorted({path.name for path in folder.iterdir()} - {*IGNORED, *allowed})
            if work.is_ready:  # some of the output may have moved up
                others = []
            if work.partial.exists():  # other programs use that name too
                inside = sorted(path.name.removesuffix(UNFINISHED) for path in work.partial.iterdir())
                others += [f"{PARTIAL}/{name}" for name in inside if name not in (*IN_PARTIAL, *IGNORED)]
            if others:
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
            f"cannot work in {folder} ({error}). Fix that and repeat the command, which will resume"
        ) from None


def write(path: Path, data: bytes) -> None:
    with replacing(path) as file:
        file.write(data)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Even after a power cut, the file is whole or as it was."""
    unfinished = path.with_name(path.name + UNFINISHED)
    with unfinished.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
    unfinished.replace(path)
