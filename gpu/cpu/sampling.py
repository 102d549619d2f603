"""Sampling by its definition, with a sort for top-p. The noise is the kernels' own, so seeds carry over."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..batch import Batch
from ..sampling import NO_TOKEN, NOT_FINITE, mask_words
from ..tables import Tables
from .matmul import Floats

GOLDEN = np.uint64(0x9E3779B97F4A7C15)
MAX_DISTANCE = 32  # tokens this far below the best, after temperature, are never drawn


def sample(batch: Batch[Any], tables: Tables[Any], logits: Floats, picks: NDArray[Any], known: int) -> None:
    words = mask_words(logits.shape[1])
    for index, row in enumerate(batch.picked[: batch.counts[0]["picks"]]):
        slot, position = batch.rows[row].item()
        bias, mask = None if tables.biases is None else tables.biases[slot], None
        if tables.mask_of is not None and tables.masks is not None and (own := tables.mask_of[index]) >= 0:
            mask = tables.masks[own * words : (own + 1) * words]
        settings, tokens = tables.settings[slot], tables.tokens[slot]
        pick(logits[index], known, settings, tokens, position, picks[index], bias, mask)


def pick(
    logits: Floats,
    known: int,
    settings: Any,
    tokens: NDArray[np.int32],
    position: int,
    out: Any,
    bias: Any = None,
    mask: NDArray[np.int32] | None = None,
) -> None:
    """Fill one PICK with the token that follows `position` in a slot's `tokens`."""
    best = int(logits.argmax())  # which takes a NaN for the greatest
    answered = position + 1 - int(settings["prompt_len"])
    if not (math.isfinite(logits[best]) and math.isfinite(logits.min())):
        token = NOT_FINITE
    elif answered < 0:
        token = int(tokens[position + 1])
    else:
        scores = _steered(
            _penalised(logits, settings, tokens[: position + 1]), settings, answered, bias, mask
        )
        top = best if scores is logits and best < known else int(scores[:known].argmax())
        token = NO_TOKEN if scores[top] == -np.inf else _draw(scores[:known], top, settings, position)
    if answered >= 0:
        tokens[position + 1 : position + 2] = max(token, 0)  # an empty slice at the end of the session
    out["token"] = token
    if token >= 0:
        _report(logits, best, known, min(int(settings["top_logprobs"]), known), out)


def _report(logits: Floats, best: int, known: int, wanted: int, out: Any) -> None:
    weights = logits - logits[best]
    log_sum = np.log(np.exp(weights, out=weights).sum())
    out["logprob"] = logits[out["token"]] - logits[best] - log_sum
    if wanted:
        contenders = np.flatnonzero(logits[:known] >= np.partition(logits[:known], -wanted)[-wanted])
        top = contenders[np.argsort(-logits[contenders], kind="stable")[:wanted]]
        out["top_tokens"][:wanted] = top
        out["top_logprobs"][:wanted] = logits[top] - logits[best] - log_sum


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


def _steered(
    scores: Floats, settings: Any, answered: int, bias: Any, mask: NDArray[np.int32] | None
) -> Floats:
    biases, banned = settings["biases"], settings["banned"] if answered < settings["min_tokens"] else 0
    if biases or banned:
        scores = scores.copy()
        scores[bias["tokens"][:biases]] += bias["values"][:biases]
        scores[bias["banned"][:banned]] = -np.inf
    if mask is None:
        return scores
    allowed = np.unpackbits(mask.view(np.uint8), count=len(scores), bitorder="little")
    return np.where(allowed.view(bool), scores, -np.inf)


def _draw(scores: Floats, best: int, settings: Any, position: int) -> int:
    temperature = settings["temperature"]
    if temperature == 0:
        return best
    stream = _stream(int(settings["seed"]), position)
    if settings["top_k"] > 0 or settings["top_p"] < 1 or settings["min_p"] > 0:
        distances = (scores[best] - scores).astype(np.float64) / float(temperature)
        kept = np.flatnonzero(distances <= _cutoff(distances, settings))
    else:
        kept = _rivals(scores, best, temperature, stream)
    distances = (scores[best] - scores[kept]).astype(np.float64) / float(temperature)
    return int(
        kept[np.argmax(np.where(distances < MAX_DISTANCE, _gumbel(stream, kept) - distances, -np.inf))]
    )


def _rivals(scores: Floats, best: int, temperature: float, stream: int) -> NDArray[np.intp]:
    """The few tokens whose noise might lift them to the best one's, found with no logarithms.

    Noise is at most -log(uniform), so a token needs uniform <= exp(-distance - the best one's noise).
    """
    bounds = scores - scores[best]
    bounds /= temperature
    bounds += np.float32(math.log(2.0**32 * 1.01) - _gumbel(stream, np.array([best]))[0])  # 1% for rounding
    bits = _bits(stream, np.arange(len(scores), dtype=np.uint64))
    return np.flatnonzero(bits.astype(np.float32) <= np.exp(bounds, out=bounds))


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


def _stream(seed: int, position: int) -> int:
    """The noise is mirrored in cuda_src/sample_draw.cu."""
    return int(_mix(_mix(np.array([seed], np.uint64) + GOLDEN) + np.uint64(position) + GOLDEN)[0])


def _gumbel(stream: int, tokens: NDArray[np.intp]) -> NDArray[np.float64]:
    uniform = np.minimum((_bits(stream, tokens.astype(np.uint64)) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    noise: NDArray[np.float64] = -np.log(-np.log1p(-uniform))
    return noise


def _bits(stream: int, tokens: NDArray[np.uint64]) -> NDArray[np.uint32]:
    """The high half of splitmix64(stream + token * GOLDEN). It overwrites `tokens`."""
    tokens *= GOLDEN
    tokens += np.uint64((stream + int(GOLDEN)) % 2**64)
    return _mix(tokens).view(np.uint32)[1::2]


def _mix(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """splitmix64 after its addition of GOLDEN, in place."""
    shifted = np.empty_like(x)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x ^= np.right_shift(x, shift, out=shifted)
        x *= np.uint64(factor)
    x ^= np.right_shift(x, 31, out=shifted)
    return x
