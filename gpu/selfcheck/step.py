"""The first and last operations of a step, gathering and sampling, against the CPU's."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..cpu.device import CpuDevice
from ..device import Device, Matrix, upload, upload_batch, upload_tables
from ..formats.base import Weight
from ..formats.dense import DenseWeight
from ..sampling import MAX_TOP_LOGPROBS, NO_BIAS, NOT_FINITE, SAMPLE, Bias, Masks, Sampling, mask_words
from ..spans import Span
from ..tables import MaskWriter, Tables, bias_row, settings_row
from .error import activation_rounding, error_ratio

SAMPLINGS = (
    Sampling(
        temperature=0, repetition_penalty=1.3, presence_penalty=0.5, frequency_penalty=0.25, top_logprobs=3
    ),
    Sampling(temperature=0.8, seed=1),
    Sampling(temperature=4, top_k=9, top_p=0.6, seed=2, top_logprobs=MAX_TOP_LOGPROBS),
    Sampling(temperature=2, min_p=0.3, seed=2**64 - 1),
)


def gather_error_ratio(device: Device, embedding: Matrix, source: Weight) -> float:
    """The last of three tokens comes as a draft."""
    tokens = [0, source.outputs // 3, source.outputs - 1]
    span = Span(0, 0, 3, 0, new_pages=(7,), drafts=(tokens[-1],))
    with device.scratch():
        tables = upload_tables(device, np.array([[*tokens[:-1], 0]]), np.zeros((1, 1)))
        residual = device.empty((3, source.inputs), np.float32)
        batch = upload_batch(device, [span], device.attention_work, 1)
        device.gather(batch, tables, embedding, residual, scale=-1.0)  # which rounds nothing
        got = -device.read(residual)
        entered = (device.read(tables.pages).item(), *device.read(tables.tokens)[0])
    if entered != (7, *tokens):
        return np.inf
    wanted = np.concatenate([source.dequantize_rows(token, token + 1) for token in tokens]).astype(np.float32)
    if isinstance(source, DenseWeight):
        rounded = wanted.astype(device.dtype).astype(np.float32)
        return 0.0 if np.array_equal(got, rounded, equal_nan=True) else np.inf
    floor = 1e-6 * np.abs(wanted).max() + 1e-30
    return error_ratio(got, wanted, 3 * activation_rounding(device) * np.abs(wanted) + floor)


def sampling_error_ratio(device: Device, samplings: Sequence[Sampling]) -> float:
    """A row for each of `samplings`: as it is, with a bias and a mask, and with a NaN among its logits."""
    rng, vocab, count = np.random.default_rng(0), device.capacity.vocab_size, len(samplings)
    logits = 3 * rng.standard_normal((count, vocab + vocab % 2), np.float32)
    ranked = np.argsort(-logits[:, :vocab])
    tokens = ranked[:, [0, 1, 1, 0, 2, 3]]  # the penalties hit the likeliest
    spans = [Span(slot, 4, 5, samples=1) for slot in range(count)]

    def run(on: Device, values: NDArray[np.float32], constrained: bool) -> tuple[NDArray[Any], NDArray[Any]]:
        with on.scratch():
            biases, masks = _constraints(ranked) if constrained else ([NO_BIAS] * count, None)
            tables = upload_requests(on, tokens, samplings, biases, masks, prompt_len=2, vocab=vocab)
            batch = upload_batch(on, spans, on.attention_work, 1)
            samples = upload(on, np.zeros(count, SAMPLE))
            on.sample(batch, tables, upload(on, values), samples, known=vocab, plain=False)
            return on.read(samples), on.read(tables.tokens)

    with_nan = logits.copy()
    with_nan[:, vocab - 1] = np.nan
    worst = 0.0 if (run(device, with_nan, False)[0]["token"] == NOT_FINITE).all() else np.inf
    for constrained in (False, True):
        got, got_tokens = run(device, logits, constrained)
        wanted, wanted_tokens = run(CpuDevice(device.capacity), logits, constrained)
        same = all(np.array_equal(got[field], wanted[field]) for field in ("token", "top_tokens"))
        if not same or not np.array_equal(got_tokens, wanted_tokens):
            return np.inf
        for field in ("logprob", "top_logprobs"):
            worst = max(worst, error_ratio(got[field], wanted[field], 1e-4))
    return worst


def _constraints(ranked: NDArray[np.intp]) -> tuple[list[Bias], Masks]:
    """Lift each row's three least likely tokens far above the rest. Then ban one, and mask out another."""
    bits = np.full((len(ranked), mask_words(ranked.shape[1])), -1, np.int32)
    biases = []
    for words, (banned, masked, left) in zip(bits.view(np.uint32), ranked[:, -3:].tolist(), strict=True):
        words[masked // 32] ^= 1 << masked % 32
        biases.append(Bias({banned: 400, masked: 400, left: 200}, (banned,), min_tokens=4))
    return biases, Masks(list(range(len(ranked))), bits)


def upload_requests(
    device: Device,
    tokens: NDArray[Any],
    samplings: Sequence[Sampling],
    biases: Sequence[Bias],
    masks: Masks | None,
    *,
    prompt_len: int,
    vocab: int,
) -> Tables:
    """A slot for each row of `tokens`, with all that sampling reads for a step of as many samples."""
    settings = [settings_row(each, prompt_len, bias) for each, bias in zip(samplings, biases, strict=True)]
    writer = MaskWriter(len(tokens), vocab)
    mask_of, bits = writer.views(upload(device, writer.write(masks)))
    tables = upload_tables(device, tokens, np.zeros((len(tokens), 1)), np.concatenate(settings))
    rows = upload(device, np.concatenate([bias_row(bias) for bias in biases]))
    return replace(tables, biases=rows, mask_of=mask_of, masks=bits)
