"""From `--device` to the decoder and the arrays that a run works with."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, cast

import numpy as np

from ... import NybbleError
from ...gpu.cpu.device import CpuDevice
from ...gpu.cuda.device import KernelDevice
from ...gpu.driver import Driver
from ...models.config import ModelConfig
from ...models.weights import ModelWeights
from ...quant.weights.arrays import Arrays, NoCublas, gpu_arrays
from ...quant.weights.stepper import Stepper, Windows, capacity_for, embed, layer_of
from ...server.engine.startup.plan.device_info import host_bytes, is_gpu, usable_bytes
from ...server.engine.startup.plan.planner import activation_type
from ...server.engine.startup.plan.remedies import gib

log = logging.getLogger(__name__)

MAX_DISAGREEMENT = 0.1  # with the CPU, in what a layer adds to the residual. bfloat16 comes within 0.02.


def require_memory(driver: Driver | None, working: int, residuals: int) -> None:
    """Both are in bytes. The residuals stay on the host, and the work is on the GPU if there is one."""
    on_host = residuals
    if driver is None or not is_gpu(driver):
        on_host += working
    elif working + residuals * driver.card.integrated > (free := usable_bytes(driver)):
        raise NybbleError(
            f"one layer needs about {gib(working)} of the GPU, which has {gib(free)} free: "
            "lower --batch-size, or use --method rtn or --device cpu"
        )
    if on_host > (memory := host_bytes()):
        raise NybbleError(
            f"the run needs about {gib(on_host)} of memory, {gib(residuals)} of it for the text, and "
            f"may take {gib(memory)}: lower --calib-samples, --calib-seqlen or --batch-size"
        )


@contextmanager
def open_stepper(
    driver: Driver | None, config: ModelConfig, weights: ModelWeights, windows: Windows, batch: int
) -> Iterator[Stepper]:
    """For windows as long as these. Kernels are first tried on one of them."""
    length = windows.shape[1]
    if driver is None:
        yield _on_cpu(config, length, batch)
        return
    device = KernelDevice(
        driver, activation_type("auto", config, weights, driver.card), capacity_for(config, length, batch)
    )
    with ExitStack() as stack:
        stepper = Stepper(device, _open_arrays(stack, device), config, length, batch)
        _compare_with_cpu(stepper, weights, windows[:1])
        try:
            yield stepper
        except MemoryError as error:  # the base of CuPy's own
            raise NybbleError(
                f"{error}: repeat the command with a lower --batch-size, or --device cpu"
            ) from None


def _on_cpu(config: ModelConfig, length: int, batch: int) -> Stepper:
    device = CpuDevice(capacity_for(config, length, batch))
    return Stepper(device, Arrays(device), config, length, batch)


def _open_arrays(stack: ExitStack, device: KernelDevice) -> Arrays:
    if is_gpu(device.driver):
        import cupy

        try:
            return stack.enter_context(gpu_arrays(device, cupy, cast(Any, device.driver).stream_handle()))
        except NoCublas as error:
            extra = f"cublas{cupy.cuda.driver.get_build_version() // 1000}"
            log.warning(
                "The algebra runs on the CPU, which is slow: install nybble's %s extra (%s)", extra, error
            )
    return Arrays(device)


def _compare_with_cpu(stepper: Stepper, weights: ModelWeights, window: Windows) -> None:
    """The report runs on the same kernels, so it could not show a fault of theirs."""
    start = embed(weights, window)
    ours, theirs = start.copy(), start.copy()
    for each, residuals in ((stepper, ours), (_on_cpu(stepper.config, window.shape[1], 1), theirs)):
        with layer_of(weights, 0) as first:
            for block in first:
                each.advance(block, residuals)
    error, size = np.linalg.norm(ours - theirs), np.linalg.norm(theirs - start)
    if not error <= MAX_DISAGREEMENT * size:
        raise NybbleError(
            f"on {stepper.device.description}, the first layer is off by {error / size:.0%} from the "
            "CPU's: use --device cpu, and run `nybble gpu-check`"
        )
