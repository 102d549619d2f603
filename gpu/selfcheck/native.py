"""The comparisons for the CPU's vector kernels. None has a fallback, so a failure refuses the start."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from ..cpu.native.device import NativeDevice
from ..device import MatmulUse, Matrix
from ..formats.base import release_pages
from ..formats.dense import DenseWeight
from ..spans import Span
from .attention import attention_error_ratio
from .experts import experts_error_ratio, routing_error_ratio
from .heads import qk_norm_and_permutation_error_ratio
from .kernels import require
from .matmul import add_norm_error_ratio, matmul_error_ratio
from .step import gather_error_ratio

TOKEN_COUNTS = (1, 15)  # the second makes a full tile and a shorter one


def check_native(
    device: NativeDevice,
    uses: Sequence[MatmulUse],
    embedding: Matrix,
    source: DenseWeight,
    kv_bits: Sequence[int],
    head_size: int,
) -> None:
    require(
        device, "gather, or the repacking before it,", partial(gather_error_ratio, device, embedding, source)
    )
    release_pages(source.values)
    require(device, "add_norm", partial(add_norm_error_ratio, device))
    require(
        device, "prepare_heads or reorder", partial(qk_norm_and_permutation_error_ratio, device, head_size)
    )
    if device.capacity.experts:
        require(device, "the routing to experts", partial(routing_error_ratio, device, TOKEN_COUNTS[-1]))
    spans = [Span(0, 70, 71, 0), Span(1, 58, 69, 0)]  # across the end of a page
    for bits in kv_bits:
        for window in (None, 40):
            comparison = partial(attention_error_ratio, device, spans, device.attention_work, bits, window)
            require(device, f"attention on {bits}-bit pages", comparison)
    for use in (*uses, *(use.routing.router for use in uses if use.routing and use.normed)):
        compared = experts_error_ratio if use.routing else matmul_error_ratio
        for tokens in TOKEN_COUNTS:
            subject = f"the matmul at {tokens} x {use.matrix.inputs} x {use.matrix.outputs}"
            for epilogue in use.epilogues:
                require(device, subject, partial(compared, device, use, tokens, epilogue))
