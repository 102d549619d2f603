"""Attention's options and its other kinds of row, and several shapes in one step, against float64."""

import numpy as np
import pytest

from nybble.gpu.attention import AttentionOptions, AttentionShape
from support.attention import Bench, check
from support.devices import EMULATED, NATIVE, open_device

SHAPE = (6, 2, 64)
SINKS = np.float32([4, -2, 6, 0, 5, 3])
ALL_OPTIONS = AttentionOptions(scale=0.09, sinks=SINKS, position_beta=0.3, position_span=64)
MIXED, DRAFTS = [(0, 1), (200, 201), (120, 133), (0, 2)], [(61, 67)]
CASES = {
    "scale": {"options": AttentionOptions(scale=0.2)},
    "scale by position": {"options": AttentionOptions(position_beta=0.3, position_span=64)},
    "sinks": {"options": AttentionOptions(sinks=SINKS)},
    "sinks in a window": {"options": AttentionOptions(sinks=SINKS), "window": 70},
    "value norm": {"normed": "values"},
    "k is v": {"row": "qk", "normed": "values"},
    "k is v, not normed": {"row": "qk", "normed": True},
    "shared kv": {"row": "q", "normed": True, "window": 70},
}
KINDS = ["cpu", *NATIVE[:1], *EMULATED[::3]]


def device_for(kind, heads, kv_heads, size):
    return open_device(kind, sms=132, heads=heads, kv_heads=kv_heads, head_size=size)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", CASES)
def test_each_option_in_split_prefills_decodes_and_drafts(kind, name):
    device = device_for(kind, *SHAPE)
    counts = check(device, MIXED, *SHAPE, wave=8, prefill_wave=8, use_decode=True, **CASES[name])
    assert counts["decode_items"] > 2 and counts["prefill_items"] > 2
    check(device, DRAFTS, *SHAPE, drafts=True, wave=1, **CASES[name])


@pytest.mark.parametrize("kind", KINDS)
def test_sinks_far_above_or_below_every_score(kind):
    options = AttentionOptions(sinks=np.float32([300, -300, 0, 0, 0, 0]))
    check(device_for(kind, *SHAPE), [(70, 71), (0, 3)], *SHAPE, options=options)


@pytest.mark.parametrize("kind", ["cpu", *NATIVE, *(f"{isa}-half" for isa in NATIVE[:1])])
def test_heads_of_512_on_the_cpu(kind):
    options = AttentionOptions(scale=0.05)
    check(device_for(kind, 4, 1, 512), MIXED, 4, 1, 512, row="qk", normed="values", options=options)


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize(
    ("kind", "size"), [*((kind, 64) for kind in KINDS[:3]), *((kind, 512) for kind in KINDS[:2])]
)
def test_packed_pages_with_every_option(kind, size, bits):
    """A layer whose values come from its keys, and then one that shares its cache."""
    bench, steps = Bench(kind, bits, 6, 3, size), ([(0, 70), (0, 3)], [(70, 71), (3, 9)])
    bench.options, bench.row_heads = ALL_OPTIONS, 9
    for ranges in steps:
        bench.check(ranges)
    before, bench.row_heads = bench.device.read(bench.cache.pool).tobytes(), 6
    bench.qkv = bench.qkv[::-1]
    bench.check_output(steps[1])
    assert bench.device.read(bench.cache.pool).tobytes() == before


@pytest.mark.parametrize("kind", KINDS[:3])
def test_each_shape_has_its_own_items(kind):
    shapes = (AttentionShape(6, 2, 64, window=70), AttentionShape(7, 1, 128))
    device = open_device(kind, sms=6, attention=shapes)
    for index, shape in enumerate(shapes):
        sizes, options = (shape.heads, shape.kv_heads, shape.head_size), AttentionOptions(index)
        check(device, [(400, 401), (120, 160)], *sizes, window=shape.window, options=options)


@pytest.mark.parametrize("kind", KINDS[1:3])
def test_a_row_of_no_known_width_is_refused(kind):
    bench = Bench(kind, 8, *SHAPE)
    bench.row_heads = 9
    with pytest.raises(ValueError, match="6 and 2 heads of 64 cannot take rows of 576"):
        bench.step([(0, 1)])
