"""The checks of LoRA's kernels, in the `kernels` stage."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ...gpu.cuda.device import KernelDevice
from ...gpu.device import Epilogue
from ...gpu.lora import BASE, MAX_RANK, LoraCapacity
from ...gpu.selfcheck.lora import MAX_INPUTS, MAX_SLOTS, LoraUse, lora_uses, use_error_ratio
from ...models.blocks.residual import FUSED_NORM_ROWS
from ...models.config import ModelConfig
from ..bench import workloads
from ..bench.workloads import Workload
from .builds import Build, repeat
from .check import Check, Target
from .comparisons import RAGGED, Errors
from .shapes import half_types


def lora_checks(target: Target, config: ModelConfig, rows: int, repeats: int) -> Iterator[Check]:
    capacity = replace(RAGGED, rows=rows, lora=LoraCapacity(MAX_SLOTS, MAX_RANK))
    ragged_rows = min(rows, RAGGED.rows)
    for half in half_types(target.driver.card):
        build = Build(target.driver, half, capacity)
        yield build.compare("LoRA", _errors, lora_uses(MAX_INPUTS), [1, ragged_rows])
        yield Check(f"repeats of LoRA, {half.name}", repeat, build, _mixed_step, repeats)
    invariant = Build(target.driver, half, replace(capacity, rows=ragged_rows, batch_invariant=True))
    yield invariant.compare("LoRA with --batch-invariant", _errors, lora_uses(MAX_INPUTS), [16])
    counts = [FUSED_NORM_ROWS, 16, min(rows, 512)] if target.on_gpu else [FUSED_NORM_ROWS]
    yield build.compare("LoRA on a layer's projections", _errors, _projections(config), counts)


def _projections(config: ModelConfig) -> list[LoraUse]:
    uses = []
    for block in config.layers[0]:
        for name, matrices in block.projections.items():
            cuts = [matrix.cut for matrix in matrices.values()]
            epilogue = {"qkv": Epilogue.ACTIVATION, "gate_up": Epilogue.SWIGLU}.get(name, Epilogue.PARTIAL)
            widths = tuple(len(cut.outputs) for cut in cuts)
            uses.append(LoraUse(len(cuts[0].inputs), widths, epilogue, normed=name == "qkv"))
    return uses


def _errors(device: KernelDevice, uses: list[LoraUse], counts: list[int]) -> Errors:
    return {
        f"{rows} x {use.inputs} to {use.widths}, {use.epilogue.name}": use_error_ratio(device, use, rows)
        for use in uses
        for rows in counts
    }


def _mixed_step(device: KernelDevice) -> Workload:
    use = LoraUse(MAX_INPUTS, (256, 256), Epilogue.SWIGLU)
    return workloads.lora(device, use, np.array([[16, 16], [64, 8]]), [0, 1, BASE, 0])
