"""FP8 and FP4 matrices. Every tool stores their codes alike, in rows, and they differ in the scales.

FP8    weight = code * `weight_scale`, which the method `fp8` calls `weight_scale_inv`
NVFP4  weight = code * `weight_scale` * ModelOpt's `weight_scale_2`, or / `weight_global_scale`
MXFP4  weight = code * 2^(`weight_scale` - 127)
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .... import NybbleError
from ....gpu.formats.base import Cut, Floats, Weight
from ....gpu.formats.dense import DenseFormat, as_dense
from ....gpu.formats.fp4 import Mxfp4Weight, Nvfp4Weight
from ....gpu.formats.fp8 import Fp8Weight
from ..inventory import FLOATS, Inventory
from ..scheme import Scheme
from ..stored_matrix import StoredMatrix
from ..stored_tensor import StoredTensor
from .base import Codes, Index, MatrixReader, finite, with_inputs

E8M0 = ("U8", "F8_E8M0")
SCALAR = (), (1,), (1, 1)
NAN_E4M3, NAN_E8M0 = 0x7F, 0xFF  # an E4M3's sign may be either


class Fp8Reader(MatrixReader):
    def __init__(
        self, inventory: Inventory, name: str, codes: StoredTensor, how: Scheme, stored: StoredMatrix
    ) -> None:
        self.stored, self._name, self._codes = stored, name, codes
        outputs, inputs = codes.shape
        blocks = rows, columns = -(-outputs // (how.rows or outputs)), -(-inputs // (how.group or inputs))
        shapes: list[tuple[int, ...]] = [blocks, (rows, 1, columns, 1)]  # the second is ModelOpt's
        shapes += [*SCALAR] if blocks == (1, 1) else [(rows,)] if columns == 1 else []
        if how.packing == "fp8" and not how.rows:  # its config does not tell a tensor's from a channel's
            shapes += [(outputs, 1), (outputs,)]
        inverse, plain = f"{name}.weight_scale_inv", f"{name}.weight_scale"
        named = (
            inverse if inverse in inventory or (how.packing == "fp8" and plain not in inventory) else plain
        )
        self._scales = inventory.take(named, (*FLOATS, *E8M0), *shapes)
        self._block_rows = how.rows or (1 if self._scales.shape[:1] == (outputs,) else outputs)
        self._columns, self._group = columns, None if stored.per_channel else how.group

    @staticmethod
    def codes_of(how: Scheme, outputs: int, inputs: int) -> Codes:
        return Codes("weight", ("F8_E4M3",), (outputs, inputs))

    def read(self, rows: Index, cut: Cut) -> Weight:
        codes, stored = _bytes(self._codes)[rows], self.stored
        blocks = np.arange(self._codes.shape[0])[rows] // self._block_rows
        scales = self._scale_values().reshape(-1, self._columns)[blocks]
        _refuse_nan_e4m3(self._codes, codes[:, cut.slices[1]])
        weight = with_inputs(Fp8Weight(self._name, codes, scales, self._group), cut)
        return as_dense(weight) if isinstance(stored.format, DenseFormat) else weight

    def _scale_values(self) -> Floats:
        if self._scales.dtype not in E8M0:
            return finite(self._scales)
        powers: Floats = np.ldexp(np.float32(1), _e8m0(self._scales, np.s_[...]).astype(np.int32) - 127)
        return powers


class Fp4Reader(MatrixReader):
    def __init__(
        self, inventory: Inventory, name: str, codes: StoredTensor, how: Scheme, stored: StoredMatrix
    ) -> None:
        self.stored, self._name, self._codes = stored, name, codes
        nvfp4, groups = how.kind == "nvfp4", (codes.shape[0], -(-stored.inputs // stored.group))
        self._scales = inventory.take(f"{name}.weight_scale", ("F8_E4M3",) if nvfp4 else E8M0, groups)
        self._divides = how.packing != "modelopt"
        suffix = "weight_global_scale" if self._divides else "weight_scale_2"
        self._global = inventory.take(f"{name}.{suffix}", FLOATS, *SCALAR) if nvfp4 else None

    @staticmethod
    def codes_of(how: Scheme, outputs: int, inputs: int) -> Codes:
        return Codes(
            "weight" if how.packing == "modelopt" else "weight_packed", ("U8",), (outputs, inputs // 2)
        )

    def read(self, rows: Index, cut: Cut) -> Weight:
        codes, group = _bytes(self._codes)[rows], self.stored.group
        if self._global is None:
            return with_inputs(Mxfp4Weight(self._name, codes, _e8m0(self._scales, rows), group), cut)
        scales = _bytes(self._scales)[rows]
        _refuse_nan_e4m3(self._scales, scales)
        if scales.max() > 0x80:
            raise _fault(self._scales, "a negative scale", "none")
        return with_inputs(
            Nvfp4Weight(self._name, codes, scales, group, self._global_scale(self._global)), cut
        )

    def _global_scale(self, tensor: StoredTensor) -> float:
        """With room for the powers of two that the kernels move into it."""
        value = float(finite(tensor).item())
        if not (2.0**-100 < value < 2.0**100 or (value == 0 and not self._divides)):
            raise _fault(tensor, f"{value:g}", "a scale from 2^-100 to 2^100")
        return 1 / value if self._divides else value


def _bytes(tensor: StoredTensor) -> NDArray[np.uint8]:
    return tensor.array().view(np.uint8)


def _e8m0(tensor: StoredTensor, rows: Any) -> NDArray[np.uint8]:
    if (codes := _bytes(tensor)[rows]).max() == NAN_E8M0:
        raise _fault(tensor, "a NaN code", "finite numbers")
    return np.asarray(codes)


def _refuse_nan_e4m3(tensor: StoredTensor, codes: NDArray[np.uint8]) -> None:
    """One NaN is the largest byte with a sign, and the other the largest without. Neither takes a copy."""
    if codes.view(np.int8).max() == NAN_E4M3 or codes.max() == 0x80 | NAN_E4M3:
        raise _fault(tensor, "a NaN code", "finite numbers")


def _fault(tensor: StoredTensor, found: str, expected: str) -> NybbleError:
    return NybbleError(f"{tensor.path}: {tensor.name} holds {found}, expected {expected}")
