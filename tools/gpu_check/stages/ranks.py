"""The `ranks` stage: real NCCL ranks with their graphs, on one GPU, and on two if there are more."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ....gpu.cuda.backend import SPARE_BYTES, held_bytes
from ....gpu.cuda.detect import count_gpus
from ....server.engine.distributed.group import RankGroup
from ....server.engine.executor import start_model
from ....server.engine.startup.plan.advice import gib
from ...dev.synthetic.decoder import write_checkpoint
from ..check import Check, CheckSkipped, Target
from ..scoring import against_cpu, engine_options, self_check_must_pass

# Nothing divides by two: 5 heads on one KV head, 5 groups in the MLP, and an odd vocabulary.
MODEL: dict[str, Any] = {
    "model_type": "qwen2",
    "group_size": 64,
    "num_attention_heads": 5,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "intermediate_size": 320,
    "vocab_size": 333,
}
MODEL_BYTES = 64 << 20  # more than it allocates, with its graphs


def checks(target: Target) -> Iterator[Check]:
    yield Check("two ranks on one card", _two_ranks, target, (0, 0))
    yield Check("two ranks on two cards", _two_ranks, target, (0, 1))


def _two_ranks(target: Target, devices: tuple[int, int]) -> str:
    """A clean self-check includes CUDA graphs, with their collectives, matching eager steps bit for bit."""
    if max(devices) and (not target.on_gpu or (count_gpus() or 0) < 2):
        raise CheckSkipped("this needs two GPUs")
    folder = write_checkpoint(target.new_folder(), **MODEL)
    sizes = {"max_batch_size": 4, "step_tokens": 256, "gpu_memory_gib": 4}
    options = engine_options(folder, target.device, tp=2, devices=devices, **sizes)
    free_before = target.driver.free_bytes()
    with self_check_must_pass(target):
        runner, _ = start_model(options)
    assert isinstance(runner, RankGroup)
    try:
        found = against_cpu(runner, folder)
        taken = (free_before - target.driver.free_bytes()) // devices.count(0)
    finally:
        runner.supervisor.end()
    if target.on_gpu:  # more is no failure: a running server measures this, and only `plan` estimates it
        allowed = held_bytes(2) + SPARE_BYTES + MODEL_BYTES
        found += f"; a rank takes {gib(taken)} of its card, and `nybble plan` allows for {gib(allowed)}"
    return found
