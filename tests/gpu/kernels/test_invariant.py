"""The operations that --batch-invariant changes: right against float64, and the same bits at any size."""

import re
from dataclasses import replace
from itertools import chain
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nybble import NybbleError
from nybble.gpu.cuda import invariant, tiling
from nybble.gpu.cuda.attention import attention_build
from nybble.gpu.cuda.compiler import Compiler
from nybble.gpu.cuda.device import KernelDevice
from nybble.gpu.cuda.records import MatrixShape
from nybble.gpu.cuda.tiling import MatmulProblem
from nybble.gpu.cuda.variants import variants
from nybble.gpu.device import Epilogue, Norm, Normed, empty_routes, upload
from nybble.gpu.driver import SHARED_BYTES, Card
from nybble.gpu.emulator.driver import EmulatedDriver
from nybble.gpu.formats.dense import DENSE
from nybble.gpu.routing import Router
from nybble.models.tensor_parallel import Rank, TensorParallel
from nybble.models.vision.loader import EncoderLoader
from support.devices import CAPACITY, open_device
from support.matmuls import G32, G128, check, make_weight


@given(
    tokens=st.integers(1, 512),
    outputs=st.integers(1, 9000) | st.integers(1, 260_000),
    inputs=st.integers(1, 7000).map(lambda chunks: 8 * chunks),
    format=st.sampled_from([DENSE, G32, G128]),
    arch=st.sampled_from(sorted(SHARED_BYTES)),
    sms=st.integers(1, 200),
)
def test_every_plan_cuts_k_alike_and_fits_the_workspace(tokens, outputs, inputs, format, arch, sms):
    card, shape = Card("", arch, sms, SHARED_BYTES[arch], ""), MatrixShape(outputs, inputs, format)
    ways, (sm_bytes, sm_counters) = set(), invariant.room(invariant.launch_tokens(tokens))
    for problem in (MatmulProblem.of(1, shape), MatmulProblem.of(tokens, shape)):
        for plan in invariant.candidates(problem, card, variants(format, card.shared_bytes)):
            records, sharing = (
                tiling.tile_count(plan.variant, problem) * shape.records,
                plan.blocks - plan.whole,
            )
            starts = records * np.arange(plan.blocks) // plan.blocks  # as the kernel's `Partition` has them
            ways.add((plan.variant.scales_sums, *np.unique(starts % shape.records)))
            assert sharing in (0, plan.blocks) and records * sharing < 2**32
            assert 2 * sharing * plan.variant.sum_bytes <= sms * sm_bytes and sharing <= sms * sm_counters
    assert len(ways) == 1


@pytest.mark.parametrize("format", [DENSE, G128], ids=str)
def test_a_row_has_the_same_bits_in_every_tile_and_past_one_launch(format):
    rng, inputs = np.random.default_rng(0), 13 * format.record_inputs
    device = open_device("float16-forward", sms=6, rows=520, hidden=inputs, batch_invariant=True)
    weight, exact = make_weight(rng, 136, inputs, format)
    matrix, x = device.load_matrix([weight]), upload(device, rng.standard_normal((520, inputs), np.float32))
    norm = Norm(upload(device, np.ones(inputs, np.float32)), 1e-5)

    def product(rows):
        out = device.empty((len(x[rows]), 136), np.float32)
        device.matmul(Normed(x[rows], norm), matrix, out, Epilogue.FLOAT)
        return device.read(out)

    whole, tiles = product(slice(None)), set()
    for rows in (slice(519, 520), slice(3, 30), slice(470, 520), slice(7, 130)):
        problem = MatmulProblem.of(rows.stop - rows.start, matrix.shape)
        for plan in device.matmuls.candidates(problem):  # a tuned table may name any of them
            if plan.variant not in tiles:
                device.tuning.prefer(problem, plan)
                np.testing.assert_array_equal(product(rows), whole[rows])
                assert plan.parts == 3
                tiles.add(plan.variant)
    assert sorted(tile.tokens for tile in tiles) == [16, 32, 64, 128][format != DENSE :]
    check(device, rng, matrix, exact, 3, Epilogue.RESIDUAL)


def test_an_assignment_has_the_same_bits_in_any_expert_tile():
    def first_rows_outputs(batch_invariant):
        rng = np.random.default_rng(0)
        device = open_device("float16-forward", experts=3, top_k=2, batch_invariant=batch_invariant)
        weights = [make_weight(rng, 136, 640, G128, bias=False)[0] for _ in range(3)]
        _, stack = device.load_experts(3, lambda index: (weights[index],) * 3)
        logits, x = rng.standard_normal((40, 4), np.float32), rng.standard_normal(640).astype(np.float16)
        for rows in (1, 40):
            routes, out = empty_routes(device, 3, rows, 2).first(rows), device.empty((2 * rows, 136), "f4")
            device.route(upload(device, logits[:rows]), None, routes, Router())
            inputs = upload(device, np.tile(x, (2 * rows, 1)))
            device.matmul_experts(inputs, stack, routes, out, Epilogue.PARTIAL)
            yield device.read(out)[device.read(routes.assignments)["sorted_row"][0]]

    alone, crowded = first_rows_outputs(True)
    usual, usual_crowded = first_rows_outputs(False)
    assert np.array_equal(alone, crowded) and not np.array_equal(usual, usual_crowded)
    np.testing.assert_allclose(alone, usual, atol=5e-3)


def test_an_encoder_s_matrix_runs_as_it_does_without_the_flag():
    """Its image tile has more rows than a step. The emulator checks the workspace's bounds."""

    def work(batch_invariant):
        rng = np.random.default_rng(0)
        device = open_device("float16-forward", rows=8, batch_invariant=batch_invariant)
        weight, exact = make_weight(rng, 128, 8 * DENSE.record_inputs, DENSE)
        linear = EncoderLoader(device, {}).linear(lambda: [weight], Epilogue.RESIDUAL, 140)
        check(device, rng, linear.matrix, exact, 140, Epilogue.RESIDUAL)
        return device.driver.counters.by_kernel()

    assert work(True) == work(False)


@pytest.mark.parametrize("bits", [4, pytest.param(8, marks=pytest.mark.exhaustive)])
def test_prefill_leaves_the_assembler_no_output_to_fuse(bits):
    """It may fuse a `mul` with no rounding mode into an `add` in one unrolled copy, and not in the next."""
    ptx = Compiler(90).compile(attention_build(np.dtype(np.float16), 128, bits, SHARED_BYTES[90]).prefill).ptx
    ending = ptx.rpartition("mma.sync")[2]
    products = set(re.findall(r"\bmul\.f32\s+(%\w+)", ending))
    terms = re.findall(r"\b(?:add|sub)\.f32\s+%\w+, (\S+), (\S+);", ending)
    assert products and terms and not products.intersection(chain(*terms))


def test_a_v100_is_refused():
    with pytest.raises(NybbleError, match=r"--batch-invariant cannot hold on .*sm_70.* leave the flag out"):
        KernelDevice(EmulatedDriver(arch=70), np.float16, replace(CAPACITY, batch_invariant=True))


def parallel(device, ranks, collective=None, narrow_sums=False):
    return TensorParallel(
        device, SimpleNamespace(rank=0, vocab=range(8)), Rank(ranks, collective, narrow_sums)
    )


@pytest.mark.parametrize("kind", ["cpu", "float16-forward"])
def test_three_ranks_add_in_their_own_order_and_never_ask_nccl_to(kind):
    device = open_device(kind, rows=520, hidden=8, batch_invariant=True)
    parts, done = np.random.default_rng(0).standard_normal((3, 520, 8), np.float32), [0]

    def all_gather(own, out):
        done.append(done[-1] + len(own))
        device.write(out, np.concatenate([device.read(own), *parts[1:, done[-2] : done[-1]]]))

    partial = upload(device, parts[0])
    parallel(device, 3, SimpleNamespace(all_gather=all_gather)).all_reduce(partial)
    np.testing.assert_array_equal(device.read(partial), parts[0] + parts[1] + parts[2])


def test_sums_in_bfloat16_are_refused():
    with pytest.raises(NybbleError, match=r"--all-reduce-dtype bfloat16 .* --batch-invariant: leave one"):
        parallel(open_device("cpu", batch_invariant=True), 2, narrow_sums=True)
