"""Whether an adapter was trained on the matrices that are served, or on those before AWQ rescaled them."""

from __future__ import annotations

import logging
from contextlib import suppress
from pathlib import Path

import numpy as np

from ... import NybbleError
from ...gpu.formats.base import Floats
from ..checkpoint.reader import open_weights
from ..config import read_config
from ..weights import ModelWeights

log = logging.getLogger(__name__)


def needs_scales(base: str, weights: ModelWeights) -> bool:
    """For an adapter that was trained on `base`. It warns if the scales are not to be had."""
    how, stored = weights.config.quantization, weights.folded_scales(0)
    unknown = stored is None and how and (how.usual.packing == "awq" or how.quantizes_input)
    if not (weights.folder and (stored or unknown)) or _is_served(base, weights, weights.folder):
        return False
    if unknown:
        log.warning(
            "WARNING: AWQ and SmoothQuant rescale channels, and this checkpoint does not say how. An adapter "
            "that was trained on %a may then answer differently. To avoid that, make the base with `nybble "
            "quantize`, or use one in GPTQ or FP8.",
            base[:200] or "the original",
        )
    return not unknown


def _is_served(base: str, weights: ModelWeights, folder: Path) -> bool:
    """A folder on this machine shows it by its norms. Of any other, there is only the name."""
    with suppress(NybbleError, OSError, ValueError):
        if base and (path := Path(base)).is_dir():
            ours, theirs = _gains(weights), _gains(open_weights(path, read_config(path, base=True)))
            return ours.shape == theirs.shape and np.allclose(ours, theirs, rtol=0.01)
    name = base.rstrip("/").rpartition("/")[2]
    from_hub = f"models--{base.replace('/', '--')}" in folder.parts
    return from_hub or (name == folder.resolve().name and "awq" in name.lower())


def _gains(weights: ModelWeights) -> Floats:
    layers = range(len(weights.config.layers))
    return np.concatenate([gain for layer in layers for gain in weights.gains(layer).values()])
