"""Every build of the kernels that use wgmma, as test cases."""

import numpy as np
import pytest

from nybble.gpu.cuda import attention_wgmma, nvrtc, variants
from nybble.gpu.formats import WEIGHT_FORMATS
from nybble.gpu.kv_cache import KV_BITS
from support.matmuls import G128

FP16 = np.dtype(np.float16)


def hopper_builds(dtype):
    """Each source, with its bytes of dynamic shared memory."""
    tiles = [tile for format in WEIGHT_FORMATS for tile in variants.wgmma_variants(format)]
    sizes = {tile.source(dtype): tile.shared_bytes for tile in tiles}
    sources = variants.wgmma_sources(dtype, WEIGHT_FORMATS)
    for head, widths in {64: KV_BITS, 128: KV_BITS, 96: [16] * (dtype == FP16)}.items():
        sizes.update(attention_wgmma.wgmma_build(dtype, head, bits) for bits in widths)
        sources += attention_wgmma.wgmma_sources(dtype, head, widths)
    return {source: sizes[source] for source in sources}


def hopper_cases(*dtypes):
    """`make test` takes those with the most sums. CUDA 13 gets no exhaustive run in CI, so it takes more."""
    tiles = sorted(variants.wgmma_variants(G128), key=lambda tile: -tile.sum_bytes)
    kinds = [tile.source(FP16) for tile in tiles], attention_wgmma.wgmma_sources(FP16, 128, (16, 8, 4))
    usual = [source for kind in kinds for source in kind[: 1 if nvrtc.version()[0] == 12 else None]]
    return [
        pytest.param(source, size, id=_name(source), marks=() if source in usual else pytest.mark.exhaustive)
        for dtype in dtypes
        for source, size in hopper_builds(dtype).items()
    ]


def _name(source):
    return "-".join([source.file, *(f"{name}={value}" for name, value in source.defines)])
