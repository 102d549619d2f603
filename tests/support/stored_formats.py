"""Quantized checkpoints expanded to float64 from the formats' definitions, with no code of the product's."""

import json
import shutil

import ml_dtypes
import numpy as np
from safetensors import deserialize
from safetensors.numpy import save_file

TYPES = {
    **{"F16": np.float16, "BF16": ml_dtypes.bfloat16, "F32": np.float32, "F8_E4M3": ml_dtypes.float8_e4m3fn},
    **{"U8": np.uint8, "I8": np.int8, "I32": np.int32, "I64": np.int64},
}
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0, -0.5, -1, -1.5, -2, -3, -4, -6])
CODES = ("weight", "qweight", "weight_packed")


def load(folder):
    found = deserialize((folder / "model.safetensors").read_bytes())
    return {
        name: np.frombuffer(each["data"], TYPES[each["dtype"]]).reshape(each["shape"]) for name, each in found
    }


def edit(folder, changes):
    """Add, replace or, given None, remove tensors."""
    tensors = {
        name: np.array(each, order="C") for name, each in (load(folder) | changes).items() if each is not None
    }
    save_file(tensors, folder / "model.safetensors")
    return folder


def matrix(tensors, name, inputs, less_one=True):
    """[outputs][inputs]. FP8's blocks are 128 x 128, or whole along an axis that has one scale."""
    own = {key.removeprefix(f"{name}."): each for key, each in tensors.items() if key.startswith(f"{name}.")}
    codes = next(own[suffix] for suffix in CODES if suffix in own)
    scales = own.get("weight_scale", own.get("weight_scale_inv", own.get("scales", np.ones(1))))
    if codes.dtype == np.int32:
        return _integers(own, codes, scales.astype(np.float64), inputs, less_one)
    scales = 2.0 ** (scales.astype(int) - 127) if scales.dtype == np.uint8 else scales.astype(np.float64)
    if codes.dtype == np.uint8:
        overall = np.float64(own.get("weight_scale_2", 1)) / np.float64(own.get("weight_global_scale", 1))
        return E2M1[_fields(codes, 4)] * scales.repeat(inputs // scales.shape[1], 1) * overall
    scales = np.atleast_2d(scales)
    for axis, (count, size) in enumerate(zip(scales.shape, codes.shape, strict=True)):
        scales = scales.take(np.arange(size) // (size // count if count in (1, size) else 128), axis)
    return codes.astype(np.float64) * scales


def _fields(words, bits):
    shifts = np.arange(0, 8 * words.itemsize, bits)
    return (words.astype(np.int64)[..., None] >> shifts & (1 << bits) - 1).reshape(len(words), -1)


def _integers(own, words, scales, inputs, less_one):
    gptq = "qweight" in own
    words, scales = (words.T, scales.T) if gptq else (words, scales)
    bits = 32 * words.shape[1] // inputs
    zeros = np.full(scales.shape, 1 << bits - 1)
    if gptq:
        zeros = _fields(own["qzeros"], bits).T + less_one
    elif "weight_zero_point" in own:
        zeros = _fields(own["weight_zero_point"].T, bits).T[: len(words)]
    group = own.get("g_idx", own.get("weight_g_idx", np.arange(inputs) // (inputs // scales.shape[1])))
    return (_fields(words, bits) - zeros[:, group]) * scales[:, group]


def expanded(folder, plain, **options):
    """Overwrite `plain`, the same model unquantized, with the values that `folder` holds."""
    tensors, wanted = load(folder), load(plain)
    for name, each in wanted.items():
        is_matrix = each.ndim == 2
        values = (
            matrix(tensors, name.removesuffix(".weight"), each.shape[1], **options)
            if is_matrix
            else tensors[name]
        )
        wanted[name] = np.ascontiguousarray(values, np.float32)
    save_file(wanted, plain / "model.safetensors")
    return plain


def with_config(folder, place, section):
    """A copy with another `quantization_config`, or none."""
    config = json.loads((shutil.copytree(folder, place) / "config.json").read_text())
    (place / "config.json").write_text(json.dumps(config | {"quantization_config": section}))
    return place
