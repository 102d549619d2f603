"""Random weights, and a device's matmul by them against float64."""

from dataclasses import replace

import numpy as np

from nybble.gpu.cpu.native.matrix import StripMatrix
from nybble.gpu.device import Epilogue, Norm, Normed, upload
from nybble.gpu.formats.dense import DenseWeight
from nybble.gpu.formats.int4 import Int4Format, Int4Weight
from nybble.gpu.formats.scaled import ScaledFormat
from support.devices import assert_close, rounding
from support.scaled import make_scaled

G32, G64, G128 = map(Int4Format, (32, 64, 128))


def awq_words(nibbles):
    runs = nibbles.reshape(len(nibbles), -1, 8)[:, :, [0, 2, 4, 6, 1, 3, 5, 7]].astype(np.uint32)
    return (runs << 4 * np.arange(8, dtype=np.uint32)).sum(axis=2, dtype=np.uint32)


def make_weight(rng, outputs, inputs, format, *, bias=True):
    """A weight, and what it stands for in float64 as [outputs][inputs + 1] with the bias last."""
    offsets = rng.standard_normal(outputs).astype(np.float32) if bias else None
    if isinstance(format, ScaledFormat):
        weight, values = make_scaled(rng, outputs, inputs, format)
        weight = replace(weight, bias=offsets)
    elif group := format.group_size:
        codes, zeros = rng.integers(0, 16, (inputs, outputs)), rng.integers(0, 16, (inputs // group, outputs))
        scales = (rng.uniform(0.05, 0.25, zeros.shape) / inputs**0.5).astype(np.float16)
        values = ((codes - zeros.repeat(group, 0)) * scales.astype(np.float64).repeat(group, 0)).T
        weight = Int4Weight("w", awq_words(codes), awq_words(zeros), scales, bias=offsets)
    else:
        values = (rng.standard_normal((outputs, inputs)) / inputs**0.5).astype(np.float16)
        weight = DenseWeight("w", values, bias=offsets)
    return weight, np.column_stack([values, offsets if bias else np.zeros(outputs)]).astype(np.float64)


def rms_norm(x, gain):
    x = x.astype(np.float64)
    return x / np.sqrt((x * x).mean(axis=1, keepdims=True) + 1e-5) * gain


def gated_unit(epilogue, gate, up):
    if epilogue is Epilogue.GEGLU:
        return gate * (1 + np.tanh((2 / np.pi) ** 0.5 * (gate + 0.044715 * gate**3))) / 2 * up
    if epilogue is Epilogue.CLAMPED_SWIGLU:
        gate = np.minimum(gate, 7)
        return (np.clip(up, -7, 7) + 1) * gate / (1 + np.exp(-1.702 * gate))
    return gate / (1 + np.exp(-gate)) * up


def in_blocks_of_8_bits(x):
    """What the CPU's kernels multiply 4-bit weights by: a row's four largest, and the rest scaled by 32s."""
    x, outliers = x.astype(np.float64), np.abs(x) >= np.sort(np.abs(x))[:, -4, None]
    blocks = np.where(outliers, 0, x).reshape(len(x), -1, 32)
    scales = np.abs(blocks).max(axis=2, keepdims=True) / 127
    return np.where(outliers, x, (np.rint(blocks / scales) * scales).reshape(x.shape))


def rounds_blocks(matrix):
    return isinstance(matrix, StripMatrix) and isinstance(matrix.format, Int4Format)


def draw(rng, rows, matrix):
    """Normal values. Any that will be rounded in blocks are kept clear of ties, which could go either way."""
    x = rng.standard_normal((rows, matrix.inputs))
    if not rounds_blocks(matrix):
        return x
    rounded = in_blocks_of_8_bits(x)
    return rounded + 0.9 * (x - rounded)


def check(device, rng, matrix, exact, tokens, epilogue, *, normed=False):
    inputs, outputs = exact.shape[1] - 1, len(exact)
    if normed:
        values = 1e5 * draw(rng, tokens + 3, matrix)  # past float16's range
        gain, row_indices = (
            rng.uniform(0.5, 1.5, inputs).astype(np.float32),
            rng.permutation(tokens + 3)[:tokens],
        )
        residual = (values / gain if rounds_blocks(matrix) else values).astype(np.float32)
        given = Normed(
            upload(device, residual),
            Norm(upload(device, gain), 1e-5),
            upload(device, row_indices.astype("i4")),
        )
        x = rms_norm(residual[row_indices], gain)
    else:
        x = draw(rng, tokens, matrix).astype(device.dtype)
        given, x = upload(device, x), x.astype(np.float64)

    x = in_blocks_of_8_bits(x) if rounds_blocks(matrix) else x
    wanted = x @ exact[:, :-1].T + (0 if epilogue is Epilogue.PARTIAL else exact[:, -1])
    allowed = 6 * rounding(device) * (1 + np.abs(wanted))
    if epilogue.gated:
        gate, up = np.hsplit(wanted, 2)
        wanted = gated_unit(epilogue, gate, up)
        allowed = 6 * rounding(device) * (1 + np.abs(gate)) * (1 + np.abs(up))
    is_half = epilogue.gives_activations
    width = wanted.shape[1] + (outputs % 2)
    before = rng.standard_normal((tokens, width)).astype(device.dtype if is_half else np.float32)
    if epilogue is Epilogue.RESIDUAL:
        wanted += before
    out = upload(device, before)
    device.matmul(given, matrix, out, epilogue)
    assert_close(device.read(out)[:, : wanted.shape[1]], wanted, allowed)
