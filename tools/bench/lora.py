"""`nybble bench lora`: decoding a batch that mixes LoRA adapters, beside the same batch on the base."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import click
import msgspec
import numpy as np
from safetensors.numpy import save_file

from ... import NybbleError
from ...gpu.lora import MAX_RANK
from ...gpu.sampling import Sampling
from ...gpu.spans import PAGE_TOKENS, pages_for
from ...models.adapters.adapter import adaptable
from ...models.adapters.source import WEIGHT_FILES
from ...models.checkpoint.model_files import ADAPTER
from ...models.config import ModelConfig, read_config
from ...server.engine.ipc.messages import Generate
from ...server.engine.loop import StepLoop
from ...server.engine.runner import Runner
from ...server.engine.startup.start import start_runner
from ..options import device_flag, dtype_flag, random_weights_flag, threads_flag
from .decode import SPARE_TOKENS, require_room, start_decoding, step
from .flags import context_flag, json_flag
from .report import BenchSetup, warning_for
from .tables import columns, figure, json_text
from .timing import host_seconds


class LoraSpeed(msgspec.Struct):
    device: str
    base: list[float]  # tokens a second, in each round
    adapted: list[float]
    share: float  # the median of the rounds' ratios


@click.command()
@click.argument("model")
@random_weights_flag
@device_flag
@dtype_flag
@threads_flag
@context_flag
@click.option("--batch", type=click.IntRange(1, 512), metavar="N", default=16, help="Requests at once.")
@click.option("--adapters", type=click.IntRange(1, 64), metavar="N", default=4, help="Adapters in the batch.")
@click.option("--rank", type=click.IntRange(1, MAX_RANK), metavar="N", default=16, help="Of each adapter.")
@click.option("--steps", type=click.IntRange(1, 1024), metavar="N", default=16, help="Steps in a round.")
@click.option("--rounds", type=click.IntRange(1, 100), metavar="N", default=7, help="Of each, in turn.")
@json_flag
def lora(batch: int, adapters: int, rank: int, steps: int, rounds: int, as_json: bool, **flags: Any) -> None:
    """Time decoding of MODEL with random adapters on every projection, as a share of its speed with none."""
    setup = BenchSetup.of(peers=False, peer_python=None, **flags)
    config, context = read_config(Path(setup.options.folder)), setup.context
    step_tokens = max(setup.backend.profile.step_tokens, 2 * batch)
    # The first requests decode while the prompts of the last are read.
    session_len = context + steps + SPARE_TOKENS + 2 * batch * context // step_tokens
    if session_len > config.context:
        raise NybbleError(
            f"this needs {session_len} tokens, and the model takes {config.context}: lower --context"
        )
    with TemporaryDirectory() as name:
        # Each copy has a slot of its own, so equal values save no time.
        _write_adapter(Path(name), setup.options.folder, config, rank)
        options = msgspec.structs.replace(
            setup.options,
            adapters={str(index): name for index in range(adapters)},
            adapter_slots=adapters,
            session_len=session_len,
            max_batch_size=batch,
            step_tokens=step_tokens,
            kv_tokens=2 * batch * pages_for(session_len) * PAGE_TOKENS,
        )
        runner, _ = start_runner(options, setup.backend)
    require_room(runner.limits, batch)
    loop, base, adapted = StepLoop(runner), [], []
    for _ in range(rounds):
        base.append(_speed(runner, loop, [None] * batch, context, steps))
        adapted.append(_speed(runner, loop, [index % adapters for index in range(batch)], context, steps))
    ratios = [ours / theirs for ours, theirs in zip(adapted, base, strict=True)]
    speed = LoraSpeed(runner.decoder.device.description, base, adapted, median(ratios))
    row = {
        "device": speed.device,
        "base, tok/s": figure(median(base)),
        "with adapters": figure(median(adapted)),
        "share": f"{speed.share:.0%}",
        "by round": f"{min(ratios):.0%} to {max(ratios):.0%}",
    }
    table = "\n".join(filter(None, [warning_for(setup.backend), columns([row])]))
    click.echo(json_text(speed) if as_json else table)


def _write_adapter(folder: Path, base: str, config: ModelConfig, rank: int) -> None:
    rng, tensors = np.random.default_rng(0), {}
    for module, (outputs, inputs) in {each.module: each.module_shape for each in adaptable(config)}.items():
        tensors[f"{module}.lora_A.weight"] = rng.normal(0, inputs**-0.5, (rank, inputs)).astype(np.float16)
        tensors[f"{module}.lora_B.weight"] = rng.normal(0, 0.01, (outputs, rank)).astype(np.float16)
    save_file(tensors, folder / WEIGHT_FILES[0])
    (folder / ADAPTER).write_text(json.dumps({"r": rank, "base_model_name_or_path": base}))


def _speed(runner: Runner, loop: StepLoop, adapters: Sequence[int | None], context: int, steps: int) -> float:
    """Tokens a second, once all are decoding. After the first round, the prompts are in the prefix cache."""
    prompts = np.random.default_rng(0).integers(
        runner.decoder.config.vocab_size, size=(len(adapters), context)
    )
    requests = [
        Generate(id, prompt.tolist(), 1, Sampling(temperature=0), adapter=adapter)
        for id, (prompt, adapter) in enumerate(zip(prompts, adapters, strict=True))
    ]
    start_decoding(loop, requests, runner.limits.session_len - context)
    seconds = host_seconds(lambda: [step(loop) for _ in range(steps)])
    for request in requests:
        loop.cancel(request.id)
    while loop.busy:
        loop.step()
    return len(requests) * steps / seconds
