"""Who runs when LoRA adapters outnumber their slots."""

from itertools import count

import pytest

from nybble.gpu.spans import PAGE_TOKENS, Limits
from nybble.server.engine.adapter_slots import WIDENING
from nybble.server.engine.ipc.messages import Generate
from nybble.server.engine.loop import StepLoop
from support.fake_runner import FakeRunner


class Traffic:
    def __init__(self, adapter_slots, batch=8):
        self.runner = FakeRunner(Limits(batch, 1024, 256, 256, 64, adapters=5, adapter_slots=adapter_slots))
        self.loop, self._ids, self.begun, self.ended = StepLoop(self.runner), count(), {}, {}

    def add(self, adapter, tokens, prompt=(1, 2), **more):
        self.loop.add(Generate(id := next(self._ids), list(prompt), tokens, adapter=adapter, **more))
        return id

    def run(self, steps=None):
        for _ in range(steps or 10_000):
            for output in self.loop.step():
                self.begun.setdefault(output.id, self.loop.steps)
                if output.finish:
                    self.ended[output.id] = output
            if not self.loop.busy:
                return


def test_the_least_recently_used_adapter_makes_room():
    traffic = Traffic(3)
    for adapter in (2, 0, 1, 2, 3, 4):
        traffic.add(adapter, 1)
        traffic.run()
    assert traffic.runner.resident == {0: 3, 1: 4, 2: 2}
    assert traffic.loop.stats.adapter_swaps == 2


def test_an_adapter_that_the_engine_lacks_is_an_error():
    traffic = Traffic(2)
    ids = [traffic.add(adapter, 1) for adapter in (5, -1)]
    traffic.run()
    assert all("there is no adapter" in traffic.ended[id].error for id in ids)


def test_the_prefix_cache_is_shared_within_an_adapter_and_outlasts_its_slot():
    traffic, hits = Traffic(1), []
    for adapter in (None, 0, 1, 0, None):
        id = traffic.add(adapter, 1, [3] * (PAGE_TOKENS + 1))
        traffic.run()
        hits.append(traffic.ended[id].cached_tokens)
    assert hits == [0, 0, 0, PAGE_TOKENS, PAGE_TOKENS]


def test_others_pass_a_request_that_waits_for_a_slot_but_not_into_the_slot_that_drains():
    traffic = Traffic(2)
    for adapter, tokens in ((0, 20), (1, 90), (1, 90)):
        traffic.add(adapter, tokens)
    waiting = traffic.add(2, 5)
    traffic.run(2)
    base, other, draining = traffic.add(None, 90), traffic.add(1, 90), traffic.add(0, 90)
    traffic.run()
    assert traffic.begun[base] == traffic.begun[other] == 3
    assert 20 < traffic.begun[waiting] < 23 < traffic.begun[draining]


def test_a_backlog_is_served_in_batches_of_one_adapter_and_not_a_swap_for_each():
    traffic = Traffic(1)
    ids = [traffic.add(index % 2, 10) for index in range(64)]
    traffic.run()
    assert len(traffic.ended) == 64 and traffic.loop.stats.adapter_swaps <= 8
    assert traffic.begun[ids[1]] < 25, "the second adapter waited for the whole of the first's backlog"


def test_a_long_answer_in_the_emptiest_slot_does_not_hold_a_claim_up():
    traffic = Traffic(2)
    long = traffic.add(0, 1000)
    for step in range(WIDENING + 20):
        traffic.add(1, 4)
        if step == 5:
            waiting = traffic.add(2, 1)
        traffic.run(1)
    assert waiting in traffic.ended and long not in traffic.ended


def test_a_cancelled_claim_stops_the_draining():
    traffic = Traffic(1)
    traffic.add(0, 90)
    waiting = traffic.add(1, 1)
    traffic.run(2)
    later = traffic.add(0, 1)
    traffic.run(5)
    assert later not in traffic.begun
    traffic.loop.cancel(waiting)
    traffic.run(3)
    assert later in traffic.ended


def test_a_caller_with_a_backlog_of_adapters_does_not_keep_another_waiting():
    traffic = Traffic(1, batch=2)
    for index in range(40):
        traffic.add(index % 4, 5, caller=b"a")
    traffic.run(2)
    other = traffic.add(4, 1, caller=b"b")
    traffic.run()
    assert traffic.begun[other] < 25 and max(traffic.begun.values()) > 90


@pytest.mark.parametrize(("caller", "preempts"), [(b"b", True), (b"a", False)])
def test_a_caller_that_runs_nothing_takes_a_slot_from_one_that_holds_them_all(caller, preempts):
    traffic = Traffic(2)
    for adapter in (0, 1, 1):
        traffic.add(adapter, 200, caller=b"a")
    traffic.run(3)
    late = traffic.add(2, 5, caller=caller)
    traffic.run()
    assert traffic.loop.preemptions == 2 * preempts  # the oldest is spared, though it is alone in its slot
    assert (traffic.begun[late] < 7) == preempts and len(traffic.ended) == 4
