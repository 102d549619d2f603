"""The order of a GEMM's tiles, which decides how much of x and W a wave of blocks must read."""

from dataclasses import replace

import numpy as np
import pytest

from nybble.gpu.cuda.tiling import MatmulProblem
from nybble.gpu.cuda.variants import variants
from nybble.gpu.device import Epilogue
from nybble.gpu.driver import SHARED_BYTES
from nybble.gpu.formats.dense import DENSE
from support.devices import EMULATED, open_device
from support.matmuls import G128, check, make_weight

SMS = 132
PLACES = """#include "gemm/stream_k.cuh"
KERNEL(32) places(int across, int outputs, int* out) {
  const Shape shape = {across * BLOCK_TOKENS, 128, outputs, nullptr, u32(across)};
  for (u32 tile = threadIdx.x; tile <= shape.tiles(); tile += 32) {
    out[2 * tile] = shape.rows(tile).first / BLOCK_TOKENS;
    out[2 * tile + 1] = shape.first_strip(tile) / BLOCK_STRIPS;
  }
}"""


@pytest.mark.parametrize(("across", "down"), [(1, 5), (16, 24), (17, 3), (64, 112), (639, 6)])
def test_each_tile_comes_once_and_a_wave_shares_its_inputs(across, down):
    """The last two are the gate and up of Llama 3 8B and of Qwen3-30B-A3B, at 8,192 tokens."""
    device, tile = open_device(EMULATED[0]), variants(G128, SHARED_BYTES[90])[-1]
    out = device.empty((across * down + 1, 2), np.int32)
    kernel = device.kernels[replace(tile.source(device.dtype), file="places.cu", text=PLACES)]
    kernel.launch((1,), across=across, outputs=16 * tile.strips * down, out=out)
    *places, past_the_last = map(tuple, device.read(out))
    assert sorted(places) == list(np.ndindex(across, down)) and 0 <= past_the_last[0] < across
    for first in range(0, len(places), SMS):
        tokens, channels = map(set, zip(*places[first : first + SMS], strict=True))
        assert len(tokens) <= 48 and len(channels) <= 18


def test_blocks_run_from_one_band_into_a_narrower_one():
    rng, device = np.random.default_rng(0), open_device(EMULATED[-1], sms=6)
    weight, exact = make_weight(rng, 136, 72, DENSE)
    matrix, tokens = device.load_matrix([weight]), 2048 + 70
    problem = MatmulProblem.of(tokens, matrix.shape)
    device.tuning.prefer(problem, next(plan for plan in device.matmuls.candidates(problem) if plan.parts > 1))
    check(device, rng, matrix, exact, tokens, Epilogue.RESIDUAL)
