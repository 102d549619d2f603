"""The cuts of attention's contexts, and the room that buffers and graphs keep for them."""

from collections import defaultdict
from dataclasses import replace
from itertools import product
from operator import le
from random import Random

import pytest

from nybble.gpu.batch import AttentionWork, BatchWriter, ShapeWork
from nybble.gpu.spans import MAX_DRAFTS, VERIFY_ROWS, Span, pages_for
from nybble.gpu.splits import most_splits, split_contexts
from support.devices import open_device


def runs_of(pages, wave):
    """Each item's context, first_page, stop_page, splits_before, split and splits."""
    order, splits = split_contexts(pages, wave)
    cut = {index: fields for index, *fields in splits}
    return [(context, *cut.get(index, (0, pages[context], 0, 0, 1))) for index, context in enumerate(order)]


@pytest.mark.parametrize("wave", [1, 2, 7, 33, 264])
def test_runs_cover_each_page_once_and_their_partials_fit(wave):
    rng = Random(wave)
    for _ in range(150):
        longest = rng.choice([1, 3, 20, 2048])
        pages = tuple(rng.randint(rng.choice([1, longest]), longest) for _ in range(rng.randint(0, 70)))
        runs, by_context, partials = runs_of(pages, wave), defaultdict(list), []
        for context, first, stop, before, split, splits in runs:
            by_context[context].append((first, stop, split, splits))
            partials += [before + split] * (splits > 1)
        assert len(by_context) == len(pages) and len(runs) < len(pages) + wave
        assert sorted(partials) == list(range(len(partials))) and len(partials) <= most_splits(wave)
        for context, own in by_context.items():
            firsts, stops, numbers, counts = zip(*sorted(own), strict=True)
            assert (0, *stops) == (*firsts, pages[context]) and len(set(stops)) == len(own)
            assert sorted(numbers) == list(range(len(own))) and set(counts) == {len(own)}


def test_one_request_past_a_wave_is_spread_and_the_others_stay_whole():
    lengths = [stop - first for _, first, stop, *_ in runs_of((16,) * 34, 33)]
    assert lengths == [16] * 33 + [1] * 16


@pytest.mark.parametrize("requests", [1, 2, 4, 8, 16, 32])
def test_contexts_that_nearly_fill_a_wave_are_cut_evenly(requests):
    assert {stop - first for _, first, stop, *_ in runs_of((32,) * requests, 33)} == {requests}


def test_a_small_overrun_is_not_worth_a_merge():
    assert len(runs_of((16,) * 256, 33)) == 256


def test_every_candidate_fits_the_room_of_any_other():
    device = open_device("float16-forward", sms=132, heads=32, kv_heads=8, head_size=128)
    default = device.attention_work
    ((problem, works),) = device.tuning.candidates.items()
    waves = [(work.shapes[0].wave, work.shapes[0].prefill_wave) for work in works]
    assert waves == [(33, 33), (33, 16), (16, 33), (16, 16)]
    assert len({str(work) for work in works}) == 4 and default == works[0]
    spans = [Span(0, 9000, 9001, 1), Span(1, 30_000, 30_033, 1)]
    for work in works:
        device.tuning.prefer(problem, work)
        room = work.most(34, 2, 2, drafts=False)
        used, _ = BatchWriter(room, 512).write(spans, device.attention_work)
        assert room == default.most(34, 2, 2, drafts=False)
        assert (work.shapes[0].wave,) == used.decode_items <= room.decode_items
        assert (work.shapes[0].prefill_wave,) <= used.prefill_items <= room.prefill_items


def test_a_windowed_layer_splits_its_window_and_names_no_page_behind_it():
    """One long context among short ones would take nearly all the splits."""
    work, starts = ShapeWork(2, wave=16, prefill_wave=16, window=1024), (131_000, 2000, 3000, 5000)
    items = work.decode_items([(slot, Span(slot, at, at + 1, 0)) for slot, at in enumerate(starts)])
    assert max(stop - first for _, _, _, first, stop, *_ in items) == 5  # of 4 * 17 pages
    for slot, at in enumerate(starts):
        pages = sorted(page for item in items if item[1] == slot for page in range(*item[3:5]))
        assert pages == list(range((at - 1023) // 64, at // 64 + 1))
    items = work.prefill_items([(0, Span(0, 131_000, 131_100, 0))])
    for query, first, last in ((0, 131_000, 131_063), (128, 131_064, 131_099)):
        pages = sorted(page for item in items if item[4] == query for page in range(*item[5:7]))
        assert pages == list(range((first - 1023) // 64, last // 64 + 1))


def random_step(rng, rows, slots, drafts):
    spans, longest = [], rng.choice([1, 1, 9, 200, 8192])
    while rows and len(spans) < slots:
        verifies = drafts and rng.random() < 0.7
        length = rng.randint(1, min(rows, 1 + MAX_DRAFTS if verifies else longest))
        start = rng.randrange(rng.choice([1, 100, 5000, 1 << 20]))
        new_pages = (0,) * (pages_for(start + length) - pages_for(start))
        spans.append(Span(len(spans), start, start + length, 0, new_pages, (0,) * (length - 1) * verifies))
        rows -= length
    return spans


@pytest.mark.parametrize("group", [1, 3, 7, 16, 71])
def test_any_mix_of_spans_fits_the_room_for_its_rows(group):
    rng = Random(group)
    for rows, slots in [
        (8192, 4096),
        (8192, 1),
        *[(1, 1), (VERIFY_ROWS, 6), (VERIFY_ROWS, 64), (512, 3)] * 10,
    ]:
        own = ShapeWork(group, rng.choice([2, 33, 264]), prefill_wave=rng.choice([2, 33, 264]))
        work = AttentionWork(
            (own, replace(own, group=128, decode_queries=48, prefill_queries=64, window=300))
        )
        drafts = rows <= VERIFY_ROWS
        room = work.most(rows, slots, 0, drafts=drafts)
        writer = BatchWriter(room, 1 << 15)
        used, _ = writer.write(random_step(rng, rows, slots, drafts), work)
        assert all(map(le, used.decode_items + used.prefill_items, room.decode_items + room.prefill_items))
        batch = used.of(writer.views(writer.buffer))
        for items, wave in [
            *product(batch.decode_items, [own.wave]),
            *product(batch.prefill_items, [own.prefill_wave]),
        ]:
            partials = sorted((items["splits_before"] + items["split"])[items["splits"] > 1])
            assert partials == list(range(len(partials))) and len(partials) <= most_splits(wave)


def test_nothing_is_split_for_batch_invariance_or_on_the_cpu():
    spans = [Span(0, 9000, 9001, 1), Span(1, 30_000, 30_003, 1)]
    for device in (open_device("float16-forward", sms=132, batch_invariant=True), open_device("cpu")):
        work = device.attention_work
        used, _ = BatchWriter(work.most(4, 2, 2), 512).write(spans, work)
        assert sum(used.decode_items + used.prefill_items) == 2
