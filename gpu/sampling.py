"""How a request chooses its tokens, and what comes back for each choice."""

from __future__ import annotations

import msgspec
import numpy as np
from numpy.typing import NDArray

MAX_TOP_LOGPROBS = 20
MAX_BIASES, MAX_BANNED = 1024, 256  # ids, for one request
NOT_FINITE = -1  # in place of a token whose logits held a NaN or an infinity
NO_TOKEN = -2  # or where the mask and the bans left none to choose
REJECTED = -3  # or where an earlier draft of its span was wrong

# One choice of a token. Log-probabilities are the model's own, whatever then shapes the choice.
# Only the first `Sampling.top_logprobs` entries of the two lists are meaningful; the likeliest comes first.
SAMPLE = np.dtype(
    [
        ("token", np.int32),
        ("logprob", np.float32),
        ("top_tokens", np.int32, MAX_TOP_LOGPROBS),
        ("top_logprobs", np.float32, MAX_TOP_LOGPROBS),
    ]
)


class Sampling(msgspec.Struct, frozen=True):
    """Applied in this order: penalties, `Bias` and `Masks`, temperature, top-k, top-p, min-p."""

    repetition_penalty: float = 1.0  # on tokens of the prompt and the answer
    presence_penalty: float = 0.0  # on tokens of the answer
    frequency_penalty: float = 0.0  # on tokens of the answer, for each time
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0  # in [0, 2**64); a draw depends on the seed, the position and the logits alone
    top_logprobs: int = 0  # how many of the likeliest tokens to report


class Bias(msgspec.Struct, frozen=True):
    """What a request says about particular ids."""

    added: dict[int, float] = {}  # to their scores
    banned: tuple[int, ...] = ()
    min_tokens: int = 0  # the ban ends once the answer has this many

    def within(self, known: int) -> Bias:
        """Without the ids that could never be sampled."""
        added = {id: value for id, value in self.added.items() if 0 <= id < known}
        return Bias(added, tuple(id for id in self.banned if 0 <= id < known), self.min_tokens)


NO_BIAS = Bias()


class Masks(msgspec.Struct, frozen=True):
    """The tokens that some of a step's samples may choose from."""

    samples: list[int]
    bits: NDArray[np.int32]  # [len(samples)][mask_words]: token t is bit t % 32 of word t // 32


def mask_words(vocab_size: int) -> int:
    """With room for one more id, which is a grammar's end of text."""
    return vocab_size // 32 + 1
