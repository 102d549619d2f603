"""FP8, FP4 and INT8 weights on the host: their values, and their cuts."""

import numpy as np
import pytest

from nybble.gpu.formats.base import Cut
from nybble.gpu.formats.dense import DenseWeight
from nybble.gpu.formats.int8 import Int8Format
from support.scaled import FP8, SCALED, fp8, int8, make_scaled


@pytest.mark.parametrize("format", [*SCALED, Int8Format(128)], ids=str)
@pytest.mark.parametrize(
    "inputs", [range(2880), range(1440, 2880), range(720), range(720, 1440), range(8, 40)], ids=str
)
def test_any_cut_has_the_same_values_and_stays_packed_if_its_groups_can(format, inputs):
    weight, exact = make_scaled(np.random.default_rng(0), 56, 2880, format)
    cut = Cut(range(16, 56), inputs)
    part = weight.cut(cut)
    np.testing.assert_allclose(part.dequantize(), exact[cut.slices], rtol=2e-7)
    assert isinstance(part, DenseWeight) == bool(inputs.start % (16 if format.name == "fp4" else 32))
    assert part.format == format.blank("w", 56, 2880).cut(cut).format


def test_a_scale_for_each_channel_can_be_cut_anywhere():
    rng, cut = np.random.default_rng(0), Cut(range(8, 16), range(24, 64))
    codes, scales = rng.integers(127, size=(16, 72)), rng.random((16, 1), np.float32)
    for weight, exact in (fp8(codes, scales, (1, 72)), int8(codes, scales, codes[:, :1], None)):
        assert weight.cut(cut).format == weight.format
        np.testing.assert_allclose(weight.cut(cut).dequantize(), exact[cut.slices], rtol=1e-7)


def test_fp8_blocks_cut_within_eight_outputs_are_expanded():
    weight, exact = make_scaled(np.random.default_rng(0), 51, 256, FP8)
    np.testing.assert_allclose(weight.cut(Cut(range(19, 51), range(256))).values, exact[19:], rtol=1e-7)
