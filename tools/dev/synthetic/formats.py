"""For synthetic checkpoints: a matrix quantized by round to nearest (RTN), as the tensors of each format."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from ....gpu.formats.fp4 import E2M1
from ....gpu.formats.nibbles import pack, pack_awq
from ....models.checkpoint.quantization import count_groups
from ....models.checkpoint.scheme import Scheme


def _compressed(layout: str, weights: Mapping[str, Any], activations: object = None) -> dict[str, Any]:
    scheme = {"targets": ["Linear"], "weights": {"type": "int", **weights}, "input_activations": activations}
    return {
        "quant_method": "compressed-tensors",
        "format": layout,
        "config_groups": {"group_0": scheme},
        "ignore": ["lm_head"],
    }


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

_FP8, _FP4 = {"num_bits": 8, "type": "float"}, {"num_bits": 4, "type": "float"}
_MODELOPT = {"quant_method": "modelopt", "ignore": ["lm_head"]}

SCALED_FORMATS: Mapping[str, Mapping[str, Any]] = {  # the same, for the formats of gpu/formats/scaled.py
    "fp8": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    "fp8-per-channel": _compressed("float-quantized", _FP8 | {"strategy": "channel"}),
    "fp8-per-tensor": _MODELOPT | {"quant_algo": "FP8"},
    "nvfp4": _compressed("nvfp4-pack-quantized", _FP4 | {"strategy": "tensor_group", "group_size": 16}),
    "nvfp4-modelopt": _MODELOPT | {"quant_algo": "NVFP4"},
    "mxfp4": _compressed("mxfp4-pack-quantized", _FP4 | {"strategy": "group", "group_size": 32}),
    "int8": _GPTQ | {"bits": 8, "group_size": 128, "sym": False},
    "int8-act-order": _GPTQ | {"bits": 8, "desc_act": True},
    "w8a16": _compressed("pack-quantized", _GROUPS | {"num_bits": 8, "symmetric": False}),
    "w8a16-per-channel": _compressed("pack-quantized", _BYTES | {"strategy": "channel"}),
}

Tensors = dict[str, NDArray[Any]]  # by the suffixes of their names


def quantized(name: str, values: NDArray[np.float32], how: Scheme, seed: int) -> Tensors:
    """The `seed` fixes an act-order."""
    if how.kind == "w8a8":
        steps = np.abs(values).max(axis=1, keepdims=True) / 127
        scale = "scale" if how.packing == "smooth_quant" else "weight_scale"
        return {"weight": np.round(values / steps).astype(np.int8), scale: steps}
    if how.kind.startswith("int"):
        return _integers(name, values, how, seed)
    return _fp8(values, how) if how.kind == "fp8" else _fp4(values, how)


def _fp8(values: NDArray[np.float32], how: Scheme) -> Tensors:
    (outputs, inputs), rows, columns = values.shape, how.rows or len(values), how.group or values.shape[1]
    peaks = np.maximum.reduceat(np.abs(values), range(0, outputs, rows))
    scales = np.maximum.reduceat(peaks, range(0, inputs, columns), axis=1) / 448
    codes = values / scales[np.ix_(np.arange(outputs) // rows, np.arange(inputs) // columns)]
    suffix = "weight_scale_inv" if how.packing == "fp8" and how.group else "weight_scale"
    return {
        "weight": codes.astype(ml_dtypes.float8_e4m3fn),
        suffix: scales if how.rows else scales.reshape(()),
    }


def _fp4(values: NDArray[np.float32], how: Scheme) -> Tensors:
    groups = values.reshape(len(values), -1, how.group or 1)
    steps, modelopt = np.abs(groups).max(axis=2) / E2M1[-1], how.packing == "modelopt"
    if how.kind == "mxfp4":
        steps = np.exp2(exponents := np.ceil(np.log2(steps)))
        tensors = {"weight_scale": (exponents + 127).astype(np.uint8)}
    else:
        overall = np.array(steps.max() / 448)
        tensors = {"weight_scale": (steps / overall).astype(ml_dtypes.float8_e4m3fn)}
        tensors |= {"weight_scale_2": overall} if modelopt else {"weight_global_scale": 1 / overall[None]}
        steps = tensors["weight_scale"].astype(np.float32) * overall
    sizes = np.searchsorted((E2M1[1:] + E2M1[:-1]) / 2, np.abs(groups) / steps[..., None])
    codes = pack((sizes + 8 * (groups < 0)).reshape(values.shape)).view(np.uint8)
    return tensors | {"weight" if modelopt else "weight_packed": codes}


def _integers(name: str, values: NDArray[np.float32], how: Scheme, seed: int) -> Tensors:
    def words(codes: NDArray[Any]) -> NDArray[np.uint32]:
        codes = np.pad(codes, ((0, 0), (0, -codes.shape[1] % (32 // how.bits))))
        return pack(codes) if how.bits == 4 else np.ascontiguousarray(codes, np.uint8).view(np.uint32)

    outputs, inputs = values.shape
    size = how.group or inputs
    count_groups(name, 0 if how.packing == "compressed-tensors" else outputs, inputs, size)
    order = np.random.default_rng(seed).permutation(inputs) if how.act_order else np.arange(inputs)
    codes, zeros, scales = _round(values.T[order].reshape(-1, size, outputs), how)
    codes, index = codes[np.argsort(order)], (np.argsort(order) // size).astype(np.int32)
    if how.packing == "awq":
        tensors = {"qweight": pack_awq(codes), "qzeros": pack_awq(zeros), "scales": scales}
    elif how.packing == "gptq":
        packed_zeros = words(zeros) - np.uint32(0xFFFFFFFF // (2**how.bits - 1) * how.zeros_less_one)
        tensors = {"qweight": words(codes.T).T, "qzeros": packed_zeros, "scales": scales, "g_idx": index}
    else:
        tensors = {"weight_packed": words(codes.T), "weight_scale": scales.T}
        tensors |= {"weight_shape": np.array(values.shape, np.int64)}
        tensors |= {} if how.symmetric else {"weight_zero_point": words(zeros).T}
        tensors |= {"weight_g_idx": index} if how.act_order else {}
    return {
        suffix: np.ascontiguousarray(tensor.view(np.int32) if tensor.dtype == np.uint32 else tensor)
        for suffix, tensor in tensors.items()
    }


def _round(groups: NDArray[np.float32], how: Scheme) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """Codes [inputs][outputs], and zeros and scales [groups][outputs], whose levels span each group."""
    top, symmetric = 2**how.bits - 1, how.symmetric
    span = 2 * np.abs(groups).max(axis=1) if symmetric else np.ptp(groups, axis=1)
    scales = (span / top).astype(np.float16)
    zeros = (
        np.full(scales.shape, 2 ** (how.bits - 1))
        if symmetric
        else np.round(-groups.min(axis=1) / scales).clip(0, top)
    )
    codes = (np.round(groups / scales[:, None]) + zeros[:, None]).clip(0, top)
    return codes.reshape(-1, groups.shape[2]), zeros, scales
