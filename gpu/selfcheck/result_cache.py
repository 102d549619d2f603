"""Caches a clean pass, so that the same kernels, shapes, card and driver are checked once."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence

from ... import __version__
from ..cache import cache_folder, find_sealed, remember
from ..cpu.native.device import NativeDevice
from ..cuda.device import KernelDevice
from ..device import MatmulUse


class SelfCheckResult:
    """A failure is never kept: it is found, and warned of, at every start."""

    def __init__(
        self, device: KernelDevice | NativeDevice, uses: Sequence[MatmulUse], claim: str = "kernels"
    ) -> None:
        shapes = [(use.matrix.shape, use.matrix.bias is not None) for use in uses]
        subject = (claim, __version__, _what_runs(device), device.capacity, shapes)
        self._path = cache_folder("self-checks") / hashlib.sha256(repr(subject).encode()).hexdigest()

    def passed_before(self) -> bool:
        return find_sealed(self._path) is not None

    def record_pass(self) -> None:
        remember(self._path, b"passed")


def _what_runs(device: KernelDevice | NativeDevice) -> object:
    if isinstance(device, NativeDevice):  # the library's name does not tell which compiler made it
        return hashlib.sha256(device.library.path.read_bytes()).digest(), device.description, device.kv_dtype
    return device.kernels.digests(), device.matmuls.cublas_version, device.matmuls.winners, device.driver.card
