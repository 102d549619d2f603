"""Launchers for the small kernels on either side of a collective."""

from __future__ import annotations

import math

import numpy as np

from ..batch import Batch
from ..tables import Tables
from .array import Array, expect
from .compiler import Source
from .kernel import BFLOAT16, Kernels, source_of

THREADS = 256

TOKENS, JOIN, CONVERT = RANK_SOURCES = tuple[Source, ...](
    source_of(f"common/ranks_{name}", BFLOAT16) for name in ("tokens", "join", "convert")
)


def row_tokens(kernels: Kernels, batch: Batch, tables: Tables, out: Array) -> None:
    expect(out, (len(batch.rows),), np.int32)
    kernels[TOKENS].launch(
        (-(-len(out) // THREADS),),
        counts=batch.counts,
        rows=batch.rows,
        drafts=batch.drafts,
        tokens=tables.tokens,
        session_len=tables.tokens.shape[1],
        out=out,
    )


def join_logits(kernels: Kernels, parts: Array, width: int, vocab: int, out: Array) -> None:
    expect(out, (len(out), vocab + vocab % 2), np.float32)
    expect(parts, (len(parts), width + width % 2), np.float32)
    kernels[JOIN].launch((-(-vocab // THREADS), len(out)), parts=parts, width=width, vocab=vocab, out=out)


def convert(kernels: Kernels, source: Array, out: Array) -> None:
    narrowing = out.dtype == BFLOAT16
    wide, narrow = (source, out) if narrowing else (out, source)
    expect(narrow, wide.shape, BFLOAT16)
    chunks = math.prod(wide.shape) // 8
    kernels[CONVERT].launch(
        (-(-chunks // THREADS),), wide=wide, narrow=narrow, chunks=chunks, narrowing=narrowing
    )
