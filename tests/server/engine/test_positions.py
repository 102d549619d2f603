"""Qwen3.5's images, which shift the positions of later tokens, against float64 however a request is run."""

from dataclasses import replace
from functools import cache
from hashlib import sha256

import numpy as np
import pytest

from nybble import NybbleError
from nybble.gpu.sampling import Sampling
from nybble.gpu.spans import DrafterCosts
from nybble.models.vision.encoder import Encoder
from nybble.server.engine.ipc.messages import EngineOptions, Generate, ImageTile
from nybble.server.engine.loop import StepLoop
from nybble.server.engine.startup.checkpoint import config_of, metadata_of
from nybble.server.engine.startup.plan.planner import Planner
from nybble.server.engine.startup.start import backend_for, start_runner
from nybble.tools.dev.synthetic.decoder import write_checkpoint
from nybble.tools.dev.synthetic.vision import write_vision_checkpoint
from support import qwen_vision
from support.draining import drain
from support.ranks import BACKENDS, NUMPY, on_ranks

SIDE = 8  # of a token
# By each image's first token. The second lies across the end of a page.
GRIDS = {3: (2, 5), 50: (6, 4), 90: (3, 3)}
SIZES = {"session_len": 512, "kv_tokens": 2048, "step_tokens": 256, "max_batch_size": 4, "snapshots": 8}
BOUNDS = {"numpy": 2e-4, "cpu": 0.01, "emulator": 0.05}
ROPE = {"rope_type": "default", "rope_theta": 30, "mrope_section": [5, 2, 1]}
exhaustive = pytest.mark.exhaustive


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its sections are uneven, and all its pairs turn fast enough to show."""
    language = {"rope_parameters": ROPE, "rope_theta": 30, "max_position_embeddings": 512}
    return write_vision_checkpoint(tmp_path_factory.mktemp("qwen"), "qwen3_5", language=language)


@pytest.fixture(scope="module")
def runners(folder):
    return cache(lambda backend: start(folder, backend))


def start(folder, backend, **more):
    return start_runner(EngineOptions(folder=str(folder), **BACKENDS[backend], **SIZES | more))[0]


def request(id, length, answer=4, grids=GRIDS, seed=0, **fields):
    rng, tiles = np.random.default_rng(seed), []
    for first, (rows, columns) in grids.items():
        pixels = rng.bytes(rows * columns * SIDE**2 * 3)
        bounds, size = (first, first + rows * columns), (rows * SIDE, columns * SIDE)
        tiles.append(ImageTile(*bounds, *size, pixels, sha256(bytes(size) + pixels).digest()))
    prompt = np.random.default_rng(0).integers(3, 200, 512)[:length].tolist()
    return Generate(id, prompt, answer, Sampling(temperature=0, top_logprobs=3), tiles=tuple(tiles), **fields)


def check(folder, loop, bound, *requests):
    """Gives each one's cached tokens."""
    outputs = drain(loop, *requests)
    for each in requests:
        tokens = [token for output in outputs[each.id] for token in output.tokens]
        assert len(tokens) == each.max_tokens
        images = {
            t.start: np.frombuffer(t.pixels, np.uint8).reshape(t.height, t.width, 3) for t in each.tiles
        }
        rows = qwen_vision.logprobs(folder, each.prompt + [token.id for token in tokens[:-1]], images)
        for token, row in zip(tokens, rows[len(each.prompt) - 1 :], strict=True):
            assert max(abs(row[id] - logprob) for id, logprob in token.top) < bound
    return [outputs[each.id][0].cached_tokens for each in requests]


@pytest.mark.parametrize("backend", BOUNDS)
def test_chunks_beside_other_requests_and_text_in_a_slot_that_had_images(folder, runners, backend):
    runner, bound = runners(backend), BOUNDS[backend]
    loop = StepLoop(runner, replace(runner.limits, slots=2, step_tokens=29, step_samples=2))
    short = request(0, 16, 7, {2: (4, 3)}, seed=1)  # it decodes in the steps that read the next one's images
    check(folder, loop, bound, short, request(1, 104), request(2, 9, grids={}))


@pytest.mark.parametrize(
    "backend", ["numpy", *(pytest.param(each, marks=exhaustive) for each in ("cpu", "emulator"))]
)
def test_a_hit_may_end_inside_an_image_or_after_them_all(folder, runners, backend):
    loop, bound = StepLoop(runners(backend)), BOUNDS[backend]
    assert check(folder, loop, bound, request(0, 104)) == [0]
    assert check(folder, loop, bound, request(0, 170)) == [64]
    assert check(folder, loop, bound, request(0, 180)) == [128]
    assert check(folder, loop, bound, request(0, 180, grids=GRIDS | {140: (2, 7)})) == [128]
    assert check(folder, loop, bound, request(0, 180, grids=GRIDS | {3: (5, 2)})) == [0]


def test_preemption(folder, runners):
    loop = StepLoop(runners("numpy"), replace(runners("numpy").limits, pages=6, session_len=256))
    check(folder, loop, BOUNDS["numpy"], *(request(id, 120, 20, seed=id) for id in range(3)))
    assert loop.preemptions


@pytest.mark.parametrize("backend", ["numpy", pytest.param("emulator", marks=exhaustive)])
def test_drafts(folder, backend):
    loop = StepLoop(start(folder, backend, speculate="ngram"))
    repeating = request(0, 20, 40, {3: (3, 4)}, logit_bias={7: 30.0, 8: 30.0})
    check(folder, loop, BOUNDS[backend], repeating)
    assert 0 < loop.stats.accepted < loop.stats.drafted


@pytest.mark.parametrize("attention", ["linear_attention", pytest.param("full_attention", marks=exhaustive)])
def test_an_image_beside_a_stream_whose_drafts_are_yet_to_be_verified(attention, tmp_path):
    language = {"rope_parameters": ROPE, "rope_theta": 30, "max_position_embeddings": 512}
    language |= {"num_hidden_layers": 2, "layer_types": [attention, "full_attention"]}
    model = write_vision_checkpoint(tmp_path / "model", "qwen3_5", language=language)
    draft = str(write_checkpoint(tmp_path / "draft"))
    runner = start(model, "numpy", speculate="draft", draft_model=draft, snapshots=None)
    loop = StepLoop(runner, replace(runner.limits, slots=2, drafter=DrafterCosts(False)))
    lengths = (16, 2, 2, 2)  # each short one is admitted after a step with drafts
    check(
        model,
        loop,
        BOUNDS["numpy"],
        *(request(id, 20, n + 2, {3: (3, 4)}, id) for id, n in enumerate(lengths)),
    )
    assert loop.stats.drafted > loop.stats.accepted


@pytest.mark.parametrize("tp", [1, pytest.param(2, marks=exhaustive)])
def test_a_large_image_is_encoded_once_over_several_steps(tmp_path, monkeypatch, tp):
    write_vision_checkpoint(
        tmp_path, "qwen3_5", tower={"depth": 4, "hidden_size": 16, "intermediate_size": 16}
    )
    monkeypatch.setattr("nybble.server.engine.chunks.TILE_TOKENS", 16)
    parts, encode_part = [], Encoder.encode_part
    monkeypatch.setattr(Encoder, "encode_part", lambda *given: parts.append(given[2]) or encode_part(*given))
    requests = request(0, 5, 12, {}), request(1, 60, grids={3: (2, 2), 9: (6, 8)})
    with on_ranks(tmp_path, tp, **NUMPY, **SIZES | {"step_tokens": 32}) as (runner, _):
        check(tmp_path, StepLoop(runner), BOUNDS["numpy"], *requests)
    assert tp > 1 or parts == [range(1), range(1, 3), range(3, 4)]


@pytest.mark.parametrize("seeds", [(1, 0), pytest.param((0, 1), marks=exhaustive)])
def test_an_image_that_is_cancelled_part_way_through_the_tower_spoils_no_other(tmp_path, monkeypatch, seeds):
    write_vision_checkpoint(
        tmp_path, "qwen3_5", tower={"depth": 4, "hidden_size": 16, "intermediate_size": 16}
    )
    monkeypatch.setattr("nybble.server.engine.chunks.TILE_TOKENS", 16)
    runner = start(tmp_path, "numpy", step_tokens=32)
    loop = StepLoop(runner)
    loop.add(request(0, 5, 30, {}))
    loop.add(request(1, 60, grids={9: (6, 8)}))
    while not runner._images._begun:
        loop.step()
    loop.cancel(1)
    others = (request(2 + seed, 60, grids={9: (6, 8)}, seed=seed) for seed in seeds)
    check(tmp_path, loop, BOUNDS["numpy"], *others)


@pytest.mark.parametrize("backend", ["cpu", pytest.param("emulator", marks=exhaustive)])
def test_batch_invariance_holds_for_text_beside_an_image_and_for_the_image(folder, backend):
    runner = start(folder, backend, batch_invariant=True)
    requests = request(0, 9, 6, {}), request(1, 104)
    alone = [drain(StepLoop(runner), each)[each.id] for each in requests]
    together = drain(StepLoop(runner, replace(runner.limits, step_tokens=29, step_samples=4)), *requests)
    for id, outputs in enumerate(alone):
        assert [output.tokens for output in together[id]] == [output.tokens for output in outputs]


def test_the_limit_sizes_the_encoder_and_0_leaves_it_out(folder):
    used = [start(folder, "numpy", max_image_tokens=limit).decoder.device.used_bytes for limit in (0, 8, 64)]
    assert used == sorted(set(used))
    check(
        folder, StepLoop(start(folder, "numpy", max_image_tokens=0)), BOUNDS["numpy"], request(0, 9, grids={})
    )


def test_a_plan_that_does_not_fit_offers_to_leave_the_encoder_out(folder):
    options = EngineOptions(folder=str(folder), **NUMPY, **SIZES, max_image_tokens=0)
    backend, config = backend_for(options), config_of(options)
    rank = (
        Planner(options, config, metadata_of(options, config), [backend.describe(capped=True)])
        .plan()
        .ranks[0]
    )
    with pytest.raises(NybbleError, match=r"fit with .*--max-image-tokens 0"):
        start(folder, "numpy", gpu_memory_gib=(rank.allocated + rank.overhead + 1e5) / 2**30)


def test_dynamic_rope_is_refused(tmp_path):
    write_vision_checkpoint(tmp_path, "qwen3_5", language={"rope_scaling": {"type": "dynamic", "factor": 2}})
    with pytest.raises(NybbleError, match="dynamic RoPE: give --max-image-tokens 0"):
        start(tmp_path, "numpy")
