"""For synthetic checkpoints: a matrix quantized by round to nearest (RTN), as the tensors of each format."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ....gpu.formats.nibbles import pack, pack_awq
from ....models.checkpoint.quantization import Quantization, count_groups


def _compressed(layout: str, weights: Mapping[str, Any], activations: object = None) -> dict[str, Any]:
    scheme = {"targets": ["Linear"], "weights": {"type": "int", **weights}, "input_activations": activations}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": {"group_0": scheme}}


_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64}
_GROUPS = {"num_bits": 4, "strategy": "group", "group_size": 64}
_BYTES = {"num_bits": 8, "type": "int", "symmetric": True}

FORMATS: Mapping[str, Mapping[str, Any]] = {  # values for `quantization_config`
    "awq": {"quant_method": "awq", "bits": 4, "version": "gemm", "zero_point": True, "group_size": 64},
    "gptq": _GPTQ | {"sym": True},
    "gptq-v2-asymmetric": _GPTQ | {"sym": False, "checkpoint_format": "gptq_v2"},
    "gptq-per-channel": _GPTQ | {"sym": False, "group_size": -1},
    "gptq-act-order": _GPTQ | {"sym": False, "desc_act": True},
    "w4a16": _compressed("pack-quantized", _GROUPS),
    "w4a16-per-channel": _compressed("pack-quantized", {"num_bits": 4, "strategy": "channel"}),
    "w4a16-act-order": _compressed("pack-quantized", _GROUPS | {"symmetric": False, "actorder": "group"}),
    "w8a8": _compressed(
        "int-quantized", _BYTES | {"strategy": "channel"}, _BYTES | {"strategy": "token", "dynamic": True}
    ),
    "smooth-quant": {"quant_method": "smooth_quant"},
}


def quantized(
    name: str, values: NDArray[np.float32], how: Quantization, seed: int
) -> dict[str, NDArray[Any]]:
    """By the suffixes of the tensors' names. The `seed` fixes an act-order."""
    outputs, inputs = values.shape
    if how.bits == 8:
        steps = np.abs(values).max(axis=1, keepdims=True) / 127
        scale = "scale" if how.method == "smooth_quant" else "weight_scale"
        return {"weight": np.round(values / steps).astype(np.int8), scale: steps}

    size = how.group or inputs
    count_groups(name, outputs, inputs, size)
    order = np.random.default_rng(seed).permutation(inputs) if how.act_order else np.arange(inputs)
    codes, zeros, scales = _round(values.T[order].reshape(-1, size, outputs), how.symmetric)
    codes, index = codes[np.argsort(order)], (np.argsort(order) // size).astype(np.int32)
    if how.method == "awq":
        tensors = {"qweight": pack_awq(codes), "qzeros": pack_awq(zeros), "scales": scales}
    elif how.method == "gptq":
        packed_zeros = pack(zeros) - np.uint32(0x11111111 * how.zeros_less_one)
        tensors = {"qweight": pack(codes.T).T, "qzeros": packed_zeros, "scales": scales, "g_idx": index}
    else:
        tensors = {"weight_packed": pack(codes.T), "weight_scale": scales.T}
        tensors |= {"weight_shape": np.array(values.shape, np.int64)}
        tensors |= {} if how.symmetric else {"weight_zero_point": pack(zeros).T}
        tensors |= {"weight_g_idx": index} if how.act_order else {}
    return {
        suffix: np.ascontiguousarray(tensor.view(np.int32) if tensor.dtype == np.uint32 else tensor)
        for suffix, tensor in tensors.items()
    }


def _round(groups: NDArray[np.float32], symmetric: bool) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """Codes [inputs][outputs], and zeros and scales [groups][outputs], of 16 levels that span each group."""
    span = 2 * np.abs(groups).max(axis=1) if symmetric else np.ptp(groups, axis=1)
    scales = (span / 15).astype(np.float16)
    zeros = np.full(scales.shape, 8) if symmetric else np.round(-groups.min(axis=1) / scales).clip(0, 15)
    codes = (np.round(groups / scales[:, None]) + zeros[:, None]).clip(0, 15)
    return codes.reshape(-1, groups.shape[2]), zeros, scales
