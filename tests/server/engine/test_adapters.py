"""Requests for the base and for three LoRA adapters, in one batch, on fewer slots than adapters."""

import random

import numpy as np
import pytest
from msgspec.structs import replace

from nybble.gpu.cuda.kernel import Kernel
from nybble.gpu.emulator.driver import EmulatedDriver
from nybble.gpu.sampling import Sampling
from nybble.server.engine.ipc.messages import EngineOptions, Generate
from nybble.server.engine.loop import StepLoop
from nybble.server.engine.startup.start import start_runner
from nybble.tools.dev.synthetic.decoder import write_checkpoint
from support.adapters import logprobs, write_adapter
from support.draining import drain, plain_loop
from support.ranks import BACKENDS, on_ranks

OPTIONS = {"session_len": 128, "max_batch_size": 8, "step_tokens": 160, "speculate": "ngram"}
PROMPT = [*random.Random(0).choices(range(300), k=62), 5, 5, 6, 7]  # it passes a page
MODELS = (0, None, 1, 2)
BOUNDS = {"numpy": 1e-4, "cpu": 0.02, "emulator": 0.02}  # an adapter changes a log-probability by over 0.2


def write(root, **model):
    """The base, and adapters that differ in rank and targets, so that a slot's stale parts would show."""
    base = write_checkpoint(root / "base", **{"group_size": None, "num_hidden_layers": 2} | model)
    kinds = ({"r": 20}, {"r": 4, "only": "v_proj|down_proj"}, {"r": 8, "only": "layers.1"})
    folders = [write_adapter(root / str(n), base, seed=n, size=0.6, **kind) for n, kind in enumerate(kinds)]
    return base, {folder.name: str(folder) for folder in folders}


def answers(loop, *requests):
    outputs = drain(loop, *requests)
    assert all(outputs[each.id][-1].finish == "length" for each in requests)
    return [[token for output in outputs[each.id] for token in output.tokens] for each in requests]


def requests(prompt=PROMPT, tokens=3, **more):
    sampling = Sampling(seed=1, top_logprobs=2)
    return [Generate(id, prompt, tokens, sampling, adapter=each, **more) for id, each in enumerate(MODELS)]


def check_against_the_oracle(base, found, bound):
    for adapter, tokens in zip(MODELS, found, strict=True):
        ids = [*PROMPT, *(token.id for token in tokens)]
        errors = {}
        for each in {adapter, None}:
            wanted = logprobs(base, None if each is None else base.parent / str(each), ids)[len(PROMPT) - 1 :]
            pairs = (
                (row, it)
                for row, token in enumerate(tokens)
                for it in [(token.id, token.logprob), *token.top]
            )
            errors[each] = max(abs(wanted[row, id] - logprob) for row, (id, logprob) in pairs)
        assert errors[adapter] < bound and (adapter is None or errors[None] > 0.2)


@pytest.mark.parametrize("backend", BACKENDS)
def test_each_request_gets_its_solo_bits_mixed_swapped_cached_and_with_drafts(tmp_path, backend):
    base, adapters = write(tmp_path)
    options = EngineOptions(folder=str(base), adapters=adapters, batch_invariant=True, **BACKENDS[backend])
    runner, ready = start_runner(replace(options, **OPTIONS))
    assert ready.adapter_slots == 3 and "3 adapters, 3 at once" in ready.summary
    solo = [answers(plain_loop(runner), each)[0] for each in requests()]
    check_against_the_oracle(base, solo, BOUNDS[backend])

    loop = plain_loop(runner, adapter_slots=1)
    assert answers(loop, *requests()) == solo
    assert (loop.stats.adapter_swaps, loop.stats.cache_hits) == (2, 0)
    assert answers(loop, *requests()) == solo
    assert loop.stats.cache_hits == 64 * len(MODELS)

    loop, widths, submit = plain_loop(runner), [], runner.submit
    runner.submit = lambda spans: widths.append(len(spans)) or submit(spans)
    assert answers(loop, *requests()) == solo and len(MODELS) in widths
    del runner.submit

    repeating, loop = requests([5, 5, 6, 7], 7, logit_bias={5: 100.0}), StepLoop(runner)
    assert answers(loop, *repeating) == answers(plain_loop(runner, adapter_slots=2), *repeating)
    assert loop.stats.accepted > 0


@pytest.mark.parametrize(
    ("model", "tp"),
    [
        ({}, 2),
        ({"model_type": "qwen3_5", "num_hidden_layers": 4}, 1),
        ({"model_type": "mistral", "sliding_window": 20}, 1),
    ],
)
def test_so_it_does_on_ranks_and_with_snapshots_and_windows(tmp_path, model, tp):
    base, adapters = write(tmp_path, **model)
    options = OPTIONS | BACKENDS["numpy"] | {"adapters": adapters, "adapter_slots": 2, "session_len": 256}
    with on_ranks(base, tp, **options) as (runner, _):
        loop = plain_loop(runner)
        answers(loop, *requests([*PROMPT, *range(40)], 1))
        check_against_the_oracle(base, answers(loop, *requests()), BOUNDS["numpy"])
    assert loop.stats.cache_hits == 64 * len(MODELS) and loop.stats.adapter_swaps


def test_choices_and_prompt_logprobs_are_the_adapters(tmp_path):
    base, adapters = write(tmp_path)
    runner, _ = start_runner(
        EngineOptions(folder=str(base), adapters=adapters, adapter_slots=1, **BACKENDS["numpy"])
    )
    outputs = drain(StepLoop(runner), *requests(tokens=1, n=2, score_prompt=True))
    for id, adapter in enumerate(MODELS):
        wanted = logprobs(base, None if adapter is None else tmp_path / str(adapter), [*PROMPT, 0])
        scored = [token.logprob for output in outputs[id] for token in output.prompt_tokens]
        np.testing.assert_allclose(scored, wanted[range(len(PROMPT) - 1), PROMPT[1:]], atol=1e-4)
        sampled = [token for output in outputs[id] for token in output.tokens]
        assert [each.logprob - wanted[len(PROMPT) - 1, each.id] for each in sampled] == pytest.approx(
            [0, 0], abs=1e-4
        )


def test_the_base_makes_the_same_launches_and_copies_with_adapters_as_without(tmp_path, monkeypatch):
    base, adapters = write(tmp_path)
    calls = []
    launch, copy = Kernel.launch, EmulatedDriver.copy_to_device
    monkeypatch.setattr(
        Kernel,
        "launch",
        lambda it, grid, *rest, **given: calls.append((it.entry, grid)) or launch(it, grid, *rest, **given),
    )
    monkeypatch.setattr(
        EmulatedDriver, "copy_to_device", lambda *given: calls.append(len(given[2])) or copy(*given)
    )

    def recorded(runner, adapter=None):
        runner.drop_graphs()
        calls.clear()
        drain(plain_loop(runner), Generate(0, [1, 2, 3], 2, adapter=adapter))
        return list(calls)

    options = EngineOptions(folder=str(base), batch_invariant=True, **OPTIONS, **BACKENDS["emulator"])
    plain, adapted = (start_runner(replace(options, adapters=each))[0] for each in (None, adapters))
    assert recorded(plain) == recorded(adapted) and len(recorded(adapted, 0)) > len(recorded(plain)) > 20
