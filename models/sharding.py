"""Which part of a model each rank holds. Shards may differ in size, so any shape splits with no padding.

A rank computes some of the attention heads and some of the MLP's channels: the outputs of q, k, v, gate and
up, which are the inputs of o and down. What o and down give is then a partial sum, for the ranks to add.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from .. import NybbleError
from ..gpu.formats.base import Cut
from ..gpu.formats.int4 import GROUP_SIZES
from .config import ModelConfig


@dataclass(frozen=True, slots=True)
class Shard:
    model: ModelConfig
    heads: range
    kv_heads: range
    channels: range  # of the MLP
    table_rows: range  # of the embedding and the output head. The last ranks overlap, so all are equal.

    @property
    def config(self) -> ModelConfig:
        """The model that this rank appears to run."""
        return replace(
            self.model, heads=len(self.heads), kv_heads=len(self.kv_heads), intermediate=len(self.channels)
        )

    def cut(self, role: str) -> Cut:
        """This rank's part of a matrix. Roles are those of `linear_shapes`, and "table"."""
        size, hidden = self.model.head_size, range(self.model.hidden)
        queries, keys = (range(size * part.start, size * part.stop) for part in (self.heads, self.kv_heads))
        if role in ("o", "down"):
            return Cut(hidden, queries if role == "o" else self.channels)
        outputs = {"q": queries, "k": keys, "v": keys, "table": self.table_rows}
        return Cut(self.channels if role in ("gate", "up") else outputs[role], hidden)


def whole(config: ModelConfig) -> Shard:
    return split_model(config, 1)[0]


def split_model(config: ModelConfig, ranks: int) -> list[Shard]:
    if ranks > config.heads:
        raise NybbleError(
            f"--tp is {ranks}, and the model has only {config.heads} query heads to share out: "
            f"use --tp {config.heads} or fewer"
        )
    rows = min(-(-config.vocab_size // (16 * ranks)) * 16, config.vocab_size)
    starts = (min(rank * rows, config.vocab_size - rows) for rank in range(ranks))
    return [
        Shard(config, heads, kv_heads, channels, range(start, start + rows))
        for (heads, kv_heads), channels, start in zip(
            _split_heads(config, ranks), _split_channels(config, ranks), starts, strict=True
        )
    ]


def _split_heads(config: ModelConfig, ranks: int) -> list[tuple[range, range]]:
    """Whole KV heads while there are enough. Past that, the ranks that share one each keep a copy of it."""
    group = config.heads // config.kv_heads
    if ranks <= config.kv_heads:
        return [
            (range(own.start * group, own.stop * group), own) for own in _runs(range(config.kv_heads), ranks)
        ]
    return [
        (heads, range(kv, kv + 1))
        for kv, sharers in enumerate(_runs(range(ranks), config.kv_heads))
        for heads in _runs(range(kv * group, (kv + 1) * group), len(sharers))
    ]


def _split_channels(config: ModelConfig, ranks: int) -> list[range]:
    """Between quantization groups if that gives every rank some, and otherwise within them."""
    width, group = config.intermediate, config.group_size
    units = [size for size in reversed(GROUP_SIZES) if size <= group] if group else [64]
    if config.experts:  # an expert has few groups, so equal shares are worth repeating some scales
        units.sort(key=lambda unit: width % (unit * ranks) > 0)
    for unit in (*units, 8):
        if (count := -(-width // unit)) >= ranks:
            # Reversed, so that the ranks with a spare head are not also those with a spare unit.
            runs = reversed(_runs(range(count), ranks))
            return [range(unit * (count - run.stop), min(unit * (count - run.start), width)) for run in runs]
    raise NybbleError(
        f"--tp is {ranks}, and the MLP has only {width} channels: use --tp {width // 8} or fewer"
    )


def _runs(items: range, count: int) -> list[range]:
    """`count` neighbouring runs, the longer ones first."""
    length, spare = divmod(len(items), count)
    edges = [index * length + min(index, spare) for index in range(count + 1)]
    return [items[edges[index] : edges[index + 1]] for index in range(count)]
