"""The comparison of two results on the card, against float64."""

import numpy as np
import pytest

from nybble.gpu.cuda import compare
from nybble.gpu.device import upload
from support.devices import EMULATED, open_device, rounding

SHAPE = (3, 1030)


@pytest.fixture(scope="module", params=EMULATED[::3])
def device(request):
    return open_device(request.param)


def ratio(device, got, wanted, offset=0.0):
    arrays = (upload(device, each) for each in (got, wanted))
    return compare.error_ratio(device.kernels, device.memory, device.dtype, *arrays, offset)


@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.parametrize("where", [np.s_[2, -1], np.s_[1, 0], np.s_[0]], ids=["last", "first", "row"])
def test_the_ratio_is_that_of_the_worst_row_or_value(device, wide, where):
    dtype, offset = (np.float32, 0.75) if wide else (device.dtype, 0.0)
    wanted = np.random.default_rng(0).normal(offset, 0.1, SHAPE).astype(dtype)
    got = wanted.copy()
    got[where] += dtype(0.01) if wide else dtype.type(0.01)
    values, errors = wanted.astype(np.float64) - offset, got.astype(np.float64) - wanted.astype(np.float64)
    of_rows = np.linalg.norm(errors, axis=1) / np.linalg.norm(values, axis=1) / 8
    of_values = np.abs(errors).max(axis=1) / np.abs(values).max(axis=1) / 16
    worst = max(*of_rows, *of_values) / rounding(device)
    assert ratio(device, got, wanted, offset) == pytest.approx(worst, rel=0.01)
    assert ratio(device, wanted, wanted, offset) == 0


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_values_that_are_not_finite_or_do_not_vary_never_agree(device, bad):
    good = np.random.default_rng(0).standard_normal(SHAPE, np.float32)
    spoilt, constant = good.copy(), np.full(SHAPE, 3, np.float32)
    spoilt[1, 700] = bad
    assert ratio(device, spoilt, good) == np.inf
    assert ratio(device, spoilt, spoilt) is None and ratio(device, constant, constant) is None
