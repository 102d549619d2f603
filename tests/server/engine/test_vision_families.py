"""Each family of vision models, through the engine, against its publisher's code or transformers."""

import json
from hashlib import sha256

import numpy as np
import pytest

from nybble.models.vision.families import VISION_FAMILIES
from nybble.server.engine.ipc.messages import EngineOptions, Generate, ImageTile
from nybble.server.engine.loop import StepLoop
from nybble.server.engine.startup.start import start_runner
from support.devices import GPU_BYTES, AsGpu
from support.draining import drain
from support.ranks import BACKENDS
from support.vision_cases import ANSWERS, CASES

BOUNDS = {"numpy": 1e-3, "cpu": 0.008, "emulator": 0.05}
ALWAYS_EMULATED = ("internvl-internlm2", "internvl-large-llama", "minicpmv")
RUNS = [
    *((name, backend) for name in CASES for backend in ("numpy", "cpu")),
    *(
        pytest.param(name, "emulator", marks=() if name in ALWAYS_EMULATED else pytest.mark.exhaustive)
        for name in CASES
    ),
]


def start(folder, backend, opened=None, **more):
    sizes = {"kv_tokens": 256, "max_batch_size": 2, "step_tokens": 32}
    return start_runner(EngineOptions(folder=str(folder), **BACKENDS[backend], **sizes, **more), opened)[0]


def errors(runner, folder, name, images=0):
    ids, bounds = CASES[name].prompt(folder)
    tiles = tuple(
        ImageTile(*bound, *tile.shape[:2], tile.tobytes(), sha256(tile).digest())
        for bound, tile in zip(bounds, CASES[name].tiles(images), strict=True)
    )
    (outputs,) = drain(StepLoop(runner), Generate(0, ids, 0, score_prompt=True, tiles=tiles)).values()
    got = [token.logprob for output in outputs for token in output.prompt_tokens]
    return np.abs(np.subtract(got, json.loads(ANSWERS.read_text())[name]))


@pytest.mark.parametrize(("name", "backend"), RUNS)
def test_log_probabilities_match_and_depend_on_the_images(tmp_path, caplog, name, backend):
    runner = start(CASES[name].write(tmp_path), backend)
    assert errors(runner, tmp_path, name).max() < BOUNDS[backend]
    assert "WARNING" not in caplog.text
    if backend == "numpy":
        moved = errors(runner, tmp_path, name, images=1)
        assert moved.max() > 20 * BOUNDS["emulator"]
        assert moved[-7:].max() > 5 * BOUNDS["emulator"]  # in the text after them, too


def test_every_family_has_a_case():
    assert {case.family for case in CASES.values()} == set(VISION_FAMILIES)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ALWAYS_EMULATED)
@pytest.mark.parametrize(
    "options", [{}, {"arch": 70}, {"arch": 75}, {"arch": 120}, {"batch_invariant": True}], ids=str
)
def test_they_match_within_a_planned_arena_and_after_the_full_check(tmp_path, name, options):
    opened = AsGpu(memory_bytes=GPU_BYTES, arch=options.get("arch", 90))
    runner = start(CASES[name].write(tmp_path), "emulator", opened, **options)
    assert errors(runner, tmp_path, name).max() < BOUNDS["emulator"]
