"""FP8, FP4 and INT8 weights, each with what it stands for in float64, from the formats' definitions."""

import numpy as np

from nybble.gpu.formats.fp4 import MXFP4, NVFP4, Mxfp4Weight, Nvfp4Weight
from nybble.gpu.formats.fp8 import FP8, Fp8Format, Fp8Weight
from nybble.gpu.formats.int8 import Int8Format, Int8Weight

I32, I64 = Int8Format(32), Int8Format(64)
SCALED = [FP8, NVFP4, MXFP4, I32, I64]


def small_float(codes, exponent_bits, mantissa_bits):
    codes = codes.astype(int)
    sign, exponent = codes >> exponent_bits + mantissa_bits, (codes >> mantissa_bits) % 2**exponent_bits
    significand = (exponent > 0) + codes % 2**mantissa_bits / 2**mantissa_bits
    return (1 - 2 * sign) * significand * 2.0 ** (np.maximum(exponent, 1) - 2 ** (exponent_bits - 1) + 1)


def spread(scales, shape, rows, columns):
    return scales.astype(np.float64)[np.arange(shape[0]) // rows][:, np.arange(shape[1]) // columns]


def fp8(codes, scales, block):
    by_output, group = (
        scales.repeat(block[0], axis=0)[: len(codes)],
        block[1] if scales.shape[1] > 1 else None,
    )
    weight = Fp8Weight("w", codes.astype(np.uint8), by_output, group)
    return weight, small_float(codes, 4, 3) * spread(scales, codes.shape, *block)


def fp4(codes, scales, global_scale=None):
    """NVFP4 if it has a global scale."""
    arrays = (codes[:, ::2] + 16 * codes[:, 1::2]).astype(np.uint8), scales.astype(np.uint8)
    if global_scale:
        weight, steps = Nvfp4Weight("w", *arrays, 16, global_scale), small_float(scales, 4, 3) * global_scale
    else:
        weight, steps = Mxfp4Weight("w", *arrays, 32), 2.0 ** (scales - 127)
    return weight, small_float(codes, 2, 1) * spread(steps, codes.shape, 1, weight.group)


def int8(codes, scales, zeros, group):
    weight = Int8Weight("w", codes.astype(np.int8), scales, group, zeros.astype(np.int8))
    steps, offsets = (spread(each, codes.shape, 1, group or codes.shape[1]) for each in (scales, zeros))
    return weight, (codes - offsets) * steps


def four_bits(values):
    fractions, exponents = np.frexp(values)
    return np.ldexp(np.rint(16 * fractions) / 16, exponents).astype(np.float32)


def make_scaled(rng, outputs, inputs, format, scale_type=np.float32):
    """It about preserves the variance of its input. Even its global scale is its own.

    With `four_bits` as the `scale_type`, no kernel has to round a scale, or an FP8 code's product with one.
    """
    shape, groups = (outputs, inputs), (outputs, -(-inputs // format.group_size))
    size = rng.uniform(0.5, 1) / inputs**0.5
    if isinstance(format, Fp8Format):
        scales = rng.uniform(0.003, 0.015, (-(-outputs // 24), groups[1])) * size
        codes = rng.integers(127, size=shape) + 128 * rng.integers(2, size=shape)
        return fp8(codes, scale_type(scales), (24, format.group_size))
    if format == NVFP4:
        return fp4(rng.integers(16, size=shape), rng.integers(96, 127, groups), size / 600)
    if format == MXFP4:
        return fp4(rng.integers(16, size=shape), 126 + round(np.log2(size)) - rng.integers(4, size=groups))
    scales = scale_type(rng.uniform(0.003, 0.015, groups) * rng.choice([-size, size], groups))
    return int8(rng.integers(-128, 128, shape), scales, rng.integers(-128, 128, groups), format.group_size)
