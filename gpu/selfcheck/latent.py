"""Latent attention, in the same two halves as attention.py has."""

from __future__ import annotations

import numpy as np

from ..kv_cache import PLAIN, KvFormat, scales_for
from ..latent_cache import LATENT


def random_latent_format(bits: int) -> KvFormat:
    """One that suits latents of normal values."""
    rng, shape = np.random.default_rng(bits), (1, LATENT)
    factors = rng.choice([-1, 1], shape) * rng.uniform(0.7, 1.4, shape) / LATENT**0.5
    return KvFormat() if bits == PLAIN else KvFormat(bits, scales_for(factors, factors))
