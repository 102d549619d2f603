"""The norm, and matmuls at sampled rows and columns of the model's own weights, which tests repacking too."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from ..cpu import matmul as reference
from ..cpu.matmul import FloatMatrix, Floats
from ..cuda.device import KernelDevice
from ..device import Epilogue, MatmulUse, Norm, Normed, upload
from ..weights import DenseWeight, Int8Weight, Weight
from .error import excess, random_values, rounding

SAMPLED_ROWS, SAMPLED_RUNS = 16, 24  # a run is eight columns, which AWQ packs together


def matmul_excess(device: KernelDevice, use: MatmulUse, tokens: int, epilogue: Epilogue) -> float:
    rng = np.random.default_rng(tokens)
    gated = epilogue is Epilogue.SWIGLU
    matrix, columns = _sample_columns(use.parts, gated)
    rows = _spread(tokens, SAMPLED_ROWS)
    width = use.matrix.outputs // 2 if gated else use.matrix.outputs + use.matrix.outputs % 2
    out_type = device.dtype if epilogue in (Epilogue.ACTIVATION, Epilogue.SWIGLU) else np.dtype(np.float32)
    before = random_values(rng, (width,), out_type)
    x = random_values(rng, (tokens, matrix.inputs), np.dtype(np.float32) if use.normed else device.dtype)
    norm = Norm(rng.uniform(0.5, 1.5, matrix.inputs).astype(np.float32), 1e-5)

    with device.scratch():
        out, given = device.memory.zeros((tokens, width), out_type), upload(device, x)
        for row in rows:
            device.write(out[row], before)
        if use.normed:
            given = Normed(given, Norm(upload(device, norm.gain), norm.epsilon))
        device.matmul(given, use.matrix, out, epilogue)
        got = np.stack([device.read(out[row])[columns] for row in rows])

    inputs = reference.rms_norm(x[rows], norm) if use.normed else x[rows].astype(np.float32)
    wanted = np.tile(before[columns].astype(np.float32), (len(rows), 1))
    with np.errstate(all="ignore"):
        reference.matmul(inputs, matrix, wanted, epilogue)
        allowed = _allowed(inputs, matrix, gated, rounding(device.dtype)) + 2 * rounding(out_type) * np.abs(
            wanted
        )
    # Weights that overflow are no fault of the kernel's. They will show as logits that are not finite.
    sane = np.abs(wanted) + allowed < 6e4
    return excess(got[sane], wanted[sane], allowed[sane])


def _allowed(x: Floats, matrix: FloatMatrix, gated: bool, rounding: float) -> Floats:
    """A product is off by up to three roundings, which add up as noise. The floor is for subnormals."""
    noise: Floats = 10 * rounding * np.sqrt(np.square(x) @ np.square(matrix.values).T) + 1e-4
    if not gated:
        return noise
    sums = np.empty_like(noise)
    reference.matmul(x, matrix, sums, Epilogue.FLOAT)
    (gate, up), (gate_noise, up_noise) = np.hsplit(np.abs(sums), 2), np.hsplit(noise, 2)
    allowed: Floats = 1.1 * gate_noise * (up + up_noise) + gate * up_noise + 1e-6
    return allowed


def _spread(count: int, most: int) -> list[int]:
    """The first, the last, and others between at no regular stride."""
    return sorted({0, count - 1, *np.random.default_rng(count).permutation(count)[: most - 2].tolist()})


def _sample_columns(parts: Sequence[Weight], gated: bool) -> tuple[FloatMatrix, NDArray[np.intp]]:
    """Some outputs of each part as one matrix, and where their results lie in a row of the whole."""
    pieces: list[Weight] = []
    columns: list[int] = []
    first = 0
    for part in parts:
        runs = _spread(-(-part.outputs // 8), SAMPLED_RUNS)
        own = [column for run in runs for column in range(8 * run, min(8 * run + 8, part.outputs))]
        bias = None if part.bias is None else part.bias[own]
        if isinstance(part, DenseWeight):
            pieces.append(replace(part, values=part.values[own], bias=bias))
        elif isinstance(part, Int8Weight):
            pieces.append(replace(part, codes=part.codes[own], scales=part.scales[own], bias=bias))
        else:
            codes, zeros, scales = part.codes[:, runs], part.zeros[:, runs], part.scales[:, own]
            pieces.append(replace(part, codes=codes, zeros=zeros, scales=scales, bias=bias))
        columns += [] if gated and first else [first + column for column in own]
        first += part.outputs
    return reference.load_matrix(pieces), np.array(columns)


def add_norm_excess(device: KernelDevice) -> float:
    rng = np.random.default_rng(0)
    partial, residual = rng.standard_normal((2, 3, device.capacity.hidden), np.float32)
    bias, gain = rng.standard_normal((2, device.capacity.hidden), np.float32)
    with device.scratch():
        summed, out = upload(device, residual), device.empty(residual.shape, device.dtype)
        device.add_norm(
            upload(device, partial), upload(device, bias), summed, Norm(upload(device, gain), 1e-5), out
        )
        got_residual, got = device.read(summed), device.read(out)
    wanted = np.empty_like(residual)
    reference.add_norm(partial, bias, residual, Norm(gain, 1e-5), wanted)
    allowed = 2 * rounding(device.dtype) * np.abs(wanted) + 1e-5
    return max(excess(got_residual, residual, 1e-5), excess(got, wanted, allowed))
