"""The folder that `convert` writes. The model is drafted in a hidden folder inside it, and then moves up.

config.json is the first file to go and the last to come, so at no moment does half a model look like one.
"""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .. import NybbleError
from ..models.source import CONFIG_FILES, TOKENIZER_FILES, matches
from ..quant.locked_folder import locked_folder

DRAFT = ".converting"
# Left beside a new model, any of these would be read as a part of it.
MODEL_FILES = (*CONFIG_FILES, *TOKENIZER_FILES, "model*.safetensors*", "pytorch_model*.bin*")


@contextmanager
def drafted(folder: Path, *, overwrite: bool) -> Iterator[Path]:
    """A folder to write in. After a failure, `folder` is as it was."""
    try:
        with locked_folder(folder, f"another run is writing to {folder}: give another --dst-path"):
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
