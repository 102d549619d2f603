"""Random traffic on small pools, against a device that notices every page or state used wrongly."""

import random
from array import array
from collections import Counter, defaultdict
from dataclasses import replace

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nybble.gpu.sampling import Sampling
from nybble.gpu.spans import PAGE_TOKENS, DrafterCosts, Limits, pages_for
from nybble.server.engine.ipc.messages import Generate, PackedPrompt
from nybble.server.engine.loop import StepLoop
from support.fake_runner import END, PIECES, POISON, VOCAB, FakeRunner, make_tile, solo

# Prompts are strung from a few blocks, so equal pages turn up after both equal and different beginnings.
BLOCKS = [random.Random(block).choices(range(VOCAB), k=PAGE_TOKENS) for block in range(2)]
NEAR_PAGE_ENDS = [1, 2, 20, 55, 60, 62, 63, 64, 65, 66, 120, 126, 127, 128, 129, 190, 192, 193]
WINDOWS = [1, 2, 24, 64, 65, 66, 128, 129, 200, 300]

GRAMMAR = "start: /[a-c]{3}([d-f][a-b]){1,40}/"


def spell(answer):
    """What GRAMMAR allows next, if END is the stop id."""
    if len(answer) < 3 or len(answer) % 2 == 0:
        return [0, 1, 2] if len(answer) < 3 else [0, 1]
    return [] if len(answer) == 83 else [3, 4, 5] + [END] * (len(answer) > 3)


def alone(request, choice):
    """A choice as a request of its own."""
    more = [(array("i", each.ids).tolist(), each.max_tokens) for each in request.more_prompts]
    prompt, max_tokens = [(request.prompt, request.max_tokens), *more][choice // request.n]
    scored = request.score_prompt and not choice % request.n
    fields = {"max_tokens": max_tokens, "sampling": request.sampling_of(choice), "score_prompt": scored}
    return msgspec.structs.replace(request, prompt=prompt, **fields)


def owed(request, limits):
    return solo(request, limits.session_len, spell if request.grammar else None)


def make_traffic(rng, roomy, recurrent=False, window=0):
    """Limits, and what happens before each step. A `roomy` pool holds every request at once.

    With `recurrent` states, sessions may be longer, and prompts may begin alike for long enough to branch.
    So they may with a `window`, whose pool may have no room beside one.
    """
    slots = rng.choice([1, 2, 3, 4, 6, 8])
    long = recurrent or window
    session_pages = rng.choice([3, 8, 10, 12]) if long else rng.randint(2, 5)
    limits = Limits(
        slots=slots,
        session_len=session_pages * PAGE_TOKENS - rng.choice([0, 0, 1, 20]),
        pages=session_pages * slots if roomy else session_pages + rng.choice([0, 0, 1, 2]),
        step_tokens=slots + rng.choice([0, 7, 60, 64, 130, 500]),
        step_samples=slots + rng.choice([0, 3, 50, 500]),
        drafts=rng.choice([0, 7]),
        mixed_tokens=rng.choice([0, slots, slots + 60]),
    )
    if recurrent:
        limits = replace(limits, recurrent=True, snapshots=rng.choice([0, 1, 2, 3, 3, 5, 30]))
        limits = replace(limits, step_tokens=limits.step_tokens + rng.choice([0, 400, 400]))
    if window:
        least = min(pages_for(window - 1) + 1, session_pages)
        spare = session_pages * slots if roomy else rng.choice([0, 0, 1, 2, 5, 20])
        limits = replace(limits, window=window, window_pages=least + spare)
        limits = replace(limits, pages=limits.pages * rng.choice([1, 4]))
        limits = replace(limits, step_tokens=limits.step_tokens + rng.choice([0, 0, 400]))
    requests, events, step = [], defaultdict(list), 0
    for id in range(rng.randint(2, 10)):
        prompt = [token for _ in range(4) for token in rng.choice(BLOCKS)][: rng.choice(NEAR_PAGE_ENDS)]
        if long and rng.random() < 0.7:  # more of the same text than any before, and often after them
            prompt = BLOCKS[0] * rng.choice([id + 1, 4]) + prompt[: rng.choice([40, 40, 200])]
            step += rng.choice([0, 30])
        if requests and rng.random() < 0.3:  # the next turn of a conversation
            earlier = rng.choice(requests)
            prompt = earlier.prompt + [token.id for token in owed(earlier, limits)[1]] + [3]
        prompt = prompt[: limits.session_len]
        if rng.random() < 0.08:
            prompt[rng.randrange(len(prompt))] = POISON
        score_prompt = rng.random() < 0.3
        request = Generate(
            id,
            prompt,
            max_tokens=rng.choice([0 if score_prompt else 1, 1, 2, 3, 12, 12, 70, 140, 140]),
            sampling=Sampling(seed=id, top_k=rng.choice([0, 4, 30]), top_logprobs=rng.choice([0, 0, 0, 2])),
            stop_ids=frozenset(rng.sample(range(VOCAB), rng.choice([0, 0, 0, 1, 10]))),
            score_prompt=score_prompt,
            min_tokens=rng.choice([0, 0, 9]),
        )
        if rng.random() < 0.15:
            request = msgspec.structs.replace(
                request, grammar=GRAMMAR, stop_ids=frozenset([END]), min_tokens=0
            )
        if rng.random() < 0.2:  # from few places and images, so that equal ones meet
            places = sorted(rng.sample([(0, 9), (9, 40), (50, 70), (70, 128), (130, 190)], 3))
            tiles = [make_tile(*at, rng.choice([b"cat", b"dog"])) for at in places if at[1] <= len(prompt)]
            request = msgspec.structs.replace(request, tiles=tuple(tiles))
        elif requests and rng.random() < 0.2:
            others = [PackedPrompt(array("i", each.prompt).tobytes(), 3) for each in requests[-2:]]
            request = msgspec.structs.replace(request, more_prompts=tuple(others))
        whose = {"caller": rng.choice([b"", b"", b"a", b"b"]), "priority": rng.choice([0, 0, 0, -1, 1])}
        whose |= {"caller": b""} if long and id % 4 else {}
        request = msgspec.structs.replace(request, n=rng.choice([1, 1, 1, 2, 5]), **whose)
        requests.append(request)
        step += rng.choice([0, 0, 0, 0, 1, 2, 30])
        events[step].append(request)
        if rng.random() < 0.25:
            events[step + rng.choice([0, 1, 2, 3, 10, 70])].append((id, rng.choice([None, None, 0, 1])))
    return limits, requests, events


def play(limits, events, prefix_cache=True):
    """Run to the end. Returns each choice's outputs with their step numbers, and who was cancelled."""
    runner = FakeRunner(limits)
    loop = StepLoop(runner, pieces=PIECES, prefix_cache=prefix_cache)
    outputs, cancelled = defaultdict(list), set()
    step = idle = 0
    while loop.busy or step <= max(events):
        for event in events.get(step, ()):
            if isinstance(event, Generate):
                loop.add(event)
            else:
                loop.cancel(*event)
                cancelled.add(event)
        for _, compiled in loop._matchers.compiling.values():  # so that a seed always plays the same way
            compiled.result()
        submitted = len(runner.steps)
        for output in loop.step():
            assert not {(output.id, None), (output.id, output.choice)} & cancelled
            outputs[output.id, output.choice].append((step, output))
            if output.error:  # which ends the other choices too
                cancelled.add((output.id, None))
        idle = idle + 1 if loop.busy and len(runner.steps) == submitted else 0
        assert idle < 2, "the device is idle while there is work"
        step += 1
        assert step < 20_000, "a livelock"
    assert not runner.pending
    return runner, loop, outputs, cancelled


@settings(max_examples=350)
@given(st.integers(0, 2**32))
def test_every_request_gets_its_solo_output_and_nothing_leaks(seed):
    check_outputs_and_leaks(*make_traffic(random.Random(seed), roomy=False))


@settings(max_examples=15)
@given(st.integers(0, 2**32))
def test_so_it_does_with_recurrent_states(seed):
    limits, requests, events = make_traffic(random.Random(seed), roomy=False, recurrent=True)
    pool = check_outputs_and_leaks(limits, requests, events)._scheduler.kv.snapshots
    assert sorted([*pool._unused, *pool._hash_of]) == [limits.slots + n for n in range(limits.snapshots)]
    assert {entry: digest for digest, entry in pool._entry_of.items()} == pool._hash_of
    assert pool._rolling | pool._shared | set(pool._superseded) <= set(pool._hash_of)
    assert all(choice.request.id < 0 for choice in pool._running)


@pytest.mark.exhaustive
def test_so_it_does_with_recurrent_states_in_much_more_traffic():
    for seed in range(500):
        test_so_it_does_with_recurrent_states.hypothesis.inner_test(seed)


def traffic_with_a_window(seed):
    return make_traffic(random.Random(seed), roomy=False, window=WINDOWS[seed % len(WINDOWS)])


def test_so_it_does_with_sliding_windows_and_the_traffic_reaches_their_hard_cases(seeds=range(40)):
    seen = Counter()
    for seed in seeds:
        limits, requests, events = traffic_with_a_window(seed)
        loop = check_outputs_and_leaks(limits, requests, events)
        assert all(choice.request.id < 0 for choice in loop._scheduler.kv._windows._running)
        spans = [span for step in loop._runner.steps for span in step]
        seen["outgrew the pool"] += any(span.stop > limits.window_pages * PAGE_TOKENS for span in spans)
        seen["preempted for a window"] += loop.preemptions > 0 and limits.pages > 4 * limits.window_pages
        seen["hit past a window"] += loop._runner.longest_hit > limits.pages_behind > 0
        seen["drafted into a page"] += any(span.drafts and span.new_window_pages for span in spans)
    assert min(seen.values()) >= 2, seen


@pytest.mark.exhaustive
def test_so_it_does_with_sliding_windows_in_much_more_traffic():
    test_so_it_does_with_sliding_windows_and_the_traffic_reaches_their_hard_cases(range(40, 1000))


def test_so_it_does_with_windows_and_longrope_and_with_no_prefix_cache(seeds=range(12)):
    crossed = 0
    for seed in seeds:
        limits, requests, events = traffic_with_a_window(seed)
        trained, caches = random.Random(seed).choice([64, 66, 128, 130, 300, 320]), seed % 3 > 0
        limits = replace(limits, short_prompt=trained, longrope=True)
        loop = check_outputs_and_leaks(limits, requests, events, caches)
        assert caches or not loop._runner.longest_hit
        crossed += any(len(each.prompt) <= trained < loop._runner.reach[each.id] for each in requests)
    assert crossed >= 2


def test_so_it_does_where_images_take_several_steps_to_encode(monkeypatch):
    monkeypatch.setattr("nybble.server.engine.chunks.TILE_TOKENS", 8)
    traffic = (make_traffic(random.Random(seed), roomy=False, recurrent=seed % 2) for seed in range(30))
    assert sum(bool(check_outputs_and_leaks(*each)._runner.encoded_ahead) for each in traffic) >= 3
    with_images = (it for it in map(traffic_with_a_window, range(60)) if any(each.tiles for each in it[1]))
    assert any(check_outputs_and_leaks(*each)._runner.encoded_ahead for each in with_images)


def with_adapters(rng, limits, requests, events):
    """The same traffic, over the base and more adapters than may have a slot."""
    limits = replace(limits, adapters=4, adapter_slots=rng.choice([1, 1, 2, 2, 3]))
    requests = [msgspec.structs.replace(each, adapter=rng.choice([None, 0, 1, 2, 3])) for each in requests]
    for each in events.values():
        each[:] = [requests[event.id] if isinstance(event, Generate) else event for event in each]
    return limits, requests, events


def test_so_it_does_with_adapters_and_the_traffic_reaches_their_hard_cases(seeds=range(32)):
    seen = Counter()
    for seed in seeds:
        rng, kind = random.Random(seed), [{}, {}, {"recurrent": True}, {"window": 100}][seed % 4]
        limits, requests, events = with_adapters(rng, *make_traffic(rng, roomy=seed % 3 == 0, **kind))
        loop = check_outputs_and_leaks(limits, requests, events)
        slots = loop._scheduler._queue.adapters
        assert not (slots._claims or slots._running)
        assert sorted(slots._slot_of.values()) == list(range(limits.adapter_slots))
        seen["swapped one back in"] += loop.stats.adapter_swaps > limits.adapters
        seen["swapped and preempted"] += loop.stats.adapter_swaps > 0 < loop.preemptions
        seen["swapped and hit"] += loop.stats.adapter_swaps > 0 < loop.stats.cache_hits
        seen["swapped and drafted"] += loop.stats.adapter_swaps > 0 < loop.stats.accepted
    assert min(seen.values()) >= 2, seen


@pytest.mark.exhaustive
def test_so_it_does_with_adapters_in_much_more_traffic():
    test_so_it_does_with_adapters_and_the_traffic_reaches_their_hard_cases(range(32, 1000))


def test_so_it_does_with_a_draft_model_or_layer_whose_every_cell_is_right(seeds=(*range(12), 26, 34)):
    seen = Counter()
    for seed in seeds:
        kind = [{}, {"recurrent": True}, {"window": WINDOWS[seed // 6 % len(WINDOWS)]}][seed % 3]
        limits, requests, events = make_traffic(random.Random(seed), roomy=False, **kind)
        limits = replace(limits, drafts=[3, 7, 1, 7][seed // 6 % 4], drafter=DrafterCosts(seed % 2 == 1))
        limits = replace(limits, recurrent_drafter=seed % 4 == 2)
        if seed % 5 == 0 and not limits.recurrent:
            limits = replace(limits, short_prompt=130, longrope=True)
        if seed % 4 < 2:
            limits, requests, events = with_adapters(random.Random(seed), limits, requests, events)
        loop = check_outputs_and_leaks(limits, requests, events)
        runner = loop._runner
        seen["swapped adapters"] += loop.stats.adapter_swaps > 0 < loop.stats.accepted
        seen["guessed"] += 0 < loop.stats.accepted < loop.stats.drafted
        seen["preempted"] += loop.preemptions > 0 and loop.stats.accepted > 0
        seen["caught up"] += any(not spans[0].samples for spans in runner.drafter.passes)
        seen["slack beside a prefill"] += any(
            any(it.slack for it in step) and any(it.start == 0 for it in step) for step in runner.steps
        )
    assert min(seen.values()) >= 2, seen


@pytest.mark.exhaustive
def test_so_it_does_with_a_drafter_in_much_more_traffic():
    test_so_it_does_with_a_draft_model_or_layer_whose_every_cell_is_right(range(12, 600))


def check_outputs_and_leaks(limits, requests, events, prefix_cache=True):
    runner, loop, outputs, cancelled = play(limits, events, prefix_cache)

    for choice, request in ((n, alone(each, n)) for each in requests for n in range(each.choices)):
        owed_scores, owed_answer, owed_finish = owed(request, limits)
        got = [output for _, output in outputs[request.id, choice]]
        scores = [token for output in got for token in output.prompt_tokens]
        answer = [token for output in got for token in output.tokens]
        finish = got[-1].finish if got else None
        assert all(output.finish is None for output in got[:-1])
        assert finish == owed_finish or (
            finish is None and {(request.id, None), (request.id, choice)} & cancelled
        )
        if finish in ("stop", "length"):
            assert (scores, answer) == (owed_scores, owed_answer)
        else:
            assert (scores, answer) == (owed_scores[: len(scores)], owed_answer[: len(answer)])
        assert runner.reach[request.sampling.seed] < len(request.prompt) + request.max_tokens
        assert len({output.cached_tokens for output in got}) <= 1
        assert all(output.cached_tokens < len(request.prompt) for output in got)

    assert loop.free_pages == limits.pages
    assert (loop.stats.running, loop.stats.waiting, loop.stats.kv_usage) == (0, 0, 0)
    assert not (loop._matchers.active or loop._arrivals or loop._queue_seconds or loop._cancelled_early)
    queue = loop._scheduler._queue
    assert not (queue.running or queue._queues or queue._loads), "something is kept for a caller who has gone"
    for before, ahead in zip(runner.steps, runner.ahead[1:], strict=False):
        assert limits.drafter or not (ahead and any(span.drafts for span in before))
    for id in range(limits.slots + 1):
        loop.add(Generate(-1 - id, [0], max_tokens=1))
    loop.step()
    assert len(runner.steps[-1]) == min(limits.slots, limits.pages, limits.window_pages or 99), (
        "a slot was lost or freed twice"
    )
    return loop


@settings(max_examples=100)
@given(st.integers(0, 2**32), st.sampled_from([{}, {"recurrent": True}, {"window": 100}]))
def test_with_room_in_the_pool_and_no_rival_a_stream_gets_a_token_every_step(seed, kind):
    limits, _, events = make_traffic(random.Random(seed), roomy=True, **kind)
    plain = {"caller": b"", "n": 1, "more_prompts": ()}
    for each in events.values():
        each[:] = [msgspec.structs.replace(e, **plain) if isinstance(e, Generate) else e for e in each]
    _, loop, outputs, _ = play(limits, events)
    assert loop.preemptions == 0
    for got in outputs.values():
        steps = [step for step, output in got if output.tokens]
        assert not steps or steps == list(range(steps[0], steps[-1] + 1))


@settings(max_examples=12)
@given(st.integers(0, 2**32), st.sampled_from([{}, {"recurrent": True}, {"window": 100}]))
def test_nothing_starves_under_an_endless_stream_of_others(seed, kind):
    check_progress(seed, kind)


@pytest.mark.parametrize("seeds", [range(3), pytest.param(range(3, 60), marks=pytest.mark.exhaustive)])
def test_nothing_starves_when_the_others_keep_the_adapter_slots_busy(seeds):
    for seed in seeds:
        check_progress(seed, {}, adapted=True)


def check_progress(seed, kind, adapted=False):
    """The others are more urgent, of the same caller and of new ones, and always too many for the slots."""
    rng = random.Random(seed)
    traffic = make_traffic(rng, roomy=False, **kind)
    limits, requests, _ = with_adapters(rng, *traffic) if adapted else traffic
    loop = StepLoop(FakeRunner(limits), pieces=PIECES)
    left = set()
    for request in requests[:3]:
        loop.add(msgspec.structs.replace(request, max_tokens=min(request.max_tokens, 12), grammar=None))
        left.add(request.id)
    for id in range(100, 30_000):
        if loop.stats.waiting < 50:
            whose = {"caller": rng.choice([b"", b"a", b"b", b"%d" % id]), "priority": -id}
            whose |= {"adapter": rng.choice([None, 0, 0, 0, 1])} if adapted else {}
            loop.add(Generate(id, [id % VOCAB] * rng.choice([1, 62]), 4, n=rng.choice([1, 3]), **whose))
        loop.step()
        if not any(each in loop._scheduler for each in left):
            return
    raise AssertionError("a request starved")


def test_the_traffic_reaches_the_hard_cases():
    preempted = hit = failed = guessed = 0
    for seed in range(60):
        limits, _, events = make_traffic(random.Random(seed), roomy=False)
        _, loop, outputs, _ = play(limits, events)
        last = [got[-1][1] for got in outputs.values()]
        preempted += loop.preemptions > 0
        hit += any(output.cached_tokens for output in last)
        failed += any(output.error for output in last)
        guessed += 0 < loop.stats.accepted < loop.stats.drafted
    assert min(preempted, hit, failed, guessed) >= 10


def test_the_traffic_reaches_the_hard_cases_of_recurrent_states():
    seen = Counter()
    for seed in range(16):
        limits, _, events = make_traffic(random.Random(seed), roomy=False, recurrent=True)
        runner, loop, _, _ = play(limits, events)
        spans = [span for step in runner.steps for span in step]
        taken = [span.snapshot for span in spans if span.snapshot >= 0]
        seen["preempted"] += loop.preemptions > 0
        seen["restored"] += any(span.restore >= 0 for span in spans)
        seen["restored and taken"] += any(min(span.restore, span.snapshot) >= 0 for span in spans)
        seen["branched"] += any(span.snapshot_at == span.stop > span.start + 1 for span in spans)
        seen["evicted"] += len(taken) > limits.snapshots
        seen["recomputed"] += any(span.drafts and span.stop - span.start > span.samples for span in spans)
    assert min(seen.values()) >= 2, seen
