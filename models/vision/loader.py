"""Puts an encoder's tensors on a device, by their names in the checkpoint."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ... import NybbleError
from ...gpu.device import Array, Device, Epilogue, MatmulUse, Matrix, upload
from ...gpu.formats.base import blank
from ...gpu.formats.dense import DenseWeight
from ...gpu.vision import LayerNorm
from .tensors import Tensors

ReadParts = Callable[[], Sequence[DenseWeight]]


@dataclass(frozen=True, slots=True)
class EncoderLinear:
    device: Device
    matrix: Matrix
    epilogue: Epilogue

    def __call__(self, x: Array, out: Array) -> None:
        self.device.matmul(x, self.matrix, out, self.epilogue)


class EncoderLoader:
    def __init__(self, device: Device, tensors: Tensors) -> None:
        self.device, self.tensors = device, tensors
        self._kinds: dict[object, tuple[EncoderLinear, ReadParts, int]] = {}

    def floats(self, name: str) -> NDArray[np.float32]:
        values = self.tensors[name].astype(np.float32)
        if not (good := np.isfinite(values)).all():
            raise NybbleError(f"{name} holds {values[~good][0]}, expected finite numbers")
        return values

    def bias(self, module: str) -> NDArray[np.float32] | None:
        return self.floats(f"{module}.bias") if f"{module}.bias" in self.tensors else None

    def weight(self, module: str, gain: str | None = None) -> DenseWeight:
        """A `gain` on its outputs is folded in, in float32. A blank of the memory plan's stays a blank."""
        values, bias = self.tensors[f"{module}.weight"], self.bias(module)
        if gain and any(values.strides):
            gains = self.floats(gain)
            values, bias = values * gains[:, None], None if bias is None else bias * gains
        elif gain:
            values = blank(values.shape, np.float32)
        return DenseWeight(module, values, bias=bias)

    def norm(self, module: str, epsilon: float) -> LayerNorm[Array]:
        gain, bias = upload(self.device, self.floats(f"{module}.weight")), self.bias(module)
        return LayerNorm(gain, None if bias is None else upload(self.device, bias), epsilon)

    def linear(self, read: ReadParts, epilogue: Epilogue, max_rows: int) -> EncoderLinear:
        """The self-check calls `read` again, so that no folded copy stays on the host."""
        linear = EncoderLinear(self.device, self.device.load_matrix(read(), of_encoder=True), epilogue)
        kind = (linear.matrix.shape, linear.matrix.bias is None, epilogue, max_rows)
        self._kinds.setdefault(kind, (linear, read, max_rows))
        return linear

    def module(self, name: str, epilogue: Epilogue, max_rows: int, gain: str | None = None) -> EncoderLinear:
        return self.linear(lambda: [self.weight(name, gain)], epilogue, max_rows)

    def activations(self, rows: int, width: int) -> Array:
        return self.device.empty((rows, width), self.device.dtype)

    def sums(self, rows: int, width: int) -> Array:
        return self.device.empty((rows, width), np.float32)

    def matmul_uses(self) -> list[MatmulUse]:
        """One for each kind of product."""
        return [MatmulUse(it.matrix, read(), (it.epilogue,), rows) for it, read, rows in self._kinds.values()]


def third_of(name: str, values: NDArray[Any], bias: NDArray[np.float32] | None, third: int) -> DenseWeight:
    """The queries', keys' or values' part of a fused projection."""
    own_bias = None if bias is None else np.split(bias, 3)[third]
    return DenseWeight(name, np.split(values, 3)[third], bias=own_bias)
