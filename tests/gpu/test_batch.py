"""The tables that a step has for recurrent states."""

from dataclasses import astuple, replace
from random import Random

import pytest

from nybble.gpu.batch import CHUNK_TOKENS, AttentionWork, BatchWriter, ShapeWork
from nybble.gpu.spans import MAX_DRAFTS, VERIFY_ROWS, Span

WORK = AttentionWork((ShapeWork(group=6, wave=33),), recurrent_tokens=CHUNK_TOKENS)


def written(spans, work=WORK, rows=512, slots=8, drafts=True):
    writer = BatchWriter(work.most(rows, slots, rows, drafts=drafts), 64)
    used, _ = writer.write(spans, work)
    return used, used.of(writer.views(writer.buffer))


def test_each_span_says_where_its_state_comes_from_and_goes():
    spans = [
        Span(3, 9, 14, 3, drafts=(1, 2)),
        Span(1, 60, 130, 0, restore=9, snapshot=8, snapshot_at=128),
        Span(0, 0, 32, 1),
    ]
    _, batch = written(spans)
    assert batch.recurrent_items.tolist() == [(0, 9, 5, 3, 3, 3, -1, 0), (75, 0, 32, 32, -1, 0, -1, 0)]
    assert batch.chunked_items.tolist() == [(5, 60, 70, 70, 9, 1, 8, 68)]
    assert batch.chunks.tolist() == [(0, 0, 4), (0, 4, 32), (0, 36, 32), (0, 68, 2)]


def test_recomputed_rows_stay_on_the_decode_kernels_and_graphs():
    longest = Span(0, 60, 75, 1 + MAX_DRAFTS, drafts=(0,) * MAX_DRAFTS)
    used, batch = written([longest, Span(1, 7, 15, 1), Span(2, 5, 6, 1)])
    assert not used.mixed and set(batch.decode_items[0]["tokens"]) == {15, 8, 1}
    graph = WORK.most(VERIFY_ROWS, 8, 0).without_prefill()
    assert graph.chunks and not len(graph.of(written([Span(0, 0, 99, 1)])[1]).chunks)


def test_without_speculation_a_short_prompt_is_a_prefill():
    used, _ = written([Span(0, 0, 8, 1)], drafts=False)
    assert used.mixed and used.decode_items == (0,)


def test_other_models_have_no_such_tables():
    work = replace(WORK, recurrent_tokens=0)
    used, _ = written([Span(0, 0, 8, 1), Span(1, 0, 40, 1)], work)
    for extent in (used, work.most(512, 8, 8)):
        assert extent.recurrent_items == extent.chunked_items == extent.chunks == 0
    assert used.decode_items == (0,)


@pytest.mark.parametrize("group", [1, 6, 16])
def test_any_step_fits_the_room_for_its_rows(group):
    rng, work = Random(group), WORK.with_waves(group=group)
    for _ in range(200):
        slots, lengths = rng.randint(1, 8), rng.choice([(1, 8, 15), (33, 34), (1, 15, 32, 66, 200)])
        starts = [rng.choice([0, 31, 63, 500]) for _ in range(slots)]
        spans = [Span(slot, start, start + rng.choice(lengths), 1) for slot, start in enumerate(starts)]
        used, batch = written(spans, work, rows=2048, slots=slots)
        room = work.most(used.rows, slots, slots)
        assert all(need <= most for need, most in zip(astuple(used), astuple(room), strict=True))
        assert batch.recurrent_items["tokens"].sum() + batch.chunks["tokens"].sum() == used.rows
