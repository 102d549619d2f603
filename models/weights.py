"""A model's weights on the host, wherever they come from: a checkpoint, its headers alone, or a seed."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from ..gpu.formats.base import Cut, Floats, Weight
from ..gpu.formats.fusing import in_one_format
from .blocks.block import BlockConfig, BlockWeights
from .blocks.per_layer import PerLayerWeights
from .checkpoint.folded import ChannelScales
from .checkpoint.locations import (
    GainLocation,
    MatrixLocation,
    OuterLocation,
    draft_input_locations,
    final_gain_location,
    gain_locations,
    per_layer_locations,
)
from .config import ModelConfig
from .draft_layer import DraftInputWeights
from .sharding import Shard, whole


class ModelWeights(ABC):
    """Given a shard, a method reads and returns only that rank's part."""

    config: ModelConfig
    folder: Path | None = None

    def read_ahead(self) -> AbstractContextManager[None]:
        """Within the block, any files are read in the background, in the order of the layers."""
        return nullcontext()

    def embedding(self, shard: Shard | None = None) -> Weight:
        return self._embedding().cut((shard or whole(self.config)).vocab_cut)

    def head(self, shard: Shard | None = None) -> Weight | None:
        """None if the embedding serves as the head."""
        return self._head((shard or whole(self.config)).vocab_cut)

    def final_norm(self) -> Floats:
        return self._gain(final_gain_location(self.config))

    def per_layer(self, shard: Shard | None = None) -> PerLayerWeights | None:
        """Of a model with per-layer embeddings."""
        if not (found := per_layer_locations(self.config)):
            return None
        table, projection, gain = found
        rows = (shard or whole(self.config)).vocab
        return PerLayerWeights(
            self._outer(table, Cut(rows, range(table.shape[1]))),
            self._outer(projection, Cut(*map(range, projection.shape))),
            self._gain(gain),
        )

    def draft_input(self) -> DraftInputWeights | None:
        """Of a draft layer."""
        if not (found := draft_input_locations(self.config)):
            return None
        (projection, *gains), hidden = found, self.config.hidden
        first, second = (
            self._outer(projection, Cut(range(hidden), range(n, n + hidden))) for n in (0, hidden)
        )
        return DraftInputWeights((first, replace(second, bias=None)), tuple(map(self._gain, gains)))

    def layer(self, index: int, shard: Shard | None = None) -> list[BlockWeights]:
        pairs = zip(
            self.config.layers[index], (shard or whole(self.config)).config.layers[index], strict=True
        )
        return [self._block(index, block, own) for block, own in pairs]

    def _block(self, layer: int, block: BlockConfig, own: BlockConfig) -> BlockWeights:
        def matrices(expert: int | None) -> dict[str, Weight]:
            full, part = (block, own) if expert is None else (block.experts[expert], own.experts[expert])
            locate = partial(MatrixLocation, self.config, layer, full, expert=expert)
            found: dict[str, Weight] = {}
            for parts in part.projections.values():
                read = [self._matrix(locate(role), each.cut) for role, each in parts.items()]
                found |= zip(parts, in_one_format(read), strict=True)
            if expert is not None and part.matrices["down"].cut.inputs.start:
                # The bias is weighted by the router, so it is added before the all-reduce, on the first rank.
                found["down"] = replace(found["down"], bias=None)
            return found

        locations = gain_locations(self.config, layer)
        gains = {role: self._gain(locations[role]) for role in own.all_gains}
        parameters = {
            role: self._parameter(self.config.names.of(layer, role), shape)[block.parameter_rows(role, own)]
            for role, shape in block.all_parameters.items()
        }
        experts = _LazyExperts(range(len(own.experts)), matrices)
        return BlockWeights(own, gains, matrices(None), experts, parameters)

    def gains(self, layer: int) -> dict[str, Floats]:
        """By role, with no matrix read."""
        return {role: self._gain(each) for role, each in gain_locations(self.config, layer).items()}

    def folded_scales(self, layer: int) -> dict[str, ChannelScales] | None:
        """By role. None if the files do not say whether a quantizer folded any."""
        return None

    def channel_order(self, location: MatrixLocation) -> NDArray[Any] | None:
        """For a matrix of an MLP whose channels are read in another order: the stored channel of each."""
        return None

    @abstractmethod
    def metadata(self) -> ModelWeights:
        """The same shapes and formats, with nothing read."""

    @abstractmethod
    def encoder_tensors(self) -> Mapping[str, NDArray[Any]]:
        """Of a vision model, by name and as they are stored. A text-only model has none."""

    @abstractmethod
    def _embedding(self) -> Weight: ...

    @abstractmethod
    def _head(self, cut: Cut) -> Weight | None: ...

    @abstractmethod
    def _outer(self, location: OuterLocation, cut: Cut) -> Weight: ...

    @abstractmethod
    def _gain(self, location: GainLocation) -> Floats: ...

    @abstractmethod
    def _parameter(self, name: str, shape: tuple[int, ...]) -> Floats: ...

    @abstractmethod
    def _matrix(self, location: MatrixLocation, cut: Cut) -> Weight: ...


@dataclass(frozen=True)
class _LazyExperts(Sequence[Mapping[str, Weight]]):
    """Each is read when it is asked for, so that a layer's experts are never in memory together."""

    numbers: range
    read: Callable[[int], Mapping[str, Weight]]

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, index: int | slice) -> Any:
        chosen = self.numbers[index]
        return self.read(chosen) if isinstance(chosen, int) else replace(self, numbers=chosen)
