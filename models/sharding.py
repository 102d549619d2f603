"""Which part of a model each rank holds. Shards may differ in size, so any shape splits with no padding."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ..gpu.formats.base import Cut
from .config import ModelConfig


@dataclass(frozen=True, slots=True)
class Shard:
    rank: int
    config: ModelConfig  # with this rank's part of each block
    vocab: range  # the rows of the embedding and the output head. The last ranks overlap, so all are equal.

    @property
    def vocab_cut(self) -> Cut:
        return Cut(self.vocab, range(self.config.hidden))


def whole(config: ModelConfig) -> Shard:
    return Shard(0, config, range(config.vocab_size))


def split_model(config: ModelConfig, ranks: int) -> list[Shard]:
    parts = {block: block.shard(ranks, config.group_size) for block in dict.fromkeys(config.blocks)}
    rows = min(-(-config.vocab_size // (16 * ranks)) * 16, config.vocab_size)

    def shard(rank: int) -> Shard:
        layers = tuple(tuple(parts[block][rank] for block in layer) for layer in config.layers)
        first = min(rank * rows, config.vocab_size - rows)
        return Shard(rank, replace(config, layers=layers), range(first, first + rows))

    return list(map(shard, range(ranks)))
