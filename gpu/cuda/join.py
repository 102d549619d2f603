"""The outputs of a projection whose parts differ in format, and so have a matmul each."""

from __future__ import annotations

from collections.abc import Sequence

from ..device import Epilogue
from .array import Array, expect
from .kernel import Kernels, source_of
from .variants import EPILOGUES


def join(kernels: Kernels, parts: Sequence[Array], out: Array, epilogue: Epilogue, first_up: int = 0) -> None:
    kernel, first = kernels[source_of("common/join", out.dtype)], 0
    parts, ups = (parts[:1], parts[1]) if epilogue.gated else (parts, None)
    expect(out, (len(parts[0]), sum(part.shape[1] for part in parts)), out.dtype)
    up = {"ups": ups, "up_width": 0 if ups is None else ups.shape[1], "first_up": first_up}
    for part in parts:
        sizes = {"channels": part.shape[1], "first": first, "outputs": out.shape[1]}
        kernel.launch((len(out),), sums=part, **up, **sizes, epilogue=EPILOGUES[epilogue], out=out)
        first += part.shape[1]
