"""Images through chunks, the prefix cache, preemption and ranks."""

from dataclasses import replace
from hashlib import sha256

import numpy as np
import pytest

from nybble.gpu.sampling import Sampling
from nybble.models.vision.encoder import Encoder
from nybble.server.engine.ipc.messages import EngineOptions, Generate, ImageTile
from nybble.server.engine.loop import StepLoop
from nybble.server.engine.startup.start import start_runner
from nybble.tools.dev.synthetic.vision import write_vision_checkpoint
from support.draining import drain
from support.ranks import BACKENDS, NUMPY, on_ranks

SIDE, TOKENS = 56, 4
STARTS = (3, 62, 66, 126)  # two of them lie across the end of a page
SIZES = {"session_len": 256, "kv_tokens": 1024, "step_tokens": 1024}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("internvl")
    write_vision_checkpoint(folder, "internvl_chat")
    return folder


def start(folder, backend):
    return start_runner(EngineOptions(folder=str(folder), **BACKENDS[backend], **SIZES))[0]


def request(id, image, max_tokens=6):
    rng, tiles = np.random.default_rng(image), []
    for first in STARTS:
        pixels = rng.bytes(SIDE * SIDE * 3)
        tiles.append(ImageTile(first, first + TOKENS, SIDE, SIDE, pixels, sha256(pixels).digest()))
    prompt = np.random.default_rng(0).integers(3, 200, 134).tolist()
    return Generate(id, prompt, max_tokens, Sampling(temperature=0, top_logprobs=3), tiles=tuple(tiles))


def logprobs(outputs):
    return np.array([[top[1] for top in token.top] for output in outputs for token in output.tokens])


def alone(runner, image, max_tokens=6):
    return logprobs(drain(StepLoop(runner), request(0, image, max_tokens))[0])


@pytest.mark.parametrize(("backend", "bound"), [("numpy", 1e-4), ("cpu", 1e-4), ("emulator", 0.002)])
def test_chunks_hits_and_batching_change_no_answer(folder, backend, bound):
    runner = start(folder, backend)
    expected = [alone(runner, image, 1) for image in (0, 1)]
    assert np.abs(expected[0] - expected[1]).max() > 5 * bound

    loop = StepLoop(runner, replace(runner.limits, slots=4, step_tokens=32))
    for turn, hit in enumerate((0, 128)):
        outputs = drain(loop, request(0, 0, 1), request(1, 1, 1))
        for image in (0, 1):
            assert outputs[image][0].cached_tokens == hit, turn
            assert np.abs(logprobs(outputs[image]) - expected[image]).max() < bound


def test_a_preempted_request_encodes_its_images_again(folder):
    runner = start(folder, "numpy")
    expected = [alone(runner, image, 120) for image in range(3)]
    loop = StepLoop(runner, replace(runner.limits, pages=9))
    outputs = drain(loop, *(request(image, image, 120) for image in range(3)))
    assert loop.preemptions
    for image in range(3):
        assert np.abs(logprobs(outputs[image]) - expected[image]).max() < 1e-4


def test_a_tile_is_encoded_once_however_it_is_cut_and_not_at_all_within_a_hit(folder, monkeypatch):
    runner = start(folder, "numpy")
    encoded, encode = [], Encoder.encode
    monkeypatch.setattr(Encoder, "encode", lambda self, pixels: encoded.append(1) or encode(self, pixels))
    loop = StepLoop(runner, replace(runner.limits, slots=1, step_tokens=3))
    drain(loop, request(0, 0), request(1, 1))
    assert len(encoded) == 2 * len(STARTS)
    drain(loop, request(0, 0))
    assert len(encoded) == 2 * len(STARTS) + 1  # the one that goes on past the hit


def test_two_ranks_answer_as_one(folder):
    runner = start(folder, "numpy")
    with on_ranks(folder, 2, **NUMPY, **SIZES) as (ranks, _):
        assert np.abs(alone(ranks, 0) - alone(runner, 0)).max() < 1e-4
