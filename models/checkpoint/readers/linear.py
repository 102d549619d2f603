"""A linear layer of a checkpoint: the reader that its tensors call for, and its bias."""

from __future__ import annotations

import logging
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from .... import NybbleError
from ....gpu.formats.base import Cut, Weight
from ....gpu.formats.int4 import Int4Format
from ..inventory import FLOATS, Inventory
from ..methods.rules import Place
from ..quantization import Quantization, count_groups
from ..scheme import Scheme
from .base import MatrixReader, as_index, finite
from .dense import DenseReader
from .floats import Fp4Reader, Fp8Reader
from .int4 import Int4Reader
from .int8 import Int8Reader
from .w8a8 import W8A8Reader

log = logging.getLogger(__name__)

READERS: dict[str, type[Int4Reader | Int8Reader | W8A8Reader | Fp8Reader | Fp4Reader]] = {
    "int4": Int4Reader,
    "int8": Int8Reader,
    "w8a8": W8A8Reader,
    "fp8": Fp8Reader,
    "nvfp4": Fp4Reader,
    "mxfp4": Fp4Reader,
}
MATRICES = ("weight", "qweight", "weight_packed")  # a linear layer has one of these


def has_matrix(inventory: Inventory, name: str) -> bool:
    return any(f"{name}.{matrix}" in inventory for matrix in MATRICES)


class LinearReader:
    """Its own tensors say whether a layer is quantized: tools leave some as they were.

    If it is `fed_in_order`, what feeds it follows `sorted_inputs`, and a cut's inputs count in that order.
    """

    def __init__(
        self,
        inventory: Inventory,
        name: str,
        shape: tuple[int, int],
        how: Quantization | None,
        *,
        biased: bool = False,
        fed_in_order: bool = False,
        place: Place = "layer",
    ) -> None:
        (outputs, inputs), has_bias = shape, biased or (f"{name}.bias" in inventory and place != "embedding")
        self._declared, self._outputs = biased, outputs
        self._bias = inventory.take(f"{name}.bias", FLOATS, (outputs,)) if has_bias else None
        self.module: MatrixReader
        if (scheme := _find_scheme(inventory, name, shape, how, place)) is None:
            self.module = DenseReader(inventory, name, outputs, inputs, has_bias)
            return

        stored, reader = scheme.stored(shape, has_bias, fed_in_order=fed_in_order), READERS[scheme.kind]
        if isinstance(stored.format, Int4Format):
            count_groups(
                name, outputs, inputs, scheme.group if scheme.packing == "awq" and scheme.group else 8
            )
        elif scheme.kind == "int4":
            reader = Int8Reader
        suffix, dtypes, packed_shape = reader.codes_of(scheme, outputs, inputs)
        self.module = reader(
            inventory, name, inventory.take(f"{name}.{suffix}", dtypes, packed_shape), scheme, stored
        )
        if f"{name}.weight_shape" in inventory:
            inventory.take(f"{name}.weight_shape", ("I64", "I32"), (2,))

    def read(self, cut: Cut, rows: NDArray[np.intp] | None = None) -> Weight:
        """`rows` has the stored row of each output, if they are not the same."""
        own = (np.arange(self._outputs) if rows is None else rows)[cut.outputs.start : cut.outputs.stop]
        bias = self._read_bias()
        return replace(self.module.read(as_index(own), cut), bias=None if bias is None else bias[own])

    def _read_bias(self) -> NDArray[np.float32] | None:
        """Some quantizers write a bias of zeros for a layer that has none."""
        if self._bias is None:
            return None
        bias = finite(self._bias)
        if self._declared:
            return bias
        if not bias.any():
            return None
        log.warning("applying %s, although config.json declares no such bias", self._bias.name)
        return bias


def _find_scheme(
    inventory: Inventory, name: str, shape: tuple[int, int], how: Quantization | None, place: Place
) -> Scheme | None:
    """The one that the config gives the module, unless its codes fit only another that the config has.

    That allows for a config that spells its modules otherwise. The scales must still fit the scheme.
    """
    if inventory.dtype_of(f"{name}.weight") in FLOATS:
        return None
    if how is None:
        in_bytes = inventory.dtype_of(f"{name}.weight") in ("I8", "U8", "F8_E4M3")
        if in_bytes or any(f"{name}.{matrix}" in inventory for matrix in MATRICES[1:]):
            raise NybbleError(
                f"{inventory.folder}: {name} is quantized, but config.json has no quantization_config"
            )
        return None
    fitting = [scheme for scheme in how.rules.schemes if _has_codes(inventory, name, shape, scheme)]
    if len(fitting) == 1:
        return fitting[0]
    declared = how.scheme_of(name, place)
    return declared if declared in fitting or not fitting else fitting[0]


def _has_codes(inventory: Inventory, name: str, shape: tuple[int, int], scheme: Scheme) -> bool:
    suffix, dtypes, packed_shape = READERS[scheme.kind].codes_of(scheme, *shape)
    return inventory.has(f"{name}.{suffix}", dtypes, packed_shape)
