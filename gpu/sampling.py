"""How a request chooses its tokens, and what comes back for each choice."""

from __future__ import annotations

import msgspec
import numpy as np

MAX_TOP_LOGPROBS = 20
MAX_BIASES, MAX_BANNED = 1024, 256  # ids, for one request
NOT_FINITE = -1  # in place of a token whose logits held a NaN or an infinity

# One choice of a token. Log-probabilities are the model's own, before penalties, temperature and filters.
# Only the first `Sampling.top_logprobs` entries of the two lists are meaningful; the likeliest comes first.
PICK = np.dtype(
    [
        ("token", np.int32),
        ("logprob", np.float32),
        ("top_tokens", np.int32, MAX_TOP_LOGPROBS),
        ("top_logprobs", np.float32, MAX_TOP_LOGPROBS),
    ]
)


class Sampling(msgspec.Struct, frozen=True):
    """Applied in this order: penalties, temperature, top-k, top-p, min-p. The defaults change nothing."""

    repetition_penalty: float = 1.0  # on tokens of the prompt and the answer
    presence_penalty: float = 0.0  # on tokens of the answer
    frequency_penalty: float = 0.0  # on tokens of the answer, for each time
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0  # in [0, 2**64); a draw depends on the seed, the position and the logits alone
    top_logprobs: int = 0  # how many of the likeliest tokens to report
