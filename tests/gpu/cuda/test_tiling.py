"""Whatever the shape and card, a plan covers the matrix and stays inside the card and the workspaces."""

import re
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nybble.gpu.cuda import tiling
from nybble.gpu.cuda.attention import attention_build
from nybble.gpu.cuda.compiler import Compiler, usage
from nybble.gpu.cuda.records import MatrixShape
from nybble.gpu.cuda.tiling import MatmulProblem
from nybble.gpu.cuda.variants import CublasGemm, Gemv, variants, wgmma_variants
from nybble.gpu.driver import SHARED_BYTES, Card
from nybble.gpu.formats.dense import DENSE
from support.matmuls import G32, G64, G128
from support.scaled import SCALED

H100 = Card("H100", 90, 132, SHARED_BYTES[90], "")
LLAMA_3_8B = [(6144, 4096, True), (4096, 4096, False), (28672, 4096, True), (4096, 14336, False)]


def plans_for(problem, card):
    return tiling.candidates(problem, card, variants(problem.shape.format, card.shared_bytes))


def layer(tokens):
    return [MatmulProblem.of(tokens, MatrixShape(n, k, G128), normed) for n, k, normed in LLAMA_3_8B]


@given(
    tokens=st.integers(1, 16) | st.integers(1, 8192),
    outputs=st.integers(1, 260_000),
    inputs=st.integers(1, 7000).map(lambda chunks: 8 * chunks),
    format=st.sampled_from([DENSE, G32, G64, G128, *SCALED]),
    normed=st.booleans(),
    arch=st.sampled_from(sorted(SHARED_BYTES)),
    sms=st.integers(1, 200),
)
def test_every_candidate_is_launchable(tokens, outputs, inputs, format, normed, arch, sms):
    shape, card = MatrixShape(outputs, inputs, format), Card("", arch, sms, SHARED_BYTES[arch], "")
    plans = plans_for(problem := MatmulProblem.of(tokens, shape, normed), card)
    plans += tiling.wgmma_candidates(problem, card, wgmma_variants(format)) if card.has_wgmma else []
    assert 0 < len(plans) == len(set(map(str, plans))) <= 12
    for plan in plans:
        assert plan.shared_bytes <= card.shared_bytes and plan.blocks >= 1
        if isinstance(plan.variant, Gemv):
            assert tokens <= 8 and plan.blocks <= shape.strips <= 64 * plan.blocks
            continue
        tiles = -(-tokens // plan.variant.tokens) * -(-outputs // (16 * plan.variant.strips))
        sharing, records = plan.blocks - plan.whole, (tiles - plan.whole) * shape.records
        assert 0 <= sharing <= min(records, plan.variant.blocks * sms) and bool(sharing) == bool(records)
        assert records * (sharing + 1) < 2**32


@pytest.mark.parametrize("tokens", [1, 4, 8, 16, 32, 64, 128, 256, 512, 1152, 2048])
def test_llama_3_8b_keeps_an_h100_busy_at_every_batch_size(tokens):
    for problem in layer(tokens):
        plan = plans_for(problem, H100)[0]
        assert tiling.busy_share(plan, problem, H100) >= 0.9, plan
        assert isinstance(plan.variant, Gemv) or not (problem.normed or tokens == 1)
        assert tokens > 32 or tiling.weights_in_flight(plan, H100) >= 32 << 10
        assert tokens < 2048 or plan.variant.tokens == 128


def test_busy_counts_the_last_wave():
    problem = MatmulProblem.of(1152, MatrixShape(4096, 4096, G128))
    (plan,) = (each for each in plans_for(problem, H100) if each.whole == each.blocks == 144)
    assert tiling.busy_share(plan, problem, H100) == pytest.approx(144 / 264)


def test_cublas_comes_first_from_the_crossover_and_last_below_it_and_never_in_a_graph():
    def places(problem):
        plans = tiling.candidates(problem, H100, [*variants(G128, H100.shared_bytes), CublasGemm(G128)])
        return [index / (len(plans) - 1) for index, plan in enumerate(plans) if str(plan) == "cuBLAS"]

    assert [places(layer(tokens)[0]) for tokens in (512, 513, tiling.CROSSOVER)] == [[], [1], [0]]


@pytest.mark.parametrize("tokens", [1, 2, 4, 8, 16, 32])
def test_each_kernel_of_a_layer_fits_an_h100s_sm_beside_the_next(tokens):
    """An SM has 228 KiB, takes 1 KiB more for each block, and deals out its 65,536 registers in eights."""
    half = np.dtype(np.float16)

    def needs(source, shared_bytes, blocks):
        binary = Compiler(90).compile(source)
        (used,), threads = usage(binary).values(), int(re.search(r"\.maxntid (\d+)", binary.ptx)[1])
        registers = -(-used.registers // 8) * 8 * threads
        return blocks * np.array([shared_bytes + used.static_shared_bytes + 1024, registers])

    plans = [plans_for(problem, H100)[0] for problem in layer(tokens)]
    qkv, *rest = (
        needs(plan.variant.source(half), plan.shared_bytes, -(-plan.blocks // 132)) for plan in plans
    )
    build = attention_build(half, 128, 16, H100.shared_bytes)
    for first, second in pairwise([qkv, needs(build.decode, build.decode_shared_bytes, 1), *rest, qkv]):
        assert (first + second <= [228 << 10, 65536]).all()
