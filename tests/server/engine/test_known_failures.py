"""Ways in which other servers have given garbage or run out of memory, each on a whole model."""

import random
import tracemalloc
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from nybble.gpu.cpu.device import CpuDevice
from nybble.gpu.cpu.native.device import NativeDevice
from nybble.gpu.emulator.backend import EmulatorBackend
from nybble.gpu.emulator.driver import EmulatedDriver
from nybble.gpu.sampling import Sampling
from nybble.server.engine.ipc.messages import EngineOptions, Generate
from nybble.server.engine.loop import StepLoop
from nybble.server.engine.startup.start import start_runner
from nybble.tools.dev.synthetic.decoder import write_checkpoint
from support.draining import drain
from support.ranks import BACKENDS, NUMPY, on_ranks
from support.scoring import worst_error

GREEDY = Sampling(temperature=0, top_logprobs=5)
KV_TYPES = ["auto", "int8", "int4"]


def start(folder, opened=None, backend="numpy", **options):
    options = BACKENDS[backend] | {"session_len": 256, "max_batch_size": 4} | options
    return start_runner(EngineOptions(folder=str(folder), **options), opened)[0]


def text(seed, length):
    return random.Random(seed).choices(range(300), k=length)


def scores(outputs):
    """[tokens][5][id, log-probability]"""
    return np.array([token.top for output in outputs for token in output.tokens])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"))


@pytest.fixture(
    scope="module",
    params=[
        *((backend, kv) for backend in ("numpy", "cpu") for kv in KV_TYPES),
        *(pytest.param(("emulator", kv), marks=pytest.mark.exhaustive) for kv in KV_TYPES),
    ],
    ids="-".join,
)
def runner(folder, request):
    backend, kv_cache = request.param
    return start(folder, backend=backend, kv_cache=kv_cache, kv_tokens=1024)


def bound(runner):
    """For a log-probability. Float32's rounding may move a packed code a step, and float16's often does."""
    if isinstance(runner.decoder.device, NativeDevice):
        return 0  # its kernels give a row the same bits in any step
    exact = isinstance(runner.decoder.device, CpuDevice)
    return {4: (0.05, 0.5), 8: (0.005, 0.05)}.get(min(runner.kv_bits), (1e-4, 0.02))[not exact]


def test_a_pool_full_of_nan_gives_what_a_clean_one_does(runner):
    """Every float type reads a run of 0xFF as NaN, so the scales of a packed page are NaN too."""

    def answers(byte):
        for cache, _ in filter(None, runner._states):
            runner.decoder.device.write(cache.pool, np.full(cache.pool.shape, byte, np.uint8))
        requests = [Generate(id, text(id, length), 4, GREEDY) for id, length in enumerate([1, 62, 70])]
        return [scores(outputs).tolist() for outputs in drain(StepLoop(runner), *requests).values()]

    clean = answers(0)
    assert np.shape(clean) == (3, 4, 5, 2) and answers(0xFF) == clean


@pytest.mark.parametrize(("length", "hit"), [(63, 0), (64, 0), (65, 64), (127, 64), (128, 64), (129, 128)])
def test_a_prompt_cold_and_warm_at_the_edge_of_a_page(runner, length, hit):
    loop, request = StepLoop(runner), Generate(0, text(0, length), 1, GREEDY)
    cold, warm = drain(loop, request)[0], drain(loop, request)[0]
    assert (cold[0].cached_tokens, warm[0].cached_tokens) == (0, hit)
    np.testing.assert_allclose(scores(warm)[..., 1], scores(cold)[..., 1], atol=bound(runner))


def test_a_full_pool_that_always_evicts_gives_what_no_cache_does(runner):
    prompts = [text(seed, 130) for seed in range(4)]
    alone = [scores(drain(StepLoop(runner), Generate(0, each, 1, GREEDY))[0]) for each in prompts]
    loop, order = StepLoop(runner, replace(runner.limits, pages=6)), random.Random(0).choices(range(4), k=20)
    outputs = drain(loop, *(Generate(id, prompts[which], 1, GREEDY) for id, which in enumerate(order)))
    for id, which in enumerate(order):
        np.testing.assert_allclose(scores(outputs[id])[..., 1], alone[which][..., 1], atol=bound(runner))
    repeats = [outputs[id][0].cached_tokens for id, which in enumerate(order) if which in order[:id]]
    assert set(repeats) == {0, 64, 128}  # evicted, half evicted, and whole


@pytest.mark.exhaustive
def test_an_awq_model_whose_residual_is_far_past_float16s_range(tmp_path):
    file = write_checkpoint(tmp_path, dtype="bfloat16", group_size=128) / "model.safetensors"
    tensors = load_file(file)
    tensors["model.embed_tokens.weight"][:, 5] = ml_dtypes.bfloat16(1e5)
    tensors["model.layers.0.input_layernorm.weight"][5] = 0
    for name in ("layers.0.input_layernorm", "layers.0.post_attention_layernorm", "norm"):
        tensors[f"model.{name}.weight"] *= ml_dtypes.bfloat16(5e3)  # so that the other channels still count
        tensors[f"model.{name}.weight"][5] = 0
    save_file(tensors, file)
    runner = start(tmp_path, backend="emulator", max_batch_size=1)
    assert worst_error(runner, tmp_path, prompt_lengths=(12,)) < 0.02


@pytest.mark.parametrize(
    "scaling",
    [{"rope_type": "llama3", "low_freq_factor": 1, "high_freq_factor": 4}, {"rope_type": "yarn"}],
    ids=["llama3", "yarn"],
)
def test_nested_rope_settings_past_the_original_length(tmp_path, scaling):
    nested = scaling | {"rope_theta": 5e5, "factor": 8, "original_max_position_embeddings": 32}
    write_checkpoint(tmp_path, rope_theta=None, rope_parameters=nested, max_position_embeddings=256)
    assert worst_error(start(tmp_path), tmp_path, prompt_lengths=(100,)) < 1e-4


def test_rows_of_the_head_that_have_no_token_are_never_sampled(folder):
    def sampled(known_tokens):
        requests = [Generate(id, [id], 12, Sampling(temperature=id % 2, seed=id)) for id in range(4)]
        outputs = drain(StepLoop(start(folder, known_tokens=known_tokens)), *requests)
        return [output.tokens[0].id for each in outputs.values() for output in each]

    assert max(sampled(100)) < 100 <= max(sampled(None))


@pytest.mark.parametrize(
    ("tp", "sizes"),
    [
        (2, {"vocab_size": 257, "group_size": 128, "intermediate_size": 3 * 128}),
        pytest.param(
            4,
            {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64},
            marks=pytest.mark.exhaustive,
        ),
    ],
)
def test_shapes_that_do_not_divide_among_the_ranks(tmp_path, tp, sizes):
    with on_ranks(write_checkpoint(tmp_path, **sizes), tp, **NUMPY) as (runner, _):
        assert worst_error(runner, tmp_path, prompt_lengths=(20, 1), vocab=257) < 1e-4


def score_a_full_batch_of_longest_prompts(runner):
    limits = runner.limits
    prompts = [text(id, limits.session_len - 1) for id in range(limits.slots)]
    requests = [Generate(id, each, 1, GREEDY, score_prompt=True) for id, each in enumerate(prompts)]
    for outputs in drain(StepLoop(runner), *requests).values():
        assert sum(len(each.prompt_tokens) + len(each.tokens) for each in outputs) == limits.session_len - 1
        assert outputs[-1].finish == "length"


def test_the_worst_step_allocates_nothing_on_the_device(folder, monkeypatch):
    driver = EmulatedDriver()
    runner = start(folder, EmulatorBackend(driver), backend="emulator", session_len=96, max_batch_size=2)
    for name in ("allocate", "allocate_pinned", "allocate_mapped", "load"):
        monkeypatch.setattr(driver, name, None)
    score_a_full_batch_of_longest_prompts(runner)


def test_a_prompts_logits_are_computed_in_slices(tmp_path):
    vocab_size = 8000
    runner = start(write_checkpoint(tmp_path, vocab_size=vocab_size), session_len=512, max_batch_size=1)
    tracemalloc.start()
    score_a_full_batch_of_longest_prompts(runner)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 512 * vocab_size * 4 / 4  # a quarter of the prompt's logits
