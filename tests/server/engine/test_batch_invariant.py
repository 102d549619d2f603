"""With --batch-invariant a request's log-probabilities keep every bit, however it is scheduled."""

import random

import numpy as np
import pytest
from msgspec import structs

from nybble import NybbleError
from nybble.gpu.cpu import matmul as cpu_matmul
from nybble.gpu.sampling import Sampling
from nybble.server.engine.ipc.messages import EngineOptions, Generate
from nybble.server.engine.loop import StepLoop
from nybble.server.engine.startup.start import start_runner
from nybble.tools.dev.synthetic.decoder import write_checkpoint
from nybble.tools.dev.synthetic.formats import FORMATS
from support.draining import drain, plain_loop
from support.ranks import BACKENDS, on_ranks
from support.scoring import worst_error

OPTIONS = {"session_len": 128, "max_batch_size": 64, "step_tokens": 160, "speculate": "ngram"}
# The prompt passes a page, and the inputs of `down` are enough to be cut between blocks.
PROMPT = [*random.Random(0).choices(range(320), k=62), 5, 5, 6, 7]
SUBJECT = Generate(0, PROMPT, 4, Sampling(seed=1, top_logprobs=3))
REPEATING = Generate(
    0, [5, 5, 6, 7], 9, logit_bias={5: 100.0}
)  # its first draft is wrong, and the rest right
MODEL = {"group_size": 128, "intermediate_size": 1024, "mlp_bias": True}
BOUNDS = {"numpy": 1e-4, "cpu": 0.2, "emulator": 0.03}


def answer(loop, *requests):
    outputs = drain(loop, *requests)[SUBJECT.id]
    assert outputs[-1].finish == "length"
    return [token for output in outputs for token in output.tokens]


def in_a_batch_of(size):
    def run(runner):
        loop, widths, submit = plain_loop(runner), [], runner.submit
        others = [
            Generate(id, [id] * (90 // size), 5, Sampling(top_k=id % 3, seed=id)) for id in range(1, size)
        ]
        runner.submit = lambda spans: widths.append(len(spans)) or submit(spans)
        tokens = answer(loop, *others[: size // 2], SUBJECT, *others[size // 2 :])
        del runner.submit
        assert widths.count(size) >= SUBJECT.max_tokens
        return tokens

    return run


def in_chunks(runner):
    return answer(plain_loop(runner, slots=1, step_tokens=21, step_samples=1), SUBJECT)


def from_pages_of_an_answer(runner):
    """The cached page's last rows were decoded one at a time."""
    loop = plain_loop(runner)
    drain(loop, Generate(1, PROMPT[:62], 3, logit_bias={5: 100.0}))
    tokens = answer(loop, SUBJECT)
    assert loop.stats.cache_hits == 64
    return tokens


def after_preemption(runner):
    loop = plain_loop(runner, pages=3)
    tokens = answer(loop, Generate(1, list(range(63)), 4), SUBJECT)
    assert loop.preemptions == 1
    return tokens


def with_drafts(runner):
    loop = StepLoop(runner)
    tokens = answer(loop, *(structs.replace(REPEATING, id=id) for id in range(3)))
    assert loop.stats.drafted > loop.stats.accepted > 0
    return tokens


WAYS = {
    "batch of 7": in_a_batch_of(7),
    "batch of 64": in_a_batch_of(64),
    "chunks": in_chunks,
    "cache hit": from_pages_of_an_answer,
    "preemption": after_preemption,
}


def ways_that_differ(runner):
    alone = in_a_batch_of(1)(runner)
    differ = [name for name, run in WAYS.items() if run(runner) != alone]
    return differ + ["drafts"] * (with_drafts(runner) != answer(plain_loop(runner), REPEATING))


def start(folder, backend, **options):
    return start_runner(EngineOptions(folder=str(folder), **BACKENDS[backend], **OPTIONS | options))[0]


@pytest.mark.parametrize("backend", BACKENDS)
def test_no_way_of_running_changes_a_bit_with_the_flag(tmp_path, backend):
    folder = write_checkpoint(tmp_path, **MODEL)
    runner = start(folder, backend, batch_invariant=True)
    assert ways_that_differ(runner) == []
    assert worst_error(runner, folder, prompt_lengths=(9, 1)) < BOUNDS[backend]
    differ = ways_that_differ(start(folder, backend))
    if backend == "numpy":
        assert differ  # which of them do depends on the machine's BLAS
    else:  # the CPU's vector kernels need no flag
        assert differ == ([*WAYS, "drafts"] if backend == "emulator" else [])


KINDS = {
    "experts, a window and int4 pages": (
        {"model_type": "mixtral", "num_experts_per_tok": 3, "sliding_window": 20, "intermediate_size": 128},
        {"kv_cache": "int4"},
    ),
    "w8a8": ({"group_size": None, "quantization_config": FORMATS["w8a8"]}, {}),
    "act-order": ({"group_size": None, "quantization_config": FORMATS["gptq-act-order"]}, {}),
    "bfloat16, normed heads of 80": (
        {"group_size": None, "dtype": "bfloat16", "model_type": "qwen3", "head_dim": 80},
        {"kv_cache": "int8"},
    ),
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("kind", KINDS)
def test_other_kinds_of_model(tmp_path, backend, kind):
    sizes, options = KINDS[kind]
    folder = write_checkpoint(tmp_path, **MODEL | {"mlp_bias": False, "max_position_embeddings": 128} | sizes)
    assert ways_that_differ(start(folder, backend, batch_invariant=True, **options)) == []


@pytest.mark.exhaustive
@pytest.mark.parametrize("backend", BACKENDS)
def test_latent_attention(tmp_path, backend):
    folder = write_checkpoint(tmp_path, model_type="deepseek_v3", num_hidden_layers=1)
    assert ways_that_differ(start(folder, backend, batch_invariant=True, kv_cache="int4")) == []


@pytest.mark.exhaustive
@pytest.mark.parametrize("arch", [75, 86])
def test_other_cards(tmp_path, arch):
    runner = start(write_checkpoint(tmp_path, **MODEL), "emulator", arch=arch, batch_invariant=True)
    assert ways_that_differ(runner) == []


@pytest.mark.exhaustive
@pytest.mark.parametrize(("backend", "tp"), [("numpy", 2), ("numpy", 3), ("cpu", 3), ("emulator", 3)])
def test_split_models(tmp_path, backend, tp):
    heads = {"num_attention_heads": 3, "num_key_value_heads": 3, "head_dim": 64, "group_size": 64}
    folder = write_checkpoint(tmp_path, **MODEL | heads)
    with on_ranks(folder, tp, **BACKENDS[backend], batch_invariant=True, **OPTIONS) as (runner, _):
        assert ways_that_differ(runner) == []
        assert worst_error(runner, folder, prompt_lengths=(9, 1)) < BOUNDS[backend]


def test_a_device_that_breaks_the_promise_does_not_start(tmp_path, monkeypatch):
    def by_size(x, weights, out):
        return np.matmul(x * np.float32(1 + len(x) * 2**-22), weights, out=out)

    monkeypatch.setattr(cpu_matmul, "_product_by_rows", by_size)
    with pytest.raises(NybbleError, match="--batch-invariant does not hold on cpu"):
        start(write_checkpoint(tmp_path), "numpy", batch_invariant=True)
