"""An adapter on the host, checked against its base's config before any weights load."""

from __future__ import annotations

import logging
import re
from collections.abc import Mapping, Set
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import NDArray

from ... import NybbleError
from ..checkpoint.inventory import FLOATS
from ..checkpoint.locations import MatrixLocation
from ..checkpoint.methods.rules import timed_matching
from ..checkpoint.readers.base import finite
from ..checkpoint.stored_tensor import StoredTensor
from ..checkpoint.tensor_files import map_file
from ..config import ModelConfig
from .config import MERGE, AdapterConfig
from .source import WEIGHT_FILES

log = logging.getLogger(__name__)

# The wrapper's prefix, the module, which matrix, and the adapter's name if a raw state dict was saved.
TENSOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])(?:\.\w+)?\.weight")
IN_LAYER = re.compile(r"(.+?)\.(\d{1,6})\.(.+)")
WRAPPERS = {"model", "language_model"}  # transformers has nested a decoder under these in several ways
TOWER = re.compile(
    r"(model\.)?(visual|vision_\w+|audio_tower|embed_(vision|audio)|multi_modal_projector|connector|mlp1)\."
)
ABSORBED = "kv_b"  # latent attention never computes this matrix's outputs
MAX_UPDATE = 1e30  # of scale * max|A| * max|B|, which is kept in float32


class Update(NamedTuple):
    """Of one module: its weight gains scale * b @ a. Both are in the checkpoint's own order."""

    a: NDArray[Any]  # [rank][inputs]
    b: NDArray[Any]  # [outputs][rank]
    scale: float


@dataclass(frozen=True, slots=True)
class Adapter:
    config: ModelConfig  # of the whole base
    updates: Mapping[str, Update]  # by the base's name for the module
    base: str = ""  # the path or hub id of what it was trained over


def adaptable(config: ModelConfig) -> list[MatrixLocation]:
    """Every projection of every layer, but for the routed experts'."""
    blocks = ((index, block) for index, layer in enumerate(config.layers) for block in layer)
    every = (MatrixLocation(config, index, block, role) for index, block in blocks for role in block.matrices)
    return [location for location in every if location.role != ABSORBED]


def open_adapter(folder: Path, config: ModelConfig) -> Adapter:
    """It reads every value once, and keeps views of the file."""
    peft, modules = AdapterConfig(folder), {each.module: each for each in adaptable(config)}
    for name in peft.listed:
        if any(f".{table}".endswith(f".{name}") for table in (config.names.embedding, config.names.head)):
            raise _unserved(f"{peft.settings.place}target_modules has {name}")
    pairs = _pairs(folder)
    for module in [module for module in pairs if _our_name(config, module) not in modules]:
        _refuse_unless_idle(config, module, pairs.pop(module))
    locations = {module: modules[_our_name(config, module)] for module in pairs}
    with timed_matching(f"{peft.settings.place}a regular expression", "the modules"):
        targets = [module for module, location in locations.items() if peft.targets(module, location.layer)]
        factors = {module: (peft.rank(module), peft.scale(module)) for module in targets}
        missing = _without_weights(config, peft, targets, modules.keys())
    updates = {
        locations[module].module: _checked(module, pairs[module], locations[module].module_shape, *own)
        for module, own in factors.items()
    }
    if missing:  # a base that is as wide and less deep shows only in this
        raise NybbleError(
            f"{folder} targets {missing[0]}, and has no weights for it, so it may be for another base: serve "
            "it over the one it was trained on, or if only some layers were, list them in layers_to_transform"
        )
    if len(updates) < len(targets):
        raise NybbleError(f"{folder} adapts one module under two names: save the adapter again")
    if left := pairs.keys() - targets:
        log.warning(
            "%s: as in PEFT, modules that are not targets are left out, such as %s", folder, min(left)
        )
    if not updates:
        raise NybbleError(f"{folder} adapts none of the model's projections: check its target_modules")
    return Adapter(config, updates, peft.base)


def _pairs(folder: Path) -> dict[str, tuple[StoredTensor, StoredTensor]]:
    """A and B, by the module's name in the model that was trained."""
    path = next((folder / file for file in WEIGHT_FILES if (folder / file).exists()), None)
    if not path:
        raise NybbleError(f"{folder} has no weights for its adapter: expected {' or '.join(WEIGHT_FILES)}")
    found: dict[str, dict[str, StoredTensor]] = {}
    for tensor in map_file(path):
        if not (name := TENSOR.fullmatch(tensor.name)):
            raise _unserved(f"{path} has {tensor.name}")
        if tensor.dtype not in FLOATS:
            raise NybbleError(f"{path}: {tensor.name} is {tensor.dtype}, expected {' or '.join(FLOATS)}")
        if found.setdefault(name[1], {}).setdefault(name[2], tensor) is not tensor:
            raise NybbleError(f"{path} has two adapters for {name[1]}: save one of them alone")
    for module, pair in found.items():
        if len(pair) < 2:
            raise NybbleError(f"{path} has only lora_{min(pair)} of {module}: save the adapter again")
    return {module: (pair["A"], pair["B"]) for module, pair in found.items()}


def _our_name(config: ModelConfig, module: str) -> str:
    """A module in the decoder's layers as the base's files name it, and any other as it is."""
    names, parts = config.names, IN_LAYER.fullmatch(module)
    if not parts or not set(parts[1].split(".")) <= WRAPPERS | set(names.layer.split(".")):
        return module
    inner = f".{parts[3]}"
    for theirs, ours in names.respelled.items():
        inner = inner.replace(theirs, ours)
    return f"{names.layer}.{parts[2]}{inner}"


def _refuse_unless_idle(config: ModelConfig, module: str, pair: tuple[StoredTensor, StoredTensor]) -> None:
    """Names such as q_proj also match in a vision tower. Training on text leaves those B at zero."""
    path, ours = pair[0].path, _our_name(config, module)
    if TOWER.match(module):
        if config.vision and finite(pair[1]).any():
            raise _unserved(f"{path} adapts {module}, in the vision encoder")
    elif not f"{ours}.".startswith(config.names.skipped):
        layer = ours.startswith(f"{config.names.layer}.") and IN_LAYER.fullmatch(ours)
        if layer and int(layer[2]) >= len(config.layers):
            raise _other_base(f"{path} adapts {module}, and the model has {len(config.layers)} layers")
        raise _unserved(f"{path} adapts {module}")


def _checked(
    module: str, pair: tuple[StoredTensor, StoredTensor], shape: tuple[int, int], rank: int, scale: float
) -> Update:
    a, b = pair
    if (b.shape[:1], a.shape[1:]) != (shape[:1], shape[1:]):
        raise _other_base(
            f"{a.path}: {module} has A of shape {list(a.shape)} and B of {list(b.shape)}, and the model's "
            f"matrix is {list(shape)}"
        )
    if (a.shape[:1], b.shape[1:]) != ((rank,), (rank,)):
        raise NybbleError(
            f"{a.path}: {module} has A of shape {list(a.shape)} and B of {list(b.shape)}, and r or "
            f"rank_pattern gives it rank {rank}: use the config that was saved with these weights"
        )
    if scale * float(abs(finite(a)).max()) * float(abs(finite(b)).max()) > MAX_UPDATE:
        raise NybbleError(f"{a.path}: {module} has an update over {MAX_UPDATE:g}: its training has diverged")
    return Update(a.array(), b.array(), scale)


def _without_weights(
    config: ModelConfig, peft: AdapterConfig, found: list[str], modules: Set[str]
) -> list[str]:
    """The targets that differ from one of those found only in their layer."""
    unadapted = modules - {_our_name(config, module) for module in found}
    kinds = sorted({(parts[1], parts[3]) for parts in map(IN_LAYER.fullmatch, found) if parts})
    every = ((f"{before}.{n}.{after}", n) for n in range(len(config.layers)) for before, after in kinds)
    return [name for name, n in every if _our_name(config, name) in unadapted and peft.targets(name, n)]


def _unserved(fact: str) -> NybbleError:
    return NybbleError(
        f"{fact}, and only this model's projections in its layers are adapted, but not routed experts or "
        f"kv_b_proj: check that the adapter is for this base, then train without that target, or {MERGE}"
    )


def _other_base(fact: str) -> NybbleError:
    return NybbleError(f"{fact}, so the adapter is for another base: serve it over the one it was trained on")
