"""Launchers for sampling. cuda_src/sampling/sampling.cuh tells how the kernels fit together."""

from __future__ import annotations

from itertools import product
from typing import Any

import numpy as np

from ..batch import Batch
from ..device import Capacity
from ..driver import DeviceError
from ..tables import Tables
from .array import Array, expect
from .compiler import Source
from .kernel import FLOAT4, PROGRESS, Kernels, source_of
from .memory import Memory

SLICE, MAX_SLICES = 4096, 256  # a block takes a slice of the vocabulary, and a thread merges each
BINS = 2048  # of a histogram in sample_cutoff.cu

# Logits are fp32 whatever the activations are, so one build serves both types.
SCORE, CUTOFF, DRAW, TOP = SAMPLING_SOURCES = tuple[Source, ...](
    source_of(f"sampling/sample_{name}", np.dtype(np.float16)) for name in ("score", "cutoff", "draw", "top")
)


class Sampler:
    def __init__(self, kernels: Kernels, memory: Memory, capacity: Capacity) -> None:
        self._kernels, self._vocab = kernels, capacity.vocab_size
        self._slices = -(-self._vocab // SLICE)
        if self._slices > MAX_SLICES:
            raise DeviceError(
                f"the vocabulary has {self._vocab} tokens, and sampling takes {SLICE * MAX_SLICES}"
            )
        samples = capacity.samples
        self._scores = memory.empty((samples, self._vocab + self._vocab % 2), np.float32)
        self._summaries = memory.empty((samples, self._slices), FLOAT4)
        self._progress = memory.empty((samples,), PROGRESS)
        self._histograms = memory.zeros((samples, BINS), np.uint64)
        self._counters = memory.zeros((samples,), np.uint32)

    def sample(
        self, batch: Batch, tables: Tables, logits: Array, samples: Array, *, known: int, plain: bool
    ) -> None:
        count, kernels = len(batch.row_indices), self._kernels
        expect(logits, self._scores[:count].shape, np.float32)
        grid = (self._slices, count)
        common: dict[str, Any] = {
            "counts": batch.counts,
            "rows": batch.rows,
            "row_indices": batch.row_indices,
            "slot_settings": tables.settings,
            "stride": logits.shape[1],
            "known": known,
            "progress": self._progress,
        }
        sliced = {**common, "scores": self._scores, "counters": self._counters}
        with_tokens = {
            **sliced,
            "tokens": tables.tokens,
            "session_len": tables.tokens.shape[1],
            "logits": logits,
            "summaries": self._summaries,
        }
        constraints = {"biases": tables.biases, "mask_of": tables.mask_of, "masks": tables.masks}
        kernels[SCORE].launch(grid, vocab=self._vocab, **constraints, **with_tokens)
        if not plain:
            for by_mass, fine in product((False, True), repeat=2):
                kernels[CUTOFF].launch(
                    grid, by_mass=by_mass, fine=fine, histograms=self._histograms, **sliced
                )
            kernels[TOP].launch((count,), logits=logits, samples=samples, **common)
        kernels[DRAW].launch(grid, samples=samples, **with_tokens)
