"""From the tower's row for each patch to the language model's embeddings, in each family's way."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np
from numpy.typing import NDArray

from ...gpu.device import Array, Epilogue, upload
from ...gpu.formats.dense import DenseWeight
from ...gpu.vision import Columns, Gelu, LayerNorm
from .config import RESAMPLER_HEAD, EncoderConfig
from .loader import EncoderLoader, third_of

Connector = Callable[[Array, tuple[int, int], Array], None]  # the patches, their rows and columns, and `out`

MLP_EPSILON, RESAMPLER_EPSILON = 1e-5, 1e-6  # their publishers' code has them, and not their configs


class _PixelShuffle:
    """Each square of patches is brought together, to be read as one long row."""

    def __init__(self, load: EncoderLoader, vision: EncoderConfig) -> None:
        squares = vision.table_side // vision.fold
        numbers = np.arange(vision.max_patches, dtype=np.int32).reshape(squares, vision.fold, squares, -1)
        order = numbers.transpose((2, 0, 1, 3) if vision.by_columns else (0, 2, 1, 3))
        self._ops, self._order = load.device.vision, upload(load.device, order.ravel())
        self._shuffled = load.sums(vision.max_patches, vision.width)

    def __call__(self, patches: Array) -> Array:
        self._ops.take_rows(patches, self._order, self._shuffled)
        return self._shuffled


class LinearConnector:
    """Idefics3's: the tower's final norm, a pixel shuffle, and one matrix."""

    def __init__(self, load: EncoderLoader, vision: EncoderConfig) -> None:
        self._ops, self._shuffle = load.device.vision, _PixelShuffle(load, vision)
        self._norm = _final_norm(load, vision)
        name = f"{vision.layout.connector_prefix}modality_projection.proj"
        self._project = load.module(name, Epilogue.FLOAT, vision.tokens)
        self._x = load.activations(vision.max_patches, vision.width)

    def __call__(self, patches: Array, grid: tuple[int, int], out: Array) -> None:
        self._ops.layer_norm(self._shuffle(patches), self._norm, self._x)
        self._project(self._x.reshape(len(out), self._project.matrix.inputs), out)


class MlpConnector:
    """InternVL's: a pixel shuffle, a norm, and two matrices."""

    def __init__(self, load: EncoderLoader, vision: EncoderConfig) -> None:
        prefix = vision.layout.connector_prefix
        self._ops, self._shuffle = load.device.vision, _PixelShuffle(load, vision)
        self._norm = load.norm(f"{prefix}0", MLP_EPSILON)
        self._up = load.module(f"{prefix}1", Epilogue.ACTIVATION, vision.tokens)
        self._down = load.module(f"{prefix}3", Epilogue.FLOAT, vision.tokens)
        self._x = load.activations(vision.tokens, self._up.matrix.inputs)
        self._inner = load.activations(vision.tokens, vision.hidden)

    def __call__(self, patches: Array, grid: tuple[int, int], out: Array) -> None:
        self._ops.layer_norm(self._shuffle(patches).reshape(*self._x.shape), self._norm, self._x)
        self._up(self._x, self._inner)
        self._ops.gelu(self._inner, Gelu.ERF)
        self._down(self._inner, out)


class Merger:
    """Qwen's: a norm of each patch, and two matrices on the patches of a token, which are neighbours."""

    def __init__(self, load: EncoderLoader, vision: EncoderConfig) -> None:
        prefix = vision.layout.connector_prefix
        self._ops, self._norm = load.device.vision, _final_norm(load, vision)
        self._up = load.module(f"{prefix}linear_fc1", Epilogue.ACTIVATION, vision.tokens)
        self._down = load.module(f"{prefix}linear_fc2", Epilogue.FLOAT, vision.tokens)
        self._x, self._inner = (load.activations(vision.tokens, self._up.matrix.inputs) for _ in range(2))

    def __call__(self, patches: Array, grid: tuple[int, int], out: Array) -> None:
        x, inner = self._x[: len(out)], self._inner[: len(out)]
        self._ops.layer_norm(patches, self._norm, x.reshape(*patches.shape))
        self._up(x, inner)
        self._ops.gelu(inner, Gelu.ERF)
        self._down(inner, out)


class Resampler:
    """MiniCPM-V's perceiver resampler: learned queries attend to the patches. Only keys get positions."""

    def __init__(self, load: EncoderLoader, vision: EncoderConfig) -> None:
        device, prefix = load.device, vision.layout.connector_prefix
        most, hidden = vision.max_patches, vision.hidden
        self._device, self._tower_norm = device, _final_norm(load, vision)
        self._widen = load.linear(lambda: [_widening(load, f"{prefix}kv_proj", hidden)], Epilogue.FLOAT, most)
        self._in_norm = load.norm(f"{prefix}ln_kv", RESAMPLER_EPSILON)
        self._sinusoids = upload(device, _sinusoids(most, hidden // 2))
        self._queries = upload(device, _queries(load, prefix).astype(device.dtype))
        self._k = load.linear(lambda: [_attention_input(load, prefix, 1)], Epilogue.ACTIVATION, most)
        self._v = load.linear(lambda: [_attention_input(load, prefix, 2)], Epilogue.ACTIVATION, most)
        self._o = load.module(f"{prefix}attn.out_proj", Epilogue.FLOAT, vision.tokens)
        self._out_norm = load.norm(f"{prefix}ln_post", RESAMPLER_EPSILON)
        last = DenseWeight(f"{prefix}proj", load.tensors[f"{prefix}proj"].T)
        self._project = load.linear(lambda: [last], Epilogue.FLOAT, vision.tokens)

        self._coordinates = device.empty((2 * most,), np.int32)
        self._narrow = load.activations(most, vision.width)
        self._sums = [load.sums(most, hidden) for _ in range(2)]
        self._activations = [load.activations(most, hidden) for _ in range(3)]
        self._attended = load.activations(vision.tokens, hidden)

    def __call__(self, patches: Array, grid: tuple[int, int], out: Array) -> None:
        ops, count, hidden, attended = self._device.vision, len(patches), out.shape[1], self._attended
        coordinates, narrow = self._coordinates[: 2 * count], self._narrow[:count]
        wide, positions, x, keys, values = (each[:count] for each in (*self._sums, *self._activations))
        # A patch's position embedding is that of its column, and then that of its row.
        self._device.write(coordinates, np.indices(grid, np.int32)[::-1].reshape(2, -1).T.ravel())
        ops.take_rows(self._sinusoids, coordinates, positions.reshape(2 * count, hidden // 2))

        ops.layer_norm(patches, self._tower_norm, narrow)
        self._widen(narrow, wide)
        ops.layer_norm(wide, self._in_norm, x, plus=positions)
        self._k(x, keys)
        ops.layer_norm(wide, self._in_norm, x)
        self._v(x, values)
        heads = hidden // RESAMPLER_HEAD
        ops.attend_all(Columns(self._queries), Columns(keys), Columns(values), heads, attended)
        self._o(attended, out)
        ops.layer_norm(out, self._out_norm, attended)
        self._project(attended, out)


CONNECTORS: Mapping[str, Callable[[EncoderLoader, EncoderConfig], Connector]] = {
    "idefics3": LinearConnector,
    "internvl_chat": MlpConnector,
    "minicpmv": Resampler,
    "qwen3_5": Merger,
}


def _final_norm(load: EncoderLoader, vision: EncoderConfig) -> LayerNorm[Array]:
    return load.norm(f"{vision.layout.tower_prefix}{vision.layout.tower.final_norm}", vision.norm_eps)


def _widening(load: EncoderLoader, name: str, hidden: int) -> DenseWeight:
    """A tower that is as wide as the language model has no such matrix."""
    stored = f"{name}.weight" in load.tensors
    return load.weight(name) if stored else DenseWeight(name, np.eye(hidden, dtype=np.float16))


def _attention_input(load: EncoderLoader, prefix: str, third: int) -> DenseWeight:
    name = f"{prefix}attn.in_proj"
    return third_of(name, load.tensors[f"{name}_weight"], load.floats(f"{name}_bias"), third)


def _queries(load: EncoderLoader, prefix: str) -> NDArray[np.float32]:
    """They are the same for every tile, so they are normed and projected once, here."""
    learned, name = load.floats(f"{prefix}query"), f"{prefix}attn.in_proj"
    weight, bias = np.split(load.tensors[f"{name}_weight"], 3)[0], np.split(load.floats(f"{name}_bias"), 3)[0]
    learned -= learned.mean(axis=1, keepdims=True)
    learned /= np.sqrt(learned.var(axis=1, keepdims=True) + RESAMPLER_EPSILON)
    normed = learned * load.floats(f"{prefix}ln_q.weight") + load.floats(f"{prefix}ln_q.bias")
    return np.asarray(normed @ weight.astype(np.float32).T + bias)


def _sinusoids(count: int, width: int) -> NDArray[np.float32]:
    """Sinusoidal positions, [count][width]: for each coordinate, its sines and then its cosines."""
    angles = np.outer(np.arange(count), 10000.0 ** -np.linspace(0, 1, width // 2, endpoint=False))
    return np.hstack([np.sin(angles), np.cos(angles)]).astype(np.float32)
