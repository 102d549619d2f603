"""Whether an adapter was trained on the matrices that are served, or on those before AWQ rescaled them.

Its only evidence is `base_model_name_or_path`. A folder on this machine is known by its norms, into which
every such method folds scales. Of any other base there is only the name.
"""

from __future__ import annotations

import logging
import re
from contextlib import suppress
from pathlib import Path

import numpy as np

from ... import NybbleError
from ...gpu.formats.base import Floats
from ..checkpoint.reader import open_weights
from ..config import read_config
from ..weights import ModelWeights

log = logging.getLogger(__name__)

SNAPSHOT = re.compile(r"models--([^/]+?)--([^/]+)/snapshots/[^/]+$")  # a folder of the hub's cache
# Words in a model's name: for the methods that fold scales, and for any quantized copy.
SCALED = re.compile(r"(?<![a-z])(auto)?(awq|w8a8|smoothquant)")
QUANTIZED = re.compile(r"(?<![a-z])(w\da\d|int[48]|\d-?bit|q[48]|quant|mixed|smooth|nybble)")


def needs_scales(base: str, weights: ModelWeights) -> bool:
    """For the adapters that were trained on `base`. It logs the choice wherever there is one."""
    if not weights.folder:
        return False
    theirs, stored = _on_this_machine(base, weights), weights.folded_scales(0)
    trained = f"adapters that were trained on {base[-200:]!a}" if base else "adapters that name no base"
    if _same_norms(weights, theirs) if theirs else _same_name(weights.folder, base):
        if stored:
            log.info("The %s are not rescaled: that is taken to be this quantized model", trained)
        return False
    if _is_scaled(theirs) if theirs else _named(SCALED, base):
        log.warning(
            "WARNING: AWQ and SmoothQuant rescale channels, so the %s suit only that checkpoint. They are "
            "applied as they are, and may answer differently unless this is a copy of it.",
            trained,
        )
        return False
    if stored:
        log.info(
            "The %s are rescaled, as quantizing rescaled this model. If they were trained on the quantized "
            "model, set their base_model_name_or_path to %a",
            trained,
            str(weights.folder),
        )
    elif _is_scaled(weights):
        log.warning(
            "WARNING: AWQ and SmoothQuant rescale channels, and this checkpoint does not say how. The %s may "
            "then answer differently. To avoid that, make the base with `nybble quantize`, or use one in "
            "GPTQ or FP8.",
            trained,
        )
    elif theirs:
        log.warning("WARNING: the %s may answer differently: that model's norms are not this one's.", trained)
    return bool(stored)


def _on_this_machine(base: str, served: ModelWeights) -> ModelWeights | None:
    with suppress(NybbleError, OSError, ValueError, RuntimeError):
        if base and (path := Path(base).expanduser()).is_dir():
            if served.folder and path.samefile(served.folder):
                return served
            found = open_weights(path, read_config(path, base=True))
            _gains(found), _is_scaled(found)  # a damaged one counts as absent
            return found
    return None


def _is_scaled(weights: ModelWeights) -> bool:
    """Where the files do not say, it is a guess. llm-compressor's AWQ shows only in a model's name."""
    if (stored := weights.folded_scales(0)) is not None:
        return bool(stored)
    if not (how := weights.config.quantization):
        return False
    return how.usual.packing == "awq" or how.quantizes_input or _named(SCALED, str(weights.folder))


def _same_norms(one: ModelWeights, other: ModelWeights) -> bool:
    """A copy in another type may round a few small gains coarsely."""
    ours, theirs = _gains(one), _gains(other)
    return ours.shape == theirs.shape and np.isclose(ours, theirs, rtol=0.01).mean() > 0.99


def _gains(weights: ModelWeights) -> Floats:
    layers = range(len(weights.config.layers))
    return np.concatenate([gain for layer in layers for gain in weights.gains(layer).values()])


def _same_name(folder: Path, base: str) -> bool:
    """A quantized copy may have its original's name, so a bare name must also say that it is quantized."""
    ours, theirs = _parts(str(folder := folder.resolve())), _parts(base)
    if SNAPSHOT.search(folder.as_posix()) and ours == theirs:
        return True
    return ours[-1] == theirs[-1] and (_named(SCALED, base) or _named(QUANTIZED, base))


def _named(words: re.Pattern[str], model: str) -> bool:
    return bool(words.search(_parts(model)[-1]))


def _parts(model: str) -> list[str]:
    """Of a hub id, or of a path on any system. A folder of the hub's cache has those of its id."""
    path = model[-512:].lower().replace("\\", "/").rstrip("/")
    return list(snapshot.groups()) if (snapshot := SNAPSHOT.search(path)) else path.split("/")
