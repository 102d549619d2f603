"""The norm, and matmuls at sampled rows and columns of the model's own weights, which tests repacking too."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..cpu import matmul as reference
from ..cpu.matmul import FloatMatrix, Floats
from ..device import Array, Device, Epilogue, MatmulUse, Norm, Normed, upload
from ..formats.base import Cut, Weight
from .error import activation_rounding, error_ratio, random_values, rounding

SAMPLED_ROWS, SAMPLED_RUNS = 16, 24  # a run is eight columns, which AWQ packs together


def matmul_error_ratio(device: Device, use: MatmulUse, tokens: int, epilogue: Epilogue) -> float:
    rng, rows = np.random.default_rng(tokens), spread(tokens, SAMPLED_ROWS)
    before = output_row(rng, device, use, epilogue)
    x, norm = draw_input(rng, device, use, tokens)
    with device.scratch():
        out = device.zeros((tokens, len(before)), before.dtype)
        for row in rows:
            device.write(out[row], before)
        device.matmul(upload_input(device, x, norm), use.matrix, out, epilogue)
        got = np.stack([device.read(out[row]) for row in rows])
    return rows_error_ratio(device, use.parts, epilogue, x[rows], norm, before, got)


def output_row(rng: np.random.Generator, device: Device, use: MatmulUse, epilogue: Epilogue) -> NDArray[Any]:
    """For the output to hold beforehand."""
    outputs = use.matrix.outputs
    width = outputs // 2 if epilogue.gated else outputs + outputs % 2
    is_half = epilogue.gives_activations
    return random_values(rng, (width,), device.dtype if is_half else np.dtype(np.float32))


def draw_input(
    rng: np.random.Generator, device: Device, use: MatmulUse, rows: int
) -> tuple[NDArray[Any], Norm | None]:
    x = random_values(rng, (rows, use.matrix.inputs), np.dtype(np.float32))
    gain = rng.uniform(0.5, 1.5, use.matrix.inputs).astype(np.float32)
    if use.matrix.format.quantizes_input:
        x = use.matrix.format.clear_of_ties(rng, x) / (gain if use.normed else 1)
    return (x, Norm(gain, 1e-5)) if use.normed else (x.astype(device.dtype), None)


def upload_input(device: Device, x: NDArray[Any], norm: Norm | None) -> Array | Normed:
    given = upload(device, x)
    return Normed(given, Norm(upload(device, norm.gain), norm.epsilon)) if norm else given


def rows_error_ratio(
    device: Device,
    parts: Sequence[Weight],
    epilogue: Epilogue,
    x: NDArray[Any],
    norm: Norm | None,
    before: NDArray[Any],
    got: NDArray[Any],
) -> float:
    """Of some rows of the output, given the rows of the input that made them."""
    matrix, columns = sample_columns(parts, epilogue.gated)
    inputs = reference.rms_norm(x, norm) if norm else x.astype(np.float32)
    wanted = np.tile(before[columns].astype(np.float32), (len(x), 1))
    in_float32 = device.dtype == np.float32  # as only the CPU's activations are
    products = matrix.format.product_error(activation_rounding(device), cpu_kernels=in_float32)
    with np.errstate(all="ignore"):
        reference.matmul(inputs, matrix, wanted, epilogue)
        allowed = allowed_error(inputs, matrix, epilogue, products) + 2 * rounding(before.dtype) * np.abs(
            wanted
        )
    # Weights that overflow are no fault of the kernel's. They will show as logits that are not finite.
    sane = np.abs(wanted) + allowed < 6e4
    return error_ratio(got[:, columns][sane], wanted[sane], allowed[sane])


def allowed_error(x: Floats, matrix: FloatMatrix, epilogue: Epilogue, rounding: float) -> Floats:
    """A product is off by up to three roundings, which add up as noise. The floor is for subnormals."""
    noise: Floats = 10 * rounding * np.sqrt(np.square(x) @ np.square(matrix.values).T) + 1e-4
    if not epilogue.gated:
        return noise
    sums = np.empty_like(noise)
    reference.matmul(x, matrix, sums, Epilogue.FLOAT)
    (gate, up), (gate_noise, up_noise) = np.hsplit(np.abs(sums), 2), np.hsplit(noise, 2)
    up += epilogue is Epilogue.CLAMPED_SWIGLU
    steepest = 1.13 if epilogue is Epilogue.GEGLU else 1.1
    allowed: Floats = steepest * gate_noise * (up + up_noise) + gate * up_noise + 1e-6
    return allowed


def spread(count: int, most: int) -> list[int]:
    """The first, the last, and others between at no regular stride."""
    return sorted({0, count - 1, *np.random.default_rng(count).permutation(count)[: most - 2].tolist()})


def sample_columns(parts: Sequence[Weight], gated: bool) -> tuple[FloatMatrix, NDArray[np.intp]]:
    """Some outputs of each part as one matrix, and where their results lie in a row of the whole."""
    pieces: list[Weight] = []
    columns: list[int] = []
    first = 0
    for part in parts:
        for run in spread(-(-part.outputs // 8), SAMPLED_RUNS):
            own = range(part.outputs)[8 * run : 8 * run + 8]
            pieces.append(part.cut(Cut(own, range(part.inputs))))
            columns += [] if gated and first else [first + column for column in own]
        first += part.outputs
    return reference.load_matrix(pieces), np.array(columns)


def add_norm_error_ratio(device: Device) -> float:
    rng = np.random.default_rng(0)
    partial, residual = rng.standard_normal((2, 3, device.capacity.hidden), np.float32)
    bias, gain = rng.standard_normal((2, device.capacity.hidden), np.float32)
    with device.scratch():
        summed, out = upload(device, residual), device.empty(residual.shape, device.dtype)
        norm = Norm(upload(device, gain), 1e-5)
        device.add_norm(upload(device, partial), upload(device, bias), summed, norm, out)
        got_residual, got = device.read(summed), device.read(out)
    wanted = np.empty_like(residual)
    reference.add_norm(partial, bias, residual, Norm(gain, 1e-5), wanted)
    allowed = 2 * activation_rounding(device) * np.abs(wanted) + 1e-5
    return max(error_ratio(got_residual, residual, 1e-5), error_ratio(got, wanted, allowed))
