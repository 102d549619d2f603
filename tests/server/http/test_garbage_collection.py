"""When the front collects its garbage, counted in ticks of a clock that the test turns."""

import asyncio
from types import SimpleNamespace

import pytest

from nybble.server.http import garbage_collection
from nybble.server.http.admission import Admission


@pytest.mark.parametrize(
    ("requests", "one_stays", "wanted"),
    [
        ([0, 0, 3, 1, 0, 0, 0, 1, 0], False, [4, 8]),
        ([3, 0, 0, garbage_collection.BUSY_REQUESTS - 4, 1, 0, 1], True, [4]),
    ],
    ids=["once whenever it goes idle", "and seldom while it is busy"],
)
async def test_it_collects(monkeypatch, requests, one_stays, wanted):
    queue, ticks, collected = Admission(), [], []
    if one_stays:
        queue.enter(1)

    async def tick(seconds):
        if len(ticks) == len(requests):
            raise asyncio.CancelledError
        for _ in range(requests[len(ticks)]):
            queue.leave(queue.enter(1))
        ticks.append(seconds)

    monkeypatch.setattr(garbage_collection, "asyncio", SimpleNamespace(sleep=tick))
    monkeypatch.setattr(
        garbage_collection, "gc", SimpleNamespace(collect=lambda: collected.append(len(ticks) - 1))
    )
    with pytest.raises(asyncio.CancelledError):
        await garbage_collection.collect_garbage(queue)
    assert collected == wanted
