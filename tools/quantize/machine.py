"""The decoder and the arrays that a run works with, on its back end."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import cast

import numpy as np

from ... import NybbleError
from ...gpu.backend import Backend
from ...gpu.cpu.device import CpuDevice
from ...gpu.cuda.device import KernelDevice
from ...gpu.device import Device
from ...gpu.host import host_bytes
from ...models.config import ModelConfig
from ...models.weights import ModelWeights
from ...quant.weights.arrays import Arrays, NoCublas, gpu_arrays
from ...quant.weights.stepper import Stepper, capacity_for, layer_of
from ...quant.weights.streams import Windows, embed
from ...server.engine.startup.plan.advice import gib
from ...server.engine.startup.plan.planner import needs_range

log = logging.getLogger(__name__)

MAX_DISAGREEMENT = 0.1  # with the CPU, in what a layer adds to the residual. bfloat16 comes within 0.02.


def require_memory(backend: Backend, working: int, residuals: int) -> None:
    """Both are in bytes. The residuals stay on the host, and the work is on the GPU if there is one."""
    on_host = residuals
    if (free := backend.cupy_bytes(residuals)) is None:
        on_host += working
    elif working > free:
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
    backend: Backend, config: ModelConfig, weights: ModelWeights, windows: Windows, batch: int
) -> Iterator[Stepper]:
    """For windows as long as these. Kernels are first checked on one of them."""
    length = windows.shape[1]
    device = backend.calibration_device(capacity_for(config, length, batch), needs_range(config, weights))
    with ExitStack() as stack:
        stepper = Stepper(device, _open_arrays(stack, backend, device), weights, length, batch)
        if not device.is_reference:
            _compare_with_cpu(stepper, weights, windows[:1])
        try:
            yield stepper
        except MemoryError as error:  # the base of CuPy's own
            raise NybbleError(
                f"{error}: repeat the command with a lower --batch-size, or --device cpu"
            ) from None


def _open_arrays(stack: ExitStack, backend: Backend, device: Device) -> Arrays:
    if (stream := backend.cupy_stream()) is not None:
        import cupy

        try:
            return stack.enter_context(gpu_arrays(cast(KernelDevice, device), cupy, stream))
        except NoCublas as error:
            extra = f"cublas{cupy.cuda.driver.get_build_version() // 1000}"
            log.warning(
                "The algebra runs on the CPU, which is slow: install nybble's %s extra (%s)", extra, error
            )
    return Arrays(device)


def _compare_with_cpu(stepper: Stepper, weights: ModelWeights, window: Windows) -> None:
    """The report runs on the same kernels, so it could not show a fault of theirs."""
    start, config, length = embed(weights, window), stepper.config, window.shape[1]
    cpu = CpuDevice(capacity_for(config, length, 1))
    kinds = [tuple(map(type, layer)) for layer in config.layers]
    for index in map(kinds.index, dict.fromkeys(kinds)):  # the first layer of each kind
        ours, theirs = start.copy(), start.copy()
        for each, residuals in ((stepper, ours), (Stepper(cpu, Arrays(cpu), weights, length, 1), theirs)):
            with layer_of(weights, index) as layer:
                for block in layer:
                    each.advance(block, residuals)
        error, size = (np.linalg.norm((theirs - each)[..., : config.hidden]) for each in (ours, start))
        if not error <= MAX_DISAGREEMENT * size:
            raise NybbleError(
                f"on {stepper.device.description}, {f'layer {index}' if index else 'the first layer'} is off "
                f"by {error / size:.0%} from the CPU's: use --device cpu, and run `nybble gpu-check`"
            )
