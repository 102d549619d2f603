"""Gather, RoPE, KV append and every attention kernel against float64, on keys that were never paged."""

import numpy as np
import pytest

from nybble.gpu.batch import BatchWriter
from nybble.gpu.device import upload, upload_tables
from nybble.gpu.formats.dense import DenseWeight
from nybble.gpu.spans import Limits, Span
from nybble.gpu.tables import Tables
from support.attention import check
from support.devices import (
    EMULATED,
    NATIVE,
    SPARE,
    open_device,
    padded_batch,
)

ON_CPU = ["cpu", *NATIVE, *(f"{isa}-half" for isa in NATIVE)]
every_device = pytest.mark.parametrize("kind", [*ON_CPU, *EMULATED])


def device_for(kind, heads, kv_heads, size):
    return open_device(kind, sms=132, heads=heads, kv_heads=kv_heads, head_size=size)


shapes = pytest.mark.parametrize("shape", [(2, 2, 64), (6, 2, 64), (7, 1, 128), (16, 1, 128)], ids=str)


@every_device
@shapes
@pytest.mark.parametrize("split", [False, True])
def test_decode_at_the_edges_of_tiles_and_pages(kind, shape, split):
    ranges = [(position, position + 1) for position in (0, 15, 16, 63, 64, 65, 128, 470, 200, 330)]
    counts = check(device_for(kind, *shape), ranges, *shape, wave=16 if split else 1, use_decode=True)
    assert (counts["decode_items"] > len(ranges)) == split
    assert not counts["prefill_items"]


@pytest.mark.parametrize("kind", EMULATED[::3])
@shapes
@pytest.mark.parametrize("wave", [1, 64])
def test_decode_takes_drafts_and_appends_them_itself(kind, shape, wave):
    """They cross pages and tiles of keys, and some of their queries see nothing of an item's pages."""
    ranges = [(0, 8), (13, 18), (63, 65), (59, 67), (127, 130), (190, 191), (185, 192)]
    counts = check(device_for(kind, *shape), ranges, *shape, wave=wave, drafts=True)
    assert not counts["prefill_items"]


@pytest.mark.parametrize("kind", [*ON_CPU, *EMULATED[::3]])
@pytest.mark.parametrize("shape", [(6, 2, 64), (3, 1, 256)], ids=str)
def test_gates_multiply_the_output_of_prefill_decode_and_drafts(kind, shape):
    device, options = device_for(kind, *shape), {"gated": True, "normed": True, "wave": 8}
    counts = check(device, [(0, 2), (200, 201), (150, 197), (5, 6)], *shape, use_decode=True, **options)
    assert counts["decode_items"] > 2 and counts["prefill_items"]
    check(device, [(61, 68)], *shape, drafts=True, **options)


@pytest.mark.parametrize(
    ("kind", "shape", "wave"), [(EMULATED[0], (6, 1, 256), 64), (EMULATED[3], (3, 1, 64), 1)], ids=str
)
def test_decode_takes_the_rows_that_a_recurrent_model_recomputes(kind, shape, wave):
    ranges = [(0, 15), (120, 135), (61, 70)]
    counts = check(device_for(kind, *shape), ranges, *shape, wave=wave, recurrent_tokens=32)
    assert not counts["prefill_items"]


@every_device
@shapes
def test_prefill_chunks_beside_decodes(kind, shape):
    ranges = [(0, 2), (200, 201), (0, 67), (61, 66), (128, 163), (5, 6)]
    counts = check(device_for(kind, *shape), ranges, *shape, use_decode=True)
    assert counts["decode_items"]
    assert counts["prefill_items"]


@pytest.mark.parametrize("kind", [*ON_CPU, *EMULATED[::3]])
@pytest.mark.parametrize("window", [1, 20, 64, 150])
def test_a_window_hides_older_keys_and_skips_their_pages(kind, window):
    """Split many ways, so that some of a draft's items have only keys that are hidden from it."""
    device, decodes = (
        device_for(kind, 6, 2, 64),
        [(position, position + 1) for position in (19, 20, 63, 64, 470)],
    )
    check(device, [*decodes, (0, 90), (250, 330)], 6, 2, 64, window=window, wave=64)
    check(device, [(18, 23), (253, 261)], 6, 2, 64, window=window, wave=64, drafts=True)


@pytest.mark.parametrize("kind", [*ON_CPU, *EMULATED[::3]])
def test_heads_of_256(kind):
    """On the smaller card decode has room for one page, and no ring."""
    device = device_for(kind, 12, 1, 256)
    check(device, [(0, 1), (200, 201), (60, 75), (130, 132)], 12, 1, 256, wave=4)
    check(device, [(123, 131)], 12, 1, 256, drafts=True, window=100)


@every_device
def test_a_long_prompt_with_one_head_for_each_kv_head(kind):
    check(device_for(kind, 1, 1, 128), [(10, 300)], 1, 1, 128)


@pytest.mark.parametrize("kind", [*ON_CPU, *EMULATED[:2]])
def test_a_group_too_large_for_the_decode_kernel(kind):
    counts = check(device_for(kind, 20, 1, 64), [(70, 71), (0, 1)], 20, 1, 64)
    assert not counts["decode_items"]


@pytest.mark.parametrize("kind", [*ON_CPU, *EMULATED[:2]])
def test_scores_whose_exponentials_overflow(kind):
    check(device_for(kind, 4, 2, 64), [(300, 301), (100, 140)], 4, 2, 64, sharpness=64)


@pytest.mark.parametrize("kind", [*ON_CPU, *EMULATED[:2]])
def test_a_base_that_rises_after_many_keys(kind):
    check(device_for(kind, 16, 1, 64), [(700, 701), (900, 901), (400, 410)], 16, 1, 64, sharpness=8, wave=1)


@pytest.mark.parametrize("kind", EMULATED[::3])
@pytest.mark.parametrize("shape", [(6, 2, 64), (7, 1, 128), (5, 1, 256)], ids=str)
@pytest.mark.parametrize("window", [None, 100])
def test_prefill_splits_a_long_prefix(kind, shape, window):
    """Into 8 runs, whose merge has two levels, or the window's 3. Some queries see nothing of the last."""
    ranges = [(435, 460), (0, 3)]
    counts = check(device_for(kind, *shape), ranges, *shape, window=window, prefill_wave=20)
    tiles = -(-25 * shape[0] // shape[1] // 128)
    assert counts["prefill_items"] == (3 if window else 8) * tiles + 1


@pytest.mark.parametrize("kind", EMULATED[::3])
def test_merges_of_many_levels(kind):
    """37 runs leave one alone until the third level in prefill, and are more than decode's ring holds."""
    counts = check(device_for(kind, 16, 1, 64), [(2310, 2312), (2320, 2321)], 16, 1, 64, sharpness=4)
    assert counts["prefill_items"] == counts["decode_items"] == 37


@pytest.mark.parametrize("kind", ["cpu", *NATIVE, *EMULATED[::3]])
@pytest.mark.parametrize("shape", [(6, 2, 64), (7, 1, 128), (3, 1, 256)], ids=str)
def test_qk_norm_in_every_kernel(kind, shape):
    device = device_for(kind, *shape)
    check(device, [(0, 1), (70, 71), (60, 75)], *shape, normed=True)
    check(device, [(61, 66)], *shape, normed=True, drafts=True)


@every_device
def test_gather_looks_up_tokens_and_enters_new_pages(kind):
    rng, device = np.random.default_rng(0), open_device(kind)
    table = rng.integers(-100, 100, (37, 584)).astype(np.float16)
    tokens = rng.integers(0, 37, (3, 192)).astype(np.int32)
    tables = Tables(upload(device, tokens), upload(device, np.full((3, 3), -1, np.int32)), None)
    spans = [Span(2, 60, 130, 0, new_pages=(5, 9)), Span(0, 3, 4, 0), Span(1, 64, 65, 0, new_pages=(7,))]
    residual = device.empty((72 + SPARE, 584), np.float32)
    batch = padded_batch(device, spans, device.attention_work, slot_pages=3)
    device.gather(batch, tables, device.load_matrix([DenseWeight("table", table)]), residual)
    assert np.array_equal(
        device.read(residual)[:72], table[[*tokens[2, 60:130], tokens[0, 3], tokens[1, 64]]]
    )
    assert device.read(tables.pages).tolist() == [[-1, -1, -1], [-1, 7, -1], [-1, 5, 9]]


@every_device
def test_gather_enters_a_page_of_each_pool_for_every_row(kind):
    device, limits = open_device(kind), Limits(2, 128, 9, 2, 2, window=40, window_pages=4)
    tables = upload_tables(device, np.zeros((2, 128)), np.full((4, 2), -1))
    spans = [Span(1, 64, 65, 0, (7,), new_window_pages=(2,)), Span(0, 0, 1, 0, (5,), new_window_pages=(3,))]
    writer = BatchWriter(device.attention_work.most(2, 2, 2), 2, limits)
    batch = writer.write(spans, device.attention_work)[0].of(writer.views(upload(device, writer.buffer)))
    embedding = device.load_matrix([DenseWeight("table", np.zeros((16, 64), np.float16))])
    device.gather(batch, tables, embedding, device.empty((2, 64), np.float32))
    assert device.read(tables.pages).tolist() == [[5, -1], [-1, 7], [3, -1], [-1, 2]]
