"""Caches a clean pass, so that the same kernels, shapes, card and driver are checked once."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence

from ... import __version__
from ..cache import cache_folder, find_sealed, remember
from ..device import Device, MatmulUse


class SelfCheckResult:
    """A failure is never kept: it is found, and warned of, at every start."""

    def __init__(self, device: Device, claim: str, uses: Sequence[MatmulUse] = ()) -> None:
        matmuls = [(use.matrix.shape, use.matrix.bias is None, use.epilogues, use.normed) for use in uses]
        subject = (claim, __version__, device.fingerprint(), device.capacity, matmuls)
        self._path = cache_folder("self-checks") / hashlib.sha256(repr(subject).encode()).hexdigest()

    def passed_before(self) -> bool:
        return find_sealed(self._path) is not None

    def record_pass(self) -> None:
        remember(self._path, b"passed")
