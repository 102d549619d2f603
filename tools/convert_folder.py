"""The folder that `convert` writes. The model is staged in a hidden folder inside it, and then moved up.

Only an earlier model's own files are replaced. config.json is removed first and added last, so a partial
model never looks complete.
"""

from __future__ import annotations

import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from safetensors import SafetensorError, safe_open

from .. import NybbleError
from ..models.checkpoint.json_file import JsonSettings
from ..models.checkpoint.model_files import ADAPTER, licence_files, model_files
from ..models.checkpoint.tensor_files import INDEX, SINGLE, named_weight_files
from ..quant.weights.locked_folder import locked_folder

HIDDEN = ".converting"
LICENCES = "licences"  # in the weights' metadata: the names and digests of those that came with them


@contextmanager
def staging_folder(folder: Path, *, overwrite: bool) -> Iterator[Path]:
    """A folder to write in. After a failure, `folder` is as it was."""
    try:
        with locked_folder(folder, f"another run is writing to {folder}: give another --dst-path"):
            held = sorted({path.name for path in folder.iterdir()} - {HIDDEN, "lost+found"})
            if held and not overwrite:
                raise NybbleError(
                    f"{folder} is not empty (it holds {held[0]}): give another --dst-path, or --overwrite"
                )
            hidden = folder / HIDDEN
            shutil.rmtree(hidden, ignore_errors=True)  # of a run that was killed
            hidden.mkdir()
            try:
                (staging := hidden / "new").mkdir()
                yield staging
                _publish(staging, folder, hidden / "old")
            finally:
                shutil.rmtree(hidden, ignore_errors=True)
    except OSError as error:
        raise NybbleError(f"cannot write the model to {folder}: {error}") from None


def files_to_replace(folder: Path, staging: Path) -> set[str]:
    """Refuses if any other file has a staged file's name, or would be read as a part of the new model."""
    old, new = _earlier_model(folder), _names_in(staging)
    in_the_way = {name for name in {*new, SINGLE, INDEX} if os.path.lexists(folder / name)}
    others = (in_the_way | model_files(folder)) - old
    if clashes := sorted(name for name in others if not _same(folder / name, staging / name)):
        raise NybbleError(
            f"{folder} holds {', '.join(clashes)}, which the new model would replace or take for its own, "
            "and --overwrite removes only an earlier model's files: move that, or give another --dst-path"
        )
    return old


def licence_record(folder: Path, staging: Path) -> dict[str, str]:
    """Lets a later --overwrite tell the model's LICENSE from the user's, which may have the same text."""
    users = licence_files(folder) - _earlier_model(folder)
    copied = licence_files(staging) - users
    return {LICENCES: " ".join(sorted(_fingerprint(staging / name) for name in copied))}


def _earlier_model(folder: Path) -> set[str]:
    """Its files. Other projects have a config.json too, so it takes both a `model_type` and weights."""
    try:
        typed = "model_type" in JsonSettings.read(folder / "config.json")
        weights = {name for name in named_weight_files(folder) if (folder / name).is_file()}
    except NybbleError:
        return set()
    if not (typed and weights):
        return set()
    recorded = set()
    for name in weights:
        with suppress(SafetensorError), safe_open(folder / name, "np") as file:
            recorded.update((file.metadata() or {}).get(LICENCES, "").split())
    licences = {name for name in licence_files(folder) if _fingerprint(folder / name) in recorded}
    return (model_files(folder) - {ADAPTER}) | weights | licences


def _publish(staging: Path, folder: Path, backup: Path) -> None:
    new = sorted(_names_in(staging), key=lambda name: name == "config.json")
    for name in new:  # or a power cut could keep the renames and lose the data
        with (staging / name).open("rb") as file:
            os.fsync(file.fileno())
    old = sorted(files_to_replace(folder, staging), key=lambda name: name != "config.json")
    moves = [(folder / name, backup / name) for name in old]
    moves += [(staging / name, folder / name) for name in new if name in old or not (folder / name).exists()]
    with ExitStack() as undo:
        for source, target in moves:
            target.parent.mkdir(parents=True, exist_ok=True)
            undo.callback(_move_back, target, source)
            source.rename(target)
        undo.pop_all()


def _move_back(target: Path, source: Path) -> None:
    if not os.path.lexists(source):
        target.rename(source)


def _names_in(staging: Path) -> set[str]:
    return {str(path.relative_to(staging)) for path in staging.rglob("*") if path.is_file()}


def _same(one: Path, other: Path) -> bool:
    return one.is_file() and other.is_file() and _digest(one) == _digest(other)


def _fingerprint(path: Path) -> str:
    return f"{path.name}:{_digest(path)}"


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
