"""What the scheduler decides in named situations."""

import random

import pytest

from nybble.gpu.spans import Limits
from nybble.server.engine.ipc.messages import Generate
from nybble.server.engine.loop import StepLoop
from support.draining import drain
from support.fake_runner import POISON, VOCAB, FakeRunner, make_tile, solo

SESSION_LEN = 512


def start(slots=4, pages=32, step_tokens=100, step_samples=10, **more):
    runner = FakeRunner(Limits(slots, SESSION_LEN, pages, step_tokens, step_samples, **more))
    return runner, StepLoop(runner)


def text(seed, length):
    return random.Random(seed).choices(range(VOCAB), k=length)


def run(loop, *requests):
    """Run until the loop is idle, and check these requests' answers. Returns everyone's outputs."""
    outputs = drain(loop, *requests)
    for request in requests:
        got = outputs[request.id]
        scores = [token for output in got for token in output.prompt_tokens]
        answer = [token for output in got for token in output.tokens]
        assert (scores, answer, got[-1].finish) == solo(request, SESSION_LEN)
    return outputs


def cached(loop, prompt):
    return run(loop, Generate(99, prompt, 1))[99][-1].cached_tokens


def shapes(step):
    return [(span.start, span.stop, span.samples) for span in step]


def test_a_step_is_submitted_before_the_one_ahead_of_it_is_read():
    runner, loop = start()
    loop.add(Generate(0, text(0, 5), 9))
    assert loop.step() == []
    assert len(loop.step()) == 1
    assert [shapes(step) for step in runner.steps] == [[(0, 5, 1)], [(5, 6, 1)]]
    assert len(runner.pending) == 1


def test_a_long_prompt_gets_what_the_decodes_leave():
    runner, loop = start()
    run(loop, Generate(0, text(0, 5), 5), Generate(1, text(1, 250), 2))
    assert [shapes(step) for step in runner.steps] == [
        [(0, 5, 1), (0, 95, 0)],
        [(5, 6, 1), (95, 194, 0)],
        [(6, 7, 1), (194, 250, 1)],
        [(7, 8, 1), (250, 251, 1)],
        [(8, 9, 1)],
    ]


def test_only_a_step_with_no_decodes_gets_the_larger_budget():
    runner, loop = start(step_tokens=150, mixed_tokens=20)
    run(loop, Generate(0, text(0, 5), 3), Generate(1, text(1, 380), 1))
    assert [shapes(step) for step in runner.steps] == [
        [(0, 5, 1), (0, 145, 0)],
        [(5, 6, 1), (145, 164, 0)],
        [(6, 7, 1), (164, 183, 0)],
        [(183, 333, 0)],
        [(333, 380, 1)],
    ]


def test_short_prompts_go_ahead_of_a_long_one_with_at_most_half_of_each_step():
    runner, loop = start()
    run(loop, Generate(0, text(0, 400), 1), *(Generate(id, text(id, 30), 1) for id in (1, 2)))
    assert [shapes(step) for step in runner.steps] == [
        [(0, 100, 0)],
        [(0, 30, 1), (100, 170, 0)],
        [(0, 30, 1), (170, 240, 0)],
        [(240, 340, 0)],
        [(340, 400, 1)],
    ]


@pytest.mark.parametrize(
    ("more", "beside"),
    [
        ({"score_prompt": True}, (10, 19, 9)),
        ({"tiles": tuple(make_tile(at, at + 10, bytes([at])) for at in (0, 10, 20))}, (10, 20, 0)),
    ],
    ids=["samples", "tiles"],
)
def test_a_short_prompt_goes_ahead_of_one_that_is_long_for_another_reason_than_its_tokens(more, beside):
    runner, loop = start()
    run(loop, Generate(0, text(0, 90), 1, **more), Generate(1, text(1, 30), 1))
    assert shapes(runner.steps[1]) == [(0, 30, 1), beside]


def test_a_tile_in_which_a_hit_ends_counts_among_those_of_the_step():
    runner, loop = start(step_tokens=512)
    requests = [Generate(id, text(0, 80), 1, tiles=(make_tile(2, 70, bytes([id])),)) for id in range(4)]
    run(loop, *requests)
    runner.steps.clear()
    run(loop, *requests)
    assert [shapes(step) for step in runner.steps] == [[(64, 80, 1)] * 2] * 2


def test_a_step_encodes_only_its_share_of_tiles():
    runner, loop = start(step_tokens=512)
    tiles = tuple(make_tile(at, at + 8, bytes([at])) for at in range(2, 52, 10))
    run(loop, Generate(0, text(0, 60), 1, tiles=tiles), Generate(1, text(1, 12), 1, tiles=tiles[:1]))
    assert [shapes(step) for step in runner.steps] == [[(0, 22, 0)], [(22, 42, 0)], [(42, 60, 1), (0, 12, 1)]]


@pytest.mark.parametrize("streams", [0, 1])
def test_a_large_image_is_encoded_over_several_steps_only_if_a_stream_would_wait(streams, monkeypatch):
    monkeypatch.setattr("nybble.server.engine.chunks.TILE_TOKENS", 32)
    runner, loop = start(step_tokens=64)
    image = Generate(1, text(1, 140), 1, tiles=(make_tile(10, 138, b"cat"),))  # it costs 8, and a step has 2
    run(loop, *[Generate(0, text(0, 5), 20)][:streams], image)
    assert runner.encoded_ahead == [(1, 0.25), (2, 0.5), (3, 0.75)] * streams
    assert [len(step) for step in runner.steps[:5]] == ([2, 1, 1, 1, 2] if streams else [1] * 4)


@pytest.mark.parametrize("streams", [0, 1])
def test_a_prompt_that_stops_before_a_large_image_is_not_overtaken(streams, monkeypatch):
    monkeypatch.setattr("nybble.server.engine.chunks.TILE_TOKENS", 32)
    runner, loop = start(step_tokens=64)
    images = [Generate(id, text(id, 140), 1, tiles=(make_tile(id, 138, b"cat"),)) for id in (7, 8, 9)]
    run(loop, *[Generate(0, text(0, 5), 20)][:streams], *images)
    starts = [span.start for step in runner.steps for span in step if span.stop - span.start > 5]
    assert [start for start in starts if start < 10] == [0, 7, 0, 8, 0, 9]


def test_a_hit_needs_the_same_image_in_the_same_place():
    _, loop = start()

    def hit(*tile):
        request = Generate(0, text(0, 300), 1, tiles=(make_tile(*tile),))
        return run(loop, request)[0][-1].cached_tokens

    assert hit(100, 200, b"cat") == 0
    assert hit(100, 200, b"dog") == hit(101, 201, b"cat") == cached(loop, text(0, 300)) == 64
    assert hit(100, 200, b"cat") == 256


def test_a_slot_is_refilled_in_the_step_after_its_last():
    runner, loop = start(slots=1)
    loop.add(Generate(0, text(0, 5), 1))
    loop.add(Generate(1, text(1, 7), 1))
    loop.step()
    loop.step()
    assert [shapes(step) for step in runner.steps] == [[(0, 5, 1)], [(0, 7, 1)]]


def test_the_token_after_a_stop_is_computed_and_dropped():
    runner, loop = start()
    first = solo(Generate(0, [1, 2], 1), SESSION_LEN)[1][0].id
    outputs = run(loop, Generate(0, [1, 2], 50, stop_ids=frozenset([first])))
    assert len(runner.steps) == 2
    assert [output.finish for output in outputs[0]] == ["stop"]


@pytest.mark.parametrize(("length", "hit"), [(63, 0), (64, 0), (65, 64), (127, 64), (128, 64), (129, 128)])
def test_a_repeated_prompt_hits_whole_pages_and_computes_at_least_one_position(length, hit):
    runner, loop = start()
    assert cached(loop, text(0, length)) == 0
    assert cached(loop, text(0, length)) == hit
    assert shapes(runner.steps[-1]) == [(hit, length, 1)]


def test_with_no_prefix_cache_the_choices_of_a_prompt_do_not_wait_for_each_other():
    runner = FakeRunner(Limits(slots=4, session_len=256, pages=16, step_tokens=400, step_samples=4))
    drain(StepLoop(runner, prefix_cache=False), Generate(0, text(0, 100), 2, n=4))
    assert [len(step) for step in runner.steps] == [4, 4]


def test_an_equal_page_after_a_different_one_is_no_hit():
    _, loop = start()
    cached(loop, text(0, 64) + text(2, 65))
    cached(loop, text(1, 65))
    assert cached(loop, text(1, 64) + text(2, 65)) == 64


def test_the_next_turn_hits_the_pages_of_the_answer():
    _, loop = start()
    outputs = run(loop, Generate(0, text(0, 10), 119))
    assert cached(loop, text(0, 10) + [output.tokens[0].id for output in outputs[0]]) == 128


def test_a_request_hits_pages_that_the_step_in_flight_is_writing():
    _, loop = start(step_tokens=200)
    outputs = run(loop, Generate(0, text(0, 200), 3), Generate(1, text(0, 200), 3))
    assert outputs[1][-1].cached_tokens == 192


def test_a_request_cancelled_in_mid_prompt_leaves_only_the_pages_it_filled():
    _, loop = start()
    loop.add(Generate(0, text(0, 300), 1))
    loop.step()
    loop.cancel(0)
    assert loop.free_pages == 32
    assert cached(loop, text(0, 300)) == 64


def test_the_cache_loses_its_oldest_prefix_first_and_from_the_end():
    _, loop = start(pages=8)
    cached(loop, text(0, 193))
    cached(loop, text(1, 193))
    cached(loop, text(2, 129))  # takes the two pages with nothing to lose, and one more
    assert cached(loop, text(1, 193)) == 192
    assert cached(loop, text(0, 193)) == 128


def test_scoring_keeps_to_the_samples_of_a_step_and_skips_the_cache():
    runner, loop = start(step_samples=50)
    cached(loop, text(0, 130))
    runner.steps.clear()
    run(loop, Generate(0, text(0, 130), 0, score_prompt=True))
    assert [shapes(step) for step in runner.steps] == [[(0, 50, 50)], [(50, 100, 50)], [(100, 129, 29)]]


def test_a_one_token_prompt_has_nothing_to_score():
    runner, loop = start()
    run(loop, Generate(0, [7], 0, score_prompt=True))
    assert not runner.steps
    run(loop, Generate(1, [7], 2, score_prompt=True))


@pytest.mark.parametrize("length", [0, SESSION_LEN + 1])
def test_a_prompt_that_can_never_run_fails_alone(length):
    _, loop = start()
    loop.add(Generate(0, text(0, length), 1))
    (output,) = run(loop, Generate(1, text(1, 5), 3))[0]
    assert (output.finish, output.error) == ("error", f"a prompt must have 1 to 512 tokens, not {length}")


def test_logits_that_are_not_finite_end_one_request_and_its_pages_are_not_cached():
    _, loop = start()
    outputs = run(loop, Generate(0, [*text(0, 150), POISON], 5), Generate(1, text(1, 20), 9))
    assert "not finite" in outputs[0][-1].error
    assert "--dtype bfloat16" in outputs[0][-1].error
    assert cached(loop, text(0, 150)) == 0


def test_requests_that_each_fill_the_pool_finish_in_order_of_arrival():
    _, loop = start(pages=8)
    requests = [Generate(id, text(id, 60), 450) for id in range(4)]
    for request in requests:
        loop.add(request)
    finished = []
    while loop.busy:
        finished += [output.id for output in loop.step() if output.finish]
    assert finished == [0, 1, 2, 3]
    assert 0 < loop.preemptions < 10


def test_a_preempted_request_waits_for_its_token_in_flight_though_there_is_room():
    _, loop = start(pages=8, step_tokens=512)
    # Twins in one step each write their own pages. Once preempted, the second fits by sharing the first's.
    run(loop, Generate(0, text(0, 250), 20), Generate(1, text(0, 250), 20))
    assert loop.preemptions == 1


def test_recomputed_pages_go_back_in_the_cache():
    _, loop = start(pages=8)
    run(loop, Generate(0, text(0, 60), 450), Generate(1, text(1, 200), 300))
    assert loop.preemptions == 1
    assert cached(loop, text(1, 200)) == 192


def test_free_pages_that_a_request_would_hit_are_not_counted_twice():
    _, loop = start(pages=8, step_tokens=512)
    cached(loop, text(0, 193))
    loop.add(Generate(0, text(1, 200), 9))
    loop.add(Generate(1, text(0, 300), 9))  # three hits and two new pages, where four are free
    loop.step()
    assert loop.free_pages == 4


def test_an_endless_stream_of_small_requests_does_not_starve_a_large_one():
    _, loop = start(pages=8)
    for step in range(200):
        loop.add(Generate(step, text(step, 500 if step == 5 else 60), 10))
        if any(output.id == 5 and output.finish for output in loop.step()):
            return
    pytest.fail("the large request never finished")


def test_an_id_can_be_used_again_while_its_cancelled_step_is_in_flight():
    _, loop = start()
    loop.add(Generate(0, text(0, 5), 9))
    loop.step()
    loop.cancel(0)
    loop.cancel(0)
    run(loop, Generate(0, text(1, 9), 4))
