"""The kernels between the passes of speculative decoding, and attention on a batch that they have moved."""

import ml_dtypes
import numpy as np
import pytest

from nybble.gpu.device import upload, upload_batch, upload_tables
from nybble.gpu.sampling import NOT_FINITE, REJECTED, SAMPLE
from nybble.gpu.spans import IN_SLOT, Span
from support.attention import check, work_of
from support.devices import EMULATED, open_device, padded_batch
from support.wide_attention import Latent

both = pytest.mark.parametrize("kind", ["cpu", EMULATED[0]])


@both
def test_samples_count_up_to_the_first_that_is_not_its_draft(kind):
    device = open_device(kind)
    drafts = {4: [1, 2, 3], 0: [], 2: [7, 7, 7], 1: [0, 5], 5: [9]}
    drawn = {4: [1, 2, 3, 4], 0: [8], 2: [7, 6, 7, 7], 1: [NOT_FINITE, 5, 5], 5: [3, 9]}
    spans = [
        Span(slot, 8, 11 + len(own), 1 + len(own), drafts=(IN_SLOT,) * len(own))
        for slot, own in drafts.items()
    ]
    tokens = np.zeros((6, 64))
    for slot, own in drafts.items():
        tokens[slot, 11 : 11 + len(own)] = own
    samples = np.zeros(14, SAMPLE)
    samples["token"] = np.concatenate(list(drawn.values()))
    batch, samples = upload_batch(device, spans, device.attention_work, 1), upload(device, samples)
    read, rejected = device.empty((len(batch.rows),), np.int32), upload(device, np.full(300, 9, np.int32))
    device.row_tokens(batch, upload_tables(device, tokens, np.zeros((6, 1))), read)
    device.accept(batch, read, samples, rejected)
    out = REJECTED
    assert device.read(samples)["token"].tolist() == [
        1,
        2,
        3,
        4,
        8,
        7,
        6,
        out,
        out,
        NOT_FINITE,
        out,
        out,
        3,
        out,
    ]
    assert device.read(rejected).tolist() == [0, 2, 2, 0, 0, 1] + [0] * 294


@both
def test_a_padded_span_keeps_its_rows_and_ends_earlier_even_beside_a_long_prefill(kind):
    device = open_device(kind)
    spans = [Span(1, 20, 27, 4, drafts=(0,) * 3, slack=3), Span(2, 0, 300, 1), Span(0, 5, 13, 1, slack=7)]
    batch = upload_batch(device, spans, work_of(device, recurrent_tokens=4), 5)
    rows = device.read(batch.rows)
    device.rewind(batch, upload(device, np.array([7, 2, 0], np.int32)), padded=True)
    assert device.read(batch.row_indices).tolist() == [1, 2, 3, 4, 306, 307]
    assert device.read(batch.recurrent_items)[["slot", "tokens", "kept"]].tolist() == [(1, 7, 2), (0, 8, 1)]
    assert np.array_equal(device.read(batch.rows), rows)


@pytest.mark.parametrize("use_decode", [True, False])
@pytest.mark.parametrize(("window", "wave"), [(None, 64), (66, 1), (3, 64)])
def test_attention_is_right_on_items_that_cover_a_page_too_many(use_decode, window, wave):
    ranges, shape = [(0, 1), (58, 62), (60, 68), (127, 128), (125, 128), (186, 190)], (6, 2, 64)
    device = open_device(EMULATED[0], sms=132, heads=6, kv_heads=2, head_size=64)
    work = {"use_decode": use_decode, "wave": wave, "prefill_wave": wave}
    check(device, ranges, *shape, drafts=True, window=window, rejected=7, **work)


@pytest.mark.exhaustive
@pytest.mark.parametrize("bits", [16, 4])
def test_so_is_latent_attention(bits):
    Latent(EMULATED[0], bits, 4).check([(60, 64), (127, 128), (122, 126)], drafts=True, rejected=5, wave=16)


@both
def test_hidden_states_go_to_their_pages_and_come_back(kind):
    device, values = open_device(kind), np.random.default_rng(0).normal(0, 1e5, (6, 2056)).astype(np.float32)
    tables = upload_tables(device, np.zeros((2, 1)), np.array([[1, 3], [2, 0]]))
    batch = padded_batch(device, [Span(1, 62, 66, 1), Span(0, 70, 72, 1)], device.attention_work, 2)
    values = np.vstack([values, np.full((len(batch.rows) - 6, 2056), np.nan, np.float32)])
    places, narrow = ([2, 2, 0, 0, 3, 3], [62, 63, 0, 1, 6, 7]), values[:6].astype(ml_dtypes.bfloat16)
    for sampled, taken in ((True, [3, 5]), (False, slice(6))):
        pool, wanted = device.zeros((4, 64, 2056), narrow.dtype), np.zeros((4, 64, 2056), narrow.dtype)
        device.hidden_states(batch, tables, upload(device, values), pool, storing=True, sampled=sampled)
        wanted[tuple(np.array(places)[:, taken])] = narrow[taken]
        assert np.array_equal(device.read(pool), wanted)
    out = device.zeros(values.shape, np.float32)
    device.hidden_states(batch, tables, out, pool, storing=False)
    assert np.array_equal(device.read(out)[:6], narrow) and not device.read(out)[6:].any()
