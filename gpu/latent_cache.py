"""The cache of latent attention (MLA; DeepSeek-AI, 2024, arXiv:2405.04434): one head for all query heads.

A token's normed latent is both its key and its value. Beside it is a short key that RoPE has turned.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from .kv_cache import PLAIN
from .spans import PAGE_TOKENS

LATENT, TURNED = 512, 64


def latent_record_type(bits: int, dtype: np.dtype[Any]) -> np.dtype[np.void]:
    """A page. Latents are packed as values are, with no centre. Turned keys carry position, and stay whole.

    Pair i of a turned key is at channels 2i and 2i + 1.
    """
    turned = ("turned", dtype, (PAGE_TOKENS, TURNED))
    if bits == PLAIN:
        return np.dtype([("heads", dtype, (1, PAGE_TOKENS, LATENT)), turned])
    codes = ("codes", np.uint16, (1, LATENT * bits // 128, PAGE_TOKENS, 8))
    return np.dtype([codes, ("ranges", np.float16, (1, PAGE_TOKENS, 2)), turned])
