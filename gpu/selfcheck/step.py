"""The first and last operations of a step, gathering and sampling, against the CPU's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..cpu.device import CpuDevice
from ..cuda.device import KernelDevice
from ..device import Device, Matrix, upload, upload_batch, upload_tables
from ..sampling import MAX_TOP_LOGPROBS, NOT_FINITE, PICK, Sampling
from ..spans import Span
from ..tables import settings_row
from ..weights import DenseWeight
from .error import excess

SAMPLINGS = (
    Sampling(
        temperature=0, repetition_penalty=1.3, presence_penalty=0.5, frequency_penalty=0.25, top_logprobs=3
    ),
    Sampling(temperature=0.8, seed=1),
    Sampling(temperature=4, top_k=9, top_p=0.6, seed=2, top_logprobs=MAX_TOP_LOGPROBS),
    Sampling(temperature=2, min_p=0.3, seed=2**64 - 1),
)


def gather_excess(device: KernelDevice, embedding: Matrix, source: DenseWeight) -> float:
    tokens = np.array([[0, source.outputs // 3, source.outputs - 1]])
    with device.scratch():
        tables = upload_tables(device, tokens, np.zeros((1, 1)))
        residual = device.empty((3, source.inputs), np.float32)
        batch = upload_batch(device, [Span(0, 0, 3, 0, new_pages=(7,))], device.attention_work, slot_pages=1)
        device.gather(batch, tables, embedding, residual)
        got, pages = device.read(residual), device.read(tables.pages)
    wanted = source.values[tokens[0]].astype(np.float32).astype(device.dtype).astype(np.float32)
    return 0.0 if np.array_equal(got, wanted, equal_nan=True) and pages.item() == 7 else np.inf


def sampling_excess(device: KernelDevice, samplings: Sequence[Sampling]) -> float:
    """A row for each of `samplings`, and then again with a NaN among its logits."""
    rng, vocab, count = np.random.default_rng(0), device.capacity.vocab_size, len(samplings)
    logits = 3 * rng.standard_normal((count, vocab + vocab % 2), np.float32)
    tokens = np.argsort(-logits[:, :vocab])[:, [0, 1, 1, 0, 2, 3]]  # the penalties hit the likeliest
    settings = np.concatenate([settings_row(sampling, prompt_len=2) for sampling in samplings])
    spans = [Span(slot, 4, 5, picks=1) for slot in range(count)]

    def run(on: Device, values: NDArray[np.float32]) -> tuple[NDArray[Any], NDArray[Any]]:
        batch, tables = (
            upload_batch(on, spans, on.attention_work, 1),
            upload_tables(on, tokens, tokens, settings),
        )
        picks = upload(on, np.zeros(count, PICK))
        on.sample(batch, tables, upload(on, values), picks, known=vocab, plain=False)
        return on.read(picks), on.read(tables.tokens)

    spoiled = logits.copy()
    spoiled[:, vocab - 1] = np.nan
    with device.scratch():
        (got, got_tokens), (failed, _) = run(device, logits), run(device, spoiled)
    wanted, wanted_tokens = run(CpuDevice(device.capacity), logits)
    same = np.array_equal(got_tokens, wanted_tokens) and (failed["token"] == NOT_FINITE).all()
    if not same or any(not np.array_equal(got[field], wanted[field]) for field in ("token", "top_tokens")):
        return np.inf
    return max(excess(got[field], wanted[field], 1e-4) for field in ("logprob", "top_logprobs"))
