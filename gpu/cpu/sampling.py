"""Sampling by its definition, with a sort. The noise is the kernels' own, so seeds carry over."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..batch import Batch
from ..sampling import NOT_FINITE
from ..tables import Tables
from .matmul import Floats

GOLDEN = np.uint64(0x9E3779B97F4A7C15)
MAX_DISTANCE = 32  # tokens this far below the best, after temperature, are never drawn


def sample(batch: Batch[Any], tables: Tables[Any], logits: Floats, picks: NDArray[Any], known: int) -> None:
    for index, row in enumerate(batch.picked[: batch.counts[0]["picks"]]):
        slot, position = batch.rows[row].item()
        pick(logits[index], known, tables.settings[slot], tables.tokens[slot], position, picks[index])


def pick(
    logits: Floats, known: int, settings: Any, tokens: NDArray[np.int32], position: int, out: Any
) -> None:
    """Fill one PICK with the token that follows `position` in a slot's `tokens`."""
    finite = bool(np.isfinite(logits).all())
    if position + 1 < settings["prompt_len"]:
        token = int(tokens[position + 1])
    else:
        scores = _penalised(logits, settings, tokens[: position + 1])[:known]
        token = _draw(scores, settings, position) if finite else 0
        tokens[position + 1 : position + 2] = token  # an empty slice at the end of the session
    out["token"] = token if finite else NOT_FINITE
    if not finite:
        return

    shifted = logits - logits.max()
    log_sum = np.log(np.exp(shifted).sum())
    out["logprob"] = shifted[token] - log_sum
    if wanted := min(int(settings["top_logprobs"]), known):
        contenders = np.flatnonzero(logits[:known] >= np.partition(logits[:known], -wanted)[-wanted])
        top = contenders[np.argsort(-logits[contenders], kind="stable")[:wanted]]
        out["top_tokens"][:wanted] = top
        out["top_logprobs"][:wanted] = shifted[top] - log_sum


def _penalised(logits: Floats, settings: Any, tokens: NDArray[np.int32]) -> Floats:
    repetition, presence, frequency = (
        settings[f"{kind}_penalty"] for kind in ("repetition", "presence", "frequency")
    )
    if (repetition, presence, frequency) == (1, 0, 0):
        return logits
    scores = logits.copy()
    scores[tokens] = np.where(logits[tokens] > 0, logits[tokens] / repetition, logits[tokens] * repetition)
    answered, times = np.unique(tokens[settings["prompt_len"] :], return_counts=True)
    scores[answered] -= presence + frequency * times.astype(np.float32)
    return np.clip(scores, -1e30, 1e30)


def _draw(scores: Floats, settings: Any, position: int) -> int:
    if settings["temperature"] == 0:
        return int(scores.argmax())
    distances = (scores.max() - scores).astype(np.float64) / float(settings["temperature"])
    kept = np.flatnonzero((distances < MAX_DISTANCE) & (distances <= _cutoff(distances, settings)))
    return int(kept[np.argmax(gumbel(settings["seed"], position, kept) - distances[kept])])


def _cutoff(distances: NDArray[np.float64], settings: Any) -> float:
    """The greatest distance that top-k, then top-p, then min-p let through."""
    cutoff = np.inf
    if 0 < (top_k := int(settings["top_k"])) < len(distances):
        cutoff = np.partition(distances, top_k - 1)[top_k - 1]
    if settings["top_p"] < 1:
        ranked = np.sort(distances[distances <= cutoff])
        mass = np.cumsum(np.exp(-ranked))
        cutoff = ranked[np.searchsorted(mass, float(settings["top_p"]) * mass[-1])]
    return float(min(cutoff, -np.log(settings["min_p"])))


def gumbel(seed: int, position: int, tokens: NDArray[np.intp]) -> NDArray[np.float64]:
    """Mirrored in cuda_src/sample_draw.cu."""
    stream = _splitmix64(_splitmix64(np.array([seed], np.uint64)) + np.uint64(position))
    bits = _splitmix64(stream + tokens.astype(np.uint64) * GOLDEN) >> np.uint64(32)
    noise: NDArray[np.float64] = -np.log(-np.log1p(-np.minimum((bits + 0.5) * 2.0**-32, 1 - 2.0**-24)))
    return noise


def _splitmix64(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    x = x + GOLDEN
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> np.uint64(31)
