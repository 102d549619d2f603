"""Adapters' updates to a matmul's sums. gpu/lora.py has the layouts."""

from __future__ import annotations

import numpy as np

from ..device import Epilogue, Normed
from ..lora import BASE, Lora, Segments
from .matmul import Floats, gated_unit, rms_norm


def add_lora(
    x: Floats | Normed,
    lora: Lora,
    segments: Segments,
    sums: Floats,
    out: Floats,
    epilogue: Epilogue,
    by_rows: bool = False,
) -> None:
    """With `by_rows`, a row's bits do not depend on the rows beside it."""
    x = rms_norm(x.residual, x.norm) if isinstance(x, Normed) else x
    outputs = sum(lora.widths)
    for slot, first, count, _ in segments.table[: segments.table[0]["total"]].tolist():
        rows = segments.order[first : first + count]
        own = sums[rows, :outputs]
        if slot != BASE:
            own += _update(x[rows, None], lora, slot)[:, 0] if by_rows else _update(x[rows], lora, slot)
        if epilogue.gated:
            gate, up = np.split(own, 2, axis=1)
            gated_unit(epilogue, gate, up, own := gate)
        elif epilogue is Epilogue.RESIDUAL:
            own += out[rows]
        out[rows, : own.shape[1]] = own


def _update(x: Floats, lora: Lora, slot: int) -> Floats:
    """scale * B A x, for each part in turn."""
    updates = []
    for part, (rank, scale) in enumerate(lora.factors[slot].tolist()):
        first = lora.columns[part]
        a, b = (
            lora.a[slot, part, :rank, : x.shape[-1]],
            lora.b[slot, :rank, first : first + lora.widths[part]],
        )
        updates.append((scale * (x @ a.T.astype(np.float32, copy=False))) @ b.astype(np.float32, copy=False))
    return np.concatenate(updates, axis=-1)
