"""The `ranks` stage: real NCCL ranks with their graphs, on one card, and on two if there are more."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from ....gpu.cuda.detect import count_gpus
from ....server.engine.distributed.group import RankGroup
from ....server.engine.distributed.launch import start_model
from ....server.engine.ipc.messages import EngineOptions
from ....server.engine.startup.plan.device_info import SPARE_BYTES, held_bytes
from ....server.engine.startup.plan.remedies import gib
from ...dev.synthetic.decoder import write_checkpoint
from ..check import Check, CheckSkipped, Target
from ..scoring import KV_TOKENS, against_cpu, self_check_must_pass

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
    yield Check("two ranks on one card", partial(_two_ranks, target, (0, 0)))
    yield Check("two ranks on two cards", partial(_two_ranks, target, (0, 1)))


def _two_ranks(target: Target, devices: tuple[int, int]) -> str:
    """A clean self-check includes replaying the graphs, collectives and all, to the bits of eager steps."""
    if max(devices) and (not target.on_gpu or (count_gpus() or 0) < 2):
        raise CheckSkipped("this needs two GPUs")
    folder = write_checkpoint(Path(tempfile.mkdtemp(dir=target.scratch)), **MODEL)
    options = EngineOptions(
        folder=str(folder),
        device=target.device,
        kv_tokens=KV_TOKENS,
        max_batch_size=4,
        step_tokens=256,
        tp=2,
        devices=devices,
        gpu_memory_gib=4,
    )
    free_before = target.driver.free_bytes()
    with self_check_must_pass(target):
        runner, _ = start_model(options)
    assert isinstance(runner, RankGroup)
    try:
        found = against_cpu(runner, folder)
        taken = (free_before - target.driver.free_bytes()) // devices.count(0)
    finally:
        runner.children.end()
    if target.on_gpu:  # no fault if it is more: a running server measures this, and only `plan` guesses
        allowed = held_bytes(2) + SPARE_BYTES + MODEL_BYTES
        found += f"; a rank takes {gib(taken)} of its card, and `nybble plan` allows for {gib(allowed)}"
    return found
