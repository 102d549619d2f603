"""The collectives of tensor parallelism: at the embedding, after each block, and at the logits."""

from __future__ import annotations

from dataclasses import dataclass

import ml_dtypes
import numpy as np

from .. import NybbleError
from ..gpu.batch import Batch
from ..gpu.collective import Collective
from ..gpu.device import Array, Device, Matrix, TablePart
from ..gpu.ordered_sum import OrderedSum
from ..gpu.tables import Tables
from .sharding import Shard

NARROW_ROWS = 256  # below this a sum's time is latency, and fewer bytes would gain nothing


@dataclass(frozen=True, slots=True)
class Rank:
    """How a rank reaches the others."""

    count: int
    collective: Collective
    narrow_sums: bool = False  # whether a long step's sums cross in bfloat16


class TensorParallel:
    def __init__(self, device: Device, shard: Shard, rank: Rank) -> None:
        self._device, self._shard, self._ranks, self._collective = device, shard, rank.count, rank.collective
        capacity, self._width = device.capacity, len(shard.vocab)
        even = self._width + self._width % 2
        self._tokens = device.empty((capacity.rows,), np.int32)
        self.own_logits = device.empty((capacity.samples, even), np.float32)
        self._all_logits = device.empty((rank.count * capacity.samples, even), np.float32)
        narrows = rank.narrow_sums and capacity.rows >= NARROW_ROWS
        self._narrow = device.empty((capacity.rows, capacity.hidden), ml_dtypes.bfloat16) if narrows else None
        if capacity.batch_invariant and rank.narrow_sums:
            raise NybbleError(
                "--all-reduce-dtype bfloat16 rounds the sums of long steps only, so it cannot go with "
                "--batch-invariant: leave one of them out"
            )
        ordered = capacity.batch_invariant and rank.count > 2  # two numbers have one sum in either order
        self._ordered = OrderedSum(device, rank.count, capacity.rows, capacity.hidden) if ordered else None

    def embed(
        self, batch: Batch[Array], tables: Tables[Array], embedding: Matrix, out: Array, *, scale: float = 1.0
    ) -> None:
        """Rank 0 alone samples, and tells the others, so the ranks cannot disagree on a token.

        The rank that has a token gives its embedding and the rest give zeros, which makes the sum exact.
        """
        tokens, held = self._tokens[: len(out)], self._shard.vocab
        if self._shard.rank == 0:
            self._device.row_tokens(batch, tables, tokens)
        self._collective.broadcast(tokens)
        part = TablePart(tokens, held.start, range(self._shard.rank * self._width, held.stop))
        self._device.gather(batch, tables, embedding, out, part, scale=scale)
        self._collective.all_reduce(out)

    def broadcast(self, array: Array) -> None:
        self._collective.broadcast(array)

    def all_reduce(self, partial: Array) -> None:
        if self._ordered:
            self._ordered.all_reduce(self._collective, partial)
            return
        if self._narrow is None or len(partial) < NARROW_ROWS:
            self._collective.all_reduce(partial)
            return
        for first in range(0, len(partial), len(self._narrow)):  # two branches may be more rows than a step
            own = partial[first : first + len(self._narrow)]
            narrow = self._narrow[: len(own)]
            self._device.convert(own, narrow)
            self._collective.all_reduce(narrow)
            self._device.convert(narrow, own)

    def gather_logits(self, logits: Array) -> None:
        """From each rank's `own_logits` to rank 0's whole rows."""
        parts = self._all_logits[: self._ranks * len(logits)]
        self._collective.all_gather(self.own_logits[: len(logits)], parts)
        if self._shard.rank == 0:
            self._device.join_logits(parts, self._width, self._device.capacity.vocab_size, logits)
