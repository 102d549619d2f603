"""Latent attention in NumPy and in the CPU's kernels, against float64."""

import numpy as np
import pytest

from support.devices import NATIVE
from support.wide_attention import Latent

KINDS = ["cpu", *NATIVE, f"{NATIVE[0]}-half"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("bits", "heads", "adjacent"), [(16, 5, True), (8, 2, False), (4, 34, True)])
def test_a_prefill_across_a_page_beside_decodes(kind, bits, heads, adjacent):
    Latent(kind, bits, heads, adjacent=adjacent).check([(58, 69), (130, 131), (0, 1)])


@pytest.mark.parametrize("kind", ["cpu", KINDS[-1]])
@pytest.mark.parametrize("bits", [16, 4])
def test_a_row_has_the_same_bits_in_any_step(kind, bits):
    own = Latent(kind, bits, 6, batch_invariant=True)
    own.invent(0, 58)
    rows = own.random(12, own.width)
    together = own.step([(58, 70)], rows)
    apart = [own.step([(58 + a, 58 + b)], rows[a:b]) for a, b in ((0, 1), (1, 8), (8, 12))]
    assert np.isfinite(together).all() and together.tobytes() == np.vstack(apart).tobytes()
