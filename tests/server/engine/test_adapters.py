"""Requests for the base and for three LoRA adapters, in one batch, on fewer slots than adapters."""

import dataclasses
import json
import random
import shutil

import numpy as np
import pytest
from msgspec.structs import replace
from safetensors.numpy import load_file, save_file

from nybble.gpu.cuda.kernel import Kernel
from nybble.gpu.emulator.driver import EmulatedDriver
from nybble.gpu.sampling import Sampling
from nybble.gpu.spans import VERIFY_ROWS, DrafterCosts
from nybble.server.engine.ipc.messages import EngineOptions, Generate, ImageTile
from nybble.server.engine.loop import StepLoop
from nybble.server.engine.startup.start import start_runner
from nybble.tools.dev.synthetic.decoder import write_checkpoint
from nybble.tools.dev.synthetic.vision import write_vision_checkpoint
from support.adapters import CONFIG, PREFIX, WEIGHTS, logprobs, write_adapter
from support.draining import drain, plain_loop
from support.embedding_cases import write_embedding_model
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


@pytest.mark.parametrize("backend", [pytest.param("numpy", marks=pytest.mark.exhaustive), "cpu", "emulator"])
def test_each_request_gets_its_solo_bits_mixed_swapped_cached_and_with_drafts(tmp_path, backend):
    base, adapters = write(tmp_path)
    options = EngineOptions(folder=str(base), adapters=adapters, batch_invariant=True, **BACKENDS[backend])
    runner, ready = start_runner(replace(options, **OPTIONS))
    assert ready.adapter_slots == 3 and "3 adapters, 3 at once" in ready.summary
    solo = [answers(plain_loop(runner), each)[0] for each in requests()]
    check_against_the_oracle(base, solo, BOUNDS[backend])

    loop = plain_loop(runner, adapter_slots=2)
    assert answers(loop, *requests()) == solo
    assert (loop.stats.adapter_swaps, loop.stats.cache_hits) == (1, 0)
    assert answers(loop, *requests()) == solo
    assert loop.stats.cache_hits == 64 * len(MODELS)

    loop, widths, submit = plain_loop(runner), [], runner.submit
    runner.submit = lambda spans: widths.append(len(spans)) or submit(spans)
    short = requests(PROMPT[:3], 2)
    assert answers(loop, *short) == [answers(loop, each)[0] for each in short] and widths[0] == len(MODELS)
    del runner.submit

    repeating, loop = requests([5, 5, 6, 7], 6, logit_bias={5: 100.0}), StepLoop(runner)
    assert answers(loop, *repeating) == answers(plain_loop(runner, adapter_slots=2), *repeating)
    assert loop.stats.accepted > 0


@pytest.mark.parametrize(
    ("model", "tp"),
    [
        pytest.param({}, 2, marks=pytest.mark.exhaustive),
        pytest.param({"model_type": "qwen3_5", "num_hidden_layers": 4}, 1, marks=pytest.mark.exhaustive),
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


@pytest.mark.parametrize("is_layer", [False, True])
def test_a_draft_model_or_layer_changes_no_adapters_answer(tmp_path, is_layer):
    base, adapters = write(tmp_path, **{"model_type": "qwen3_5", "draft_layer": True} if is_layer else {})
    options = {"speculate": "mtp"} if is_layer else {"speculate": "draft", "draft_model": str(base)}
    options |= {"adapters": adapters, "adapter_slots": 2}
    runner, _ = start_runner(EngineOptions(folder=str(base), **BACKENDS["numpy"], **OPTIONS | options))
    free = DrafterCosts(is_layer, pass_micros=(0,) * (VERIFY_ROWS + 1))
    loop = StepLoop(runner, dataclasses.replace(runner.limits, drafter=free))
    check_against_the_oracle(base, answers(loop, *requests(tokens=12)), BOUNDS["numpy"])
    assert loop.stats.drafted > loop.stats.accepted >= (not is_layer)  # a random layer is seldom right


def with_one_update(base, root):
    """An adapter of the decoder's first v_proj, and the base with that merged into it."""
    tensors, rng = load_file(base / "model.safetensors"), np.random.default_rng(0)
    (name,) = (it for it in tensors if it.endswith("layers.0.self_attn.v_proj.weight") and "vision" not in it)
    b, a = (
        rng.normal(0, 0.1, shape).astype(np.float32)
        for shape in ((len(tensors[name]), 2), (2, tensors[name].shape[1]))
    )
    (adapter := root / "adapter").mkdir()
    module = name.removesuffix(".weight")
    (adapter / CONFIG).write_text(
        json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": 2, "target_modules": [module]})
    )
    save_file({f"{PREFIX}{module}.lora_A.weight": a, f"{PREFIX}{module}.lora_B.weight": b}, adapter / WEIGHTS)
    merged = shutil.copytree(base, root / "merged")
    save_file(tensors | {name: tensors[name].astype(np.float32) + b @ a}, merged / "model.safetensors")
    return adapter, merged


@pytest.mark.parametrize("kind", ["image", "embedding"])
def test_images_and_embeddings_give_what_the_merged_model_does(tmp_path, kind):
    if kind == "image":
        base = write_vision_checkpoint(tmp_path / "base", "idefics3", group_size=None)
        tile = ImageTile(3, 7, 64, 64, np.random.default_rng(0).bytes(64 * 64 * 3), b"digest")
        request = Generate(0, list(range(3, 30)), 1, Sampling(top_logprobs=3), tiles=(tile,))
    else:
        base, request = (
            write_embedding_model(tmp_path / "base", "last"),
            Generate(0, [3, 4, 5], 0, embed=True),
        )
    adapter, merged = with_one_update(base, tmp_path)

    def figures(runner, adapter):
        (output,) = drain(StepLoop(runner), replace(request, adapter=adapter))[0]
        return np.array(
            [
                *np.frombuffer(output.embedding, np.float32),
                *(top[1] for it in output.tokens for top in it.top),
            ]
        )

    options = EngineOptions(
        folder=str(base), adapters={"a": str(adapter)}, session_len=64, **BACKENDS["numpy"]
    )
    runner, _ = start_runner(options)
    wanted = figures(start_runner(replace(options, folder=str(merged), adapters=None))[0], None)
    assert (
        np.abs(figures(runner, 0) - wanted).max() < 1e-4 < 0.01 < np.abs(figures(runner, None) - wanted).max()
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
