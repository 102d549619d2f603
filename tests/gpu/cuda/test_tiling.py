"""Whatever the shape and card, a plan covers the matrix and stays inside the card and the workspaces."""

import math

from hypothesis import given
from hypothesis import strategies as st

from nybble.gpu.cuda import tiling
from nybble.gpu.cuda.records import MatrixShape
from nybble.gpu.driver import SHARED_BYTES, Card

H100 = Card("H100", 90, 132, SHARED_BYTES[90], "")
LLAMA_3_8B = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]


def plan_for(tokens, shape, card):
    return tiling.choose(tokens, shape, card, tiling.variants(shape.group, card.shared_bytes))


@given(
    tokens=st.integers(1, 16) | st.integers(1, 8192),
    outputs=st.integers(1, 260_000),
    inputs=st.integers(1, 7000).map(lambda chunks: 8 * chunks),
    group=st.sampled_from([0, 32, 64, 128]),
    arch=st.sampled_from(sorted(SHARED_BYTES)),
    sms=st.integers(1, 200),
)
def test_a_plan_is_always_launchable(tokens, outputs, inputs, group, arch, sms):
    shape, card = MatrixShape(outputs, inputs, group), Card("", arch, sms, SHARED_BYTES[arch], "")
    plan = plan_for(tokens, shape, card)
    across, down, splits = plan.grid
    assert plan.shared_bytes <= card.shared_bytes
    assert min(plan.grid) >= 1
    assert down < 65536
    if isinstance(plan.variant, tiling.Stream):
        assert tokens <= 8
        assert across <= shape.strips <= 64 * across
        return
    assert across * plan.variant.tokens >= tokens
    assert down * plan.variant.strips * 16 >= outputs
    assert splits <= shape.records
    if splits > 1:
        sums = math.prod(plan.grid) * plan.variant.tokens * plan.variant.strips * 16
        assert 4 * sums <= tiling.SPLIT_BLOCKS * sms * tiling.MAX_JOINED_BYTES // 2


def test_llama_3_8b_keeps_an_h100_busy_at_every_batch_size():
    for outputs, inputs in LLAMA_3_8B:
        shape = MatrixShape(outputs, inputs, 128)
        assert isinstance(plan_for(1, shape, H100).variant, tiling.Stream)
        assert plan_for(2048, shape, H100).variant.tokens == 128
        assert plan_for(1152, MatrixShape(4096, inputs, 128), H100).variant.tokens == 64  # not 144 blocks
        for tokens in (1, 4, 8, 16, 32, 64, 128, 256, 512, 2048):
            blocks = math.prod(plan_for(tokens, shape, H100).grid)
            assert blocks >= (0.95 if tokens <= 64 else 0.75) * H100.sms, (shape, tokens)
