"""Prefill attention on wgmma against float64. The pools hold NaN wherever nothing was written."""

import numpy as np
import pytest

from nybble.gpu.attention import AttentionOptions
from support.attention import Bench, check
from support.devices import HOPPER, open_device

KERNEL = "attention_prefill_wgmma"
SHAPES = [(6, 2, 64), (7, 1, 128)]


def cases(*shapes):
    """`make test` runs each shape in one type and warp order."""
    found = [
        pytest.param(kind, shape, id=f"{kind}-{shape}", marks=() if i == 3 * j else pytest.mark.exhaustive)
        for i, kind in enumerate(HOPPER)
        for j, shape in enumerate(shapes)
    ]
    return pytest.mark.parametrize(("kind", "shape"), found)


def rarely(*values):
    return [pytest.param(value, marks=pytest.mark.exhaustive) for value in values]


every_case, packed = cases(*SHAPES), pytest.mark.parametrize("bits", [4, *rarely(8)])


@pytest.fixture(autouse=True)
def forced(monkeypatch):
    monkeypatch.setenv("NYBBLE_WGMMA", "1")


def prefill_kernels(device):
    return {name for name in device.driver.counters.by_kernel() if "prefill" in name}


def run(kind, shape, ranges, *, kernel=KERNEL, batch_invariant=False, **options):
    sizes = dict(zip(("heads", "kv_heads", "head_size"), shape, strict=True))
    device = open_device(kind, sms=132, batch_invariant=batch_invariant, **sizes)
    counts = check(device, ranges, *shape, **options)
    assert prefill_kernels(device) == {kernel}
    return counts["prefill_items"]


@every_case
def test_spans_at_the_edges_of_pages_and_turns(kind, shape):
    ranges = [(0, 2), (200, 201), (0, 67), (61, 64), (126, 128), (126, 129), (180, 193), (250, 256)]
    run(kind, shape, ranges, prefill_wave=1, normed=True)


@cases((3, 1, 64))
def test_gates_multiply_the_output(kind, shape):
    run(kind, shape, [(0, 2), (130, 180)], gated=True)


@cases((3, 1, 64))
def test_scales_and_sinks_that_count_once_however_the_keys_are_split(kind, shape):
    options = AttentionOptions(scale=0.09, sinks=np.float32([5, -2, 3]), position_beta=0.3, position_span=64)
    assert run(kind, shape, [(0, 2), (130, 150)], prefill_wave=4, row="qk", options=options) > 2


@cases((1, 1, 64), (1, 1, 128))
def test_an_item_whose_queries_span_more_than_a_turn(kind, shape):
    run(kind, shape, [(10, 300)], prefill_wave=1)


@every_case
def test_a_base_that_rises_while_the_context_goes_round_the_rings(kind, shape):
    """Fourteen turns meet every pairing of the stages of keys and values."""
    run(kind, shape, [(1700, 1712)], prefill_wave=1, sharpness=8)


@every_case
def test_scores_whose_exponentials_overflow(kind, shape):
    run(kind, shape, [(280, 295)], prefill_wave=1, sharpness=64)


@every_case
@pytest.mark.parametrize("wave", [3, *rarely(9)])
def test_split_contexts_whose_runs_end_inside_a_turn(kind, shape, wave):
    """Runs of three pages, or of one. The page after each is visible, but is another block's."""
    assert run(kind, shape, [(560, 572)], prefill_wave=wave) == wave


@every_case
@pytest.mark.parametrize("window", [100, *rarely(1, 300)])
def test_a_window_hides_older_keys_and_skips_their_pages(kind, shape, window):
    """Split, some runs have no page, and some have only hidden keys."""
    run(kind, shape, [(0, 20), (500, 530)], window=window, prefill_wave=1)
    run(kind, shape, [(505, 520)], window=window, prefill_wave=7)


@every_case
@packed
def test_packed_pages_whole_and_split(kind, shape, bits):
    bench = Bench(kind, bits, *shape)
    bench.check_output([(0, 62), (0, 15), (0, 129)], prefill_wave=1)
    bench.check_output([(62, 64), (15, 65), (129, 140)], prefill_wave=16)
    assert prefill_kernels(bench.device) == {KERNEL}


@cases((1, 1, 64), (1, 1, 128))
@packed
@pytest.mark.parametrize("window", [150, *rarely(None)])
def test_packed_pages_go_round_the_rings(kind, shape, bits, window):
    bench = Bench(kind, bits, *shape, window)
    bench.check_output([(0, 530)], prefill_wave=1)
    bench.check_output([(530, 580)], prefill_wave=4)
    assert prefill_kernels(bench.device) == {KERNEL}


@packed
def test_a_head_that_is_not_finite_spoils_its_own_request_alone(bits):
    bench = Bench(HOPPER[0], bits, 6, 2, 64)
    bench.qkv[0, 3, 6:8, 9], bench.qkv[1, 3, 8:, 9] = np.inf, np.nan
    key, value, clean = (out.astype(np.float64) for out in bench.step([(0, 5)] * 3))
    assert np.isnan(key[3:]).all()
    assert np.isnan(value[3:]).all()
    assert np.isfinite(clean).all()


@pytest.mark.exhaustive
def test_mma_sync_serves_where_wgmma_may_not(monkeypatch):
    usual = {"ranges": [(0, 3)], "kernel": "attention_prefill"}
    run("float16-reverse", SHAPES[0], **usual)  # sm_86
    run(HOPPER[0], SHAPES[0], batch_invariant=True, **usual)
    run(HOPPER[0], (3, 1, 256), **usual)
    monkeypatch.delenv("NYBBLE_WGMMA")
    run(HOPPER[0], SHAPES[0], **usual)
