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
from .noise import Noise

MAX_DISTANCE = 32  # tokens this far below the best, after temperature, are never drawn


def sample(batch: Batch, tables: Tables, logits: Floats, samples: NDArray[Any], known: int) -> None:
    words = mask_words(logits.shape[1])
    for index, row in enumerate(batch.row_indices[: batch.counts[0]["samples"]]):
        slot, position = batch.rows[row].item()
        bias, mask = None if tables.biases is None else tables.biases[slot], None
        if tables.mask_of is not None and tables.masks is not None and (own := tables.mask_of[index]) >= 0:
            mask = tables.masks[own * words : (own + 1) * words]
        settings, tokens = tables.settings[slot], tables.tokens[slot]
        sample_row(logits[index], known, settings, tokens, position, samples[index], bias, mask)


def sample_row(
    logits: Floats,
    known: int,
    settings: Any,
    tokens: NDArray[np.int32],
    position: int,
    out: Any,
    bias: Any = None,
    mask: NDArray[np.int32] | None = None,
) -> None:
    """Fill one SAMPLE with the token that follows `position` in a slot's `tokens`.

    Those and the bias may name tokens past the logits, if these are a draft model's.
    """
    best = int(logits.argmax())  # which takes a NaN for the greatest
    answered = position + 1 - int(settings["prompt_len"])
    if not (math.isfinite(logits[best]) and math.isfinite(logits.min())):
        token = NOT_FINITE
    elif answered < 0:
        token = int(tokens[position + 1])
    else:
        scores = _penalised(logits, settings, tokens[: position + 1])
        scores = _constrained(scores, settings, answered, bias, mask)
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
        candidates = np.flatnonzero(logits[:known] >= np.partition(logits[:known], -wanted)[-wanted])
        top = candidates[np.argsort(-logits[candidates], kind="stable")[:wanted]]
        out["top_tokens"][:wanted] = top
        out["top_logprobs"][:wanted] = logits[top] - logits[best] - log_sum


def _penalised(logits: Floats, settings: Any, tokens: NDArray[np.int32]) -> Floats:
    kinds = ("repetition", "presence", "frequency")
    repetition, presence, frequency = (settings[f"{kind}_penalty"] for kind in kinds)
    if (repetition, presence, frequency) == (1, 0, 0):
        return logits
    scores, answer = logits.copy(), tokens[settings["prompt_len"] :]
    tokens, answer = tokens[tokens < len(logits)], answer[answer < len(logits)]
    scores[tokens] = np.where(logits[tokens] > 0, logits[tokens] / repetition, logits[tokens] * repetition)
    answered, times = np.unique(answer, return_counts=True)
    scores[answered] -= presence + frequency * times.astype(np.float32)
    return np.clip(scores, -1e30, 1e30)


def _constrained(
    scores: Floats, settings: Any, answered: int, bias: Any, mask: NDArray[np.int32] | None
) -> Floats:
    biases, banned = settings["biases"], settings["banned"] if answered < settings["min_tokens"] else 0
    if biases or banned:
        scores, added, held_back = scores.copy(), bias["tokens"][:biases], bias["banned"][:banned]
        scores[added[added < len(scores)]] += bias["values"][:biases][added < len(scores)]
        scores[held_back[held_back < len(scores)]] = -np.inf
    if mask is None:
        return scores
    allowed = np.unpackbits(mask.view(np.uint8), count=len(scores), bitorder="little")
    return np.where(allowed.view(bool), scores, -np.inf)


def _draw(scores: Floats, best: int, settings: Any, position: int) -> int:
    if settings["temperature"] == 0:
        return best
    distances = scores[best] - scores
    distances /= settings["temperature"]
    noise = Noise(int(settings["seed"]), position)
    if settings["top_k"] > 0 or settings["top_p"] < 1 or settings["min_p"] > 0:
        kept = np.flatnonzero(distances <= _cutoff(distances, settings))
    else:
        kept = noise.candidates(distances, best)
    kept = kept[distances[kept] < MAX_DISTANCE]
    return int(kept[np.argmax(noise.gumbel(kept) - distances[kept])])


def _cutoff(distances: Floats, settings: Any) -> float:
    """The greatest distance that top-k, then top-p, then min-p let through."""
    cutoff = np.inf
    if 0 < (top_k := int(settings["top_k"])) < len(distances):
        cutoff = np.partition(distances, top_k - 1)[top_k - 1]
        distances = distances[distances <= cutoff]
    if (top_p := float(settings["top_p"])) < 1:
        weights = np.exp(-distances)
        total = float(weights.sum(dtype=np.float64))
        # Tokens lighter than this weigh less, all together, than what top-p leaves out.
        heavy = weights >= (1 - top_p) * total / len(weights) / 2
        mass = np.cumsum(np.sort(weights[heavy])[::-1], dtype=np.float64)
        rank = min(int(np.searchsorted(mass, top_p * total)), len(mass) - 1)
        cutoff = np.partition(distances[heavy], rank)[rank]
    return float(min(cutoff, -np.log(settings["min_p"])))
