"""On a real decoder, neither how a request is scheduled nor who is beside it changes its tokens."""

import random
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from nybble.gpu.sampling import Sampling
from nybble.server.engine.ipc.messages import EngineOptions, Generate
from nybble.server.engine.loop import StepLoop
from nybble.server.engine.startup.start import start_runner
from nybble.tools.dev.synthetic.decoder import write_checkpoint
from support import oracle
from support.draining import drain
from support.ranks import BACKENDS

# In nats, against the oracle and between two schedules. The vector kernels ignore the batch, to the bit.
ORACLE_BOUNDS, SCHEDULE_BOUNDS = {"numpy": 4e-5, "cpu": 0.01}, {"numpy": 4e-5, "cpu": 0, "emulator": 2e-3}
SAMPLINGS = {
    "greedy": Sampling(temperature=0),
    "seed 0": Sampling(seed=0),
    "filters and penalties": Sampling(
        repetition_penalty=1.3,
        presence_penalty=0.8,
        frequency_penalty=0.6,
        temperature=0.7,
        top_k=30,
        top_p=0.9,
        min_p=0.02,
        seed=2**64 - 1,
    ),
}


def text(seed, length):
    return random.Random(seed).choices(range(320), k=length)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module", params=ORACLE_BOUNDS)
def backend(request):
    return request.param


@pytest.fixture(scope="module")
def runner(folder, backend):
    sizes = {"session_len": 256, "max_batch_size": 8, "kv_tokens": 2048, "step_tokens": 256}
    return start_runner(EngineOptions(folder=str(folder), **BACKENDS[backend], **sizes))[0]


@pytest.fixture(scope="module", params=SAMPLINGS)
def subject(request):
    return Generate(0, text(0, 100), 40, SAMPLINGS[request.param])


@pytest.fixture(scope="module")
def alone(runner, subject):
    return answer(drain(StepLoop(runner), subject)[0])


def answer(outputs):
    return [token for output in outputs for token in output.tokens]


def assert_same(got, expected, backend):
    assert [token.id for token in got] == [token.id for token in expected]
    np.testing.assert_allclose(
        [t.logprob for t in got], [t.logprob for t in expected], atol=SCHEDULE_BOUNDS[backend], rtol=0
    )


def test_alone_it_matches_the_oracle(folder, backend, subject, alone):
    ids = [token.id for token in alone]
    expected = oracle.logprobs(folder, subject.prompt + ids)[99:-1]
    np.testing.assert_allclose(
        [token.logprob for token in alone], expected[np.arange(40), ids], atol=ORACLE_BOUNDS[backend]
    )


def test_in_a_crowd(runner, backend, subject, alone):
    crowd = [Generate(id, text(id, 13 * id), 6 * id, Sampling(top_k=id, seed=id)) for id in range(1, 11)]
    assert_same(answer(drain(StepLoop(runner), *crowd[:4], subject, *crowd[4:])[0]), alone, backend)


def test_in_chunks(runner, backend, subject, alone):
    assert_same(
        answer(drain(StepLoop(runner, replace(runner.limits, step_tokens=9)), subject)[0]), alone, backend
    )


def test_from_the_prefix_cache(runner, backend, subject, alone):
    loop = StepLoop(runner)
    drain(loop, Generate(1, subject.prompt[:70] + text(1, 9), 1))
    outputs = drain(loop, subject)[0]
    assert outputs[-1].cached_tokens == 64
    assert_same(answer(outputs), alone, backend)


@pytest.mark.parametrize("rival_tokens", [20, 140], ids=["part of it cached", "all recomputed"])
def test_after_preemption_in_mid_answer(runner, backend, subject, alone, rival_tokens):
    loop = StepLoop(runner, replace(runner.limits, pages=4))
    rival = Generate(1, text(1, 115), rival_tokens)  # older, and wants its third page first
    outputs = drain(loop, rival, subject)[0]
    assert loop.preemptions == 1
    assert_same(answer(outputs), alone, backend)


def test_a_prompt_scored_in_chunks_and_across_preemption_matches_the_oracle(folder, runner, backend):
    loop = StepLoop(runner, replace(runner.limits, pages=4, step_samples=8))
    prompt = text(0, 120)
    outputs = drain(loop, Generate(1, text(1, 117), 20), Generate(0, prompt, 0, score_prompt=True))[0]
    scores = [token for output in outputs for token in output.prompt_tokens]
    assert loop.preemptions == 1
    assert [token.id for token in scores] == prompt[1:]
    expected = oracle.logprobs(folder, prompt)[np.arange(119), prompt[1:]]
    np.testing.assert_allclose([token.logprob for token in scores], expected, atol=ORACLE_BOUNDS[backend])


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_request_with_nan_logits_harms_neither_its_neighbor_nor_the_next_in_its_pages(tmp_path, backend):
    file = write_checkpoint(tmp_path) / "model.safetensors"
    tensors = load_file(file)
    tensors["model.embed_tokens.weight"][319] = np.nan
    save_file(tensors, file)
    sizes = {"session_len": 64, "max_batch_size": 2, "kv_tokens": 128, "step_tokens": 32}
    loop = StepLoop(start_runner(EngineOptions(folder=str(tmp_path), **BACKENDS[backend], **sizes))[0])
    healthy = [Generate(id, [5, 6, 7], 3, SAMPLINGS["greedy"]) for id in range(3)]
    expected = answer(drain(loop, healthy[0])[0])

    outputs = drain(loop, Generate(9, [319] * 20, 5), *healthy[1:])
    assert [(output.finish, output.tokens) for output in outputs[9]] == [("error", ())]
    assert_same(answer(outputs[1]), expected, backend)
    assert_same(answer(outputs[2]), expected, backend)
