"""Writes compressed-tensors' `pack-quantized` layout, for N outputs, K inputs and G groups in a row:

weight_packed      int32    [N][K · bits / 32]   unsigned codes, the first in a word's lowest bits
weight_scale       float16  [N][G]
weight_zero_point  int32    [N / 8][G]           only in 4 bits. In 8, every zero point is 128.
weight_shape       int64    [2]
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...gpu.formats.base import Weight
from ...gpu.formats.int4 import Int4Weight
from ...gpu.formats.int8 import Int8Weight
from ...gpu.formats.nibbles import pack, unpack_awq
from .scheme import Scheme

LAYOUT = "pack-quantized"


def packed_tensors(parts: Sequence[Weight], order: slice | NDArray[np.intp]) -> dict[str, NDArray[Any]]:
    """By suffix: the parts' outputs end to end, and then put in `order`. They have one format."""
    codes, scales, *zeros = (
        np.concatenate(each)[order] for each in zip(*map(_by_output, parts), strict=True)
    )
    tensors = {"weight_packed": np.ascontiguousarray(codes).view(np.int32), "weight_scale": scales}
    if zeros:
        tensors["weight_zero_point"] = pack(zeros[0].T).T.view(np.int32)
    return tensors | {"weight_shape": np.array([len(codes), parts[0].inputs], np.int64)}


def packed_bytes(scheme: Scheme, shape: tuple[int, int]) -> int:
    outputs, inputs = shape
    groups = outputs * (inputs // (scheme.group or inputs))
    zeros = 0 if scheme.symmetric else groups // 2
    return 4 * outputs * -(-inputs * scheme.bits // 32) + 2 * groups + zeros + 16


def config_groups(schemes: Mapping[str, Scheme]) -> dict[str, Any]:
    """One for each scheme, which names its modules in full."""
    groups = {}
    for number, scheme in enumerate(dict.fromkeys(schemes.values())):
        weights = {"num_bits": scheme.bits, "type": "int", "symmetric": scheme.symmetric, "dynamic": False}
        weights |= (
            {"strategy": "group", "group_size": scheme.group} if scheme.group else {"strategy": "channel"}
        )
        targets = [name for name, each in schemes.items() if each == scheme]
        groups[f"group_{number}"] = {"format": LAYOUT, "weights": weights, "targets": targets}
    return groups


def _by_output(weight: Weight) -> list[NDArray[Any]]:
    """The packed codes, the scales, and any zero points, which are not yet packed."""
    if isinstance(weight, Int4Weight) and weight.order is None:
        return [pack(unpack_awq(weight.codes).T), weight.scales.T, unpack_awq(weight.zeros).T]
    if isinstance(weight, Int8Weight) and weight.order is None and not weight.zeros.any():
        codes = np.pad(weight.codes.view(np.uint8) ^ 128, ((0, 0), (0, -weight.inputs % 4)))
        return [codes, weight.scales.astype(np.float16, casting="safe")]
    raise ValueError(f"{weight.name} must be in 4 bits, or in 8 with no zero points, and have no act-order")
