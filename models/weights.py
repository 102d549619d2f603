"""A model's weights by their role in the decoder, wherever they come from."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, overload

import numpy as np
from numpy.typing import NDArray

from .. import NybbleError
from ..gpu.formats.base import Cut, Weight
from ..gpu.formats.dense import DenseWeight
from .checkpoint.locations import MatrixLocation, norm_sizes
from .config import ModelConfig
from .families import ATTENTION, MLP
from .sharding import Shard, whole


@dataclass(frozen=True, slots=True)
class Mlp:
    gate: Weight
    up: Weight
    down: Weight


@dataclass(frozen=True, slots=True)
class LayerWeights:
    """In a layer with a router, gate, up and down are the first expert's."""

    attention_norm: NDArray[np.float32]
    q: Weight
    k: Weight
    v: Weight
    o: Weight
    mlp_norm: NDArray[np.float32]
    gate: Weight
    up: Weight
    down: Weight
    q_norm: NDArray[np.float32] | None = None  # [head_size]
    k_norm: NDArray[np.float32] | None = None
    router: DenseWeight | None = None  # [experts][hidden], whole on every rank
    experts: Sequence[Mlp] = ()


class ModelWeights(Protocol):
    """Given a shard, a method reads and returns only that rank's part."""

    def metadata(self) -> ModelWeights:
        """The same shapes and formats, with nothing read."""

    def embedding(self, shard: Shard | None = None) -> DenseWeight: ...

    def head(self, shard: Shard | None = None) -> Weight | None:
        """None if the embedding serves as the head."""

    def final_norm(self) -> NDArray[np.float32]: ...

    def layer(self, index: int, shard: Shard | None = None) -> LayerWeights: ...

    def encoder_tensors(self) -> Mapping[str, NDArray[Any]]:
        """Of a vision model, by name and as they are stored. A text-only model has none."""


def assemble_layer(
    config: ModelConfig,
    index: int,
    shard: Shard | None,
    *,
    matrix: Callable[[MatrixLocation, Cut], Weight],
    norm: Callable[[str, int], NDArray[np.float32]],
    router: Callable[[str, int, int], DenseWeight],
) -> LayerWeights:
    """A layer, from a source's functions for each kind of part: a checkpoint reads, metadata makes blanks.

    `norm` is given the module's name and its size, and `router` the name, the experts and the hidden width.
    """
    names, count, own = config.names, config.experts_in(index), shard or whole(config)

    def part(role: str, expert: int | None = None) -> Weight:
        place = MatrixLocation(config, index, role, expert)
        return matrix(place, _cut(own, place))

    parts: dict[str, Any] = {role: norm(names.of(index, role), n) for role, n in norm_sizes(config).items()}
    parts |= {role: part(role) for role in ATTENTION}
    parts |= {role: part(role, 0 if count else None) for role in MLP}
    return LayerWeights(
        **parts,
        router=router(names.of(index, "router"), count, config.hidden) if count else None,
        experts=_Experts(count, lambda expert: Mlp(*(part(role, expert) for role in MLP))) if count else (),
    )


def _cut(shard: Shard, place: MatrixLocation) -> Cut:
    """A plain MLP among experts has a width of its own. A rank takes the same share of it as of theirs."""
    config = place.config
    if not config.experts or place.role not in MLP or place.expert is not None:
        return shard.cut(place.role)
    width, ends = config.experts.dense_width, (shard.channels.start, shard.channels.stop)
    channels = range(*(end * width // config.intermediate // 8 * 8 for end in ends))
    if not channels:
        raise NybbleError(f"{place.module} has only {width} channels to share out: use a smaller --tp")
    hidden = range(config.hidden)
    return Cut(hidden, channels) if place.role == "down" else Cut(channels, hidden)


class _Experts(Sequence[Mlp]):
    """Each is read when it is asked for, so that a layer's experts are never in memory together."""

    def __init__(self, count: int, read: Callable[[int], Mlp]) -> None:
        self._numbers, self._read = range(count), read

    def __len__(self) -> int:
        return len(self._numbers)

    @overload
    def __getitem__(self, index: int) -> Mlp: ...
    @overload
    def __getitem__(self, index: slice) -> list[Mlp]: ...
    def __getitem__(self, index: int | slice) -> Mlp | list[Mlp]:
        if isinstance(index, slice):
            return list(map(self._read, self._numbers[index]))
        return self._read(self._numbers[index])
