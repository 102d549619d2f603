"""The semaphore and the pacer that callers share."""

import asyncio

from nybble.server.fair_semaphore import FairSemaphore
from nybble.server.pacer import PASS_MICROSECONDS, Pacer


async def test_callers_take_turns_and_a_cancelled_waiter_loses_no_place():
    turns, order = FairSemaphore(1), []

    async def use(name):
        async with turns.acquire(name[:1].encode()):
            order.append(name)

    async with turns.acquire(b"a"):
        tasks = [asyncio.create_task(use(name)) for name in ("a0", "a1", "a2", "a3", "b0", "b1", "b2")]
        await asyncio.sleep(0)
        tasks[5].cancel()
    tasks[0].cancel()  # it has just been given the place
    await asyncio.wait(tasks, timeout=60)
    assert order == ["b0", "a1", "b2", "a2", "a3"]


async def test_a_pass_spends_its_budget_by_turns_and_repays_a_debt():
    pacer, done, passes = Pacer(), [], []

    async def work(name, share):
        await pacer.spend(name.encode(), int(share * PASS_MICROSECONDS))
        done.append(name)

    asked = [("a", 0.5)] * 6 + [("b", 0.5), ("c", 2.5)]
    tasks = asyncio.gather(*(work(*each) for each in asked))
    while not tasks.done():
        await asyncio.sleep(0)
        passes.append("".join(done))
        done.clear()
    assert [each for each in passes if each] == ["aa", "ab", "c", "a", "aa"]
    assert passes[passes.index("c") + 1] == ""
