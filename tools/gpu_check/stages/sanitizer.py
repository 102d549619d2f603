"""The `sanitizer` stage: NVIDIA's compute-sanitizer on the kernels, at small shapes.

The program under test is this module: `python -m nybble.tools.gpu_check.stages.sanitizer DEVICE`.
"""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import replace
from itertools import cycle

from ....gpu.choice import open_backend
from ....gpu.cuda.backend import KernelBackend
from ....gpu.cuda.delta_net import OLDEST_ARCH
from ....gpu.cuda.wide_attention import WIDE_SHARED_BYTES
from ....gpu.device import KernelNeeds
from ....gpu.formats.dense import DENSE
from ....gpu.formats.int4 import Int4Format
from ....gpu.kv_cache import KV_BITS
from ....gpu.lora import LoraCapacity
from ....gpu.selfcheck.delta_net import SHORT_SPANS, delta_net_error_ratio, long_spans
from ....gpu.selfcheck.kernels import LORA_ROWS
from ....gpu.selfcheck.lora import lora_error_ratio
from ..check import Check, CheckFailed, CheckSkipped, Target
from ..comparisons import (
    attention_errors,
    judge,
    matmul_variants,
    other_errors,
    ragged_with,
    variant_errors,
    wgmma_attention_errors,
)
from ..shapes import half_types
from .wide import small_wide_errors

TOOLS = {
    # The bindings probe the driver for calls that it may lack. Our own calls raise when they fail.
    "memcheck": ["--report-api-errors", "no"],
    "racecheck": [],
    "synccheck": [],
}
LINES_SHOWN = 20


def checks(target: Target) -> Iterator[Check]:
    for tool in TOOLS:
        yield Check(tool, _sanitize, target, tool)


def _sanitize(target: Target, tool: str) -> str:
    if not target.on_gpu:
        raise CheckSkipped("compute-sanitizer needs a GPU: use --device cuda. The emulator has such checks")
    options = ["--tool", tool, "--error-exitcode", "1", "--print-limit", "20", *TOOLS[tool]]
    command = [_find_sanitizer(), *options, sys.executable, "-P", "-m", __name__, target.device]
    run = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)
    print(run.stdout)
    if "Device not supported" in run.stdout:
        raise CheckSkipped("compute-sanitizer does not support this GPU: update it, and run in no sandbox")
    # A race that is only a warning leaves the exit status at 0.
    clean = re.search(r"\w+ SUMMARY: 0 (errors|hazards).*", run.stdout)
    if clean and run.returncode == 0:
        return clean[0]
    lines = run.stdout.splitlines()
    shown = lines if len(lines) <= LINES_SHOWN else [*lines[: LINES_SHOWN - 4], "...", *lines[-3:]]
    raise CheckFailed("\n".join([f"exit status {run.returncode}", *shown]))


def _find_sanitizer() -> str:
    home = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    places = [*os.get_exec_path(), f"{home}/bin", f"{home}/compute-sanitizer"]
    if found := shutil.which("compute-sanitizer", path=os.pathsep.join(places)):
        return found
    raise CheckSkipped(
        f"compute-sanitizer is not on PATH or under {home}: install the CUDA toolkit, or set CUDA_HOME"
    )


def run_small_shapes(backend: KernelBackend) -> None:
    """Each tiling with 4-bit and 16-bit weights, each head size, LoRA and the delta net, in either type."""
    formats, card = (Int4Format(128), DENSE), backend.driver.card
    for half, format, head_size in zip(cycle(half_types(card)), formats, (128, 64), strict=False):
        recurrent = int(format == DENSE and card.arch >= OLDEST_ARCH)
        capacity = replace(
            ragged_with(head_size=head_size),
            delta_key_heads=recurrent,
            delta_value_heads=2 * recurrent,
            lora=LoraCapacity(3, 64),
        )
        device = backend.open_device(KernelNeeds(half, capacity, {DENSE, format}, KV_BITS))
        errors = other_errors(device) | attention_errors(device, context=260)
        errors["LoRA"] = lora_error_ratio(device, LORA_ROWS)
        if card.has_wgmma:
            errors |= {f"wgmma {name}": x for name, x in wgmma_attention_errors(device, context=260).items()}
        if recurrent:
            cases = {"short": SHORT_SPANS, "long": long_spans(capacity.rows, thorough=True)}
            errors |= {
                f"delta net, {name}": delta_net_error_ratio(device, each) for name, each in cases.items()
            }
        if format != DENSE and card.shared_bytes >= WIDE_SHARED_BYTES:
            errors |= small_wide_errors(backend.driver, half)
        for variant in matmul_variants(format, card):
            errors |= variant_errors(device, variant)
        print(f"{half.name}: {judge(errors)}", flush=True)


if __name__ == "__main__":
    opened = open_backend(sys.argv[1])
    assert isinstance(opened, KernelBackend)
    run_small_shapes(opened)
