"""Weight formats. Each is one object, which implements `WeightFormat` of base.py.

A new one needs a module here, a header in cuda_src/gemm/formats/ and in gpu/cpu/native/core/formats/, a
reader in models/checkpoint/, and an entry in this list, which the tools and the checks iterate over.
"""

from .dense import DENSE
from .fp4 import MXFP4, NVFP4
from .fp8 import FP8
from .int4 import GROUP_SIZES, Int4Format
from .int8 import Int8Format
from .w8a8 import W8A8

WEIGHT_FORMATS = (
    DENSE,
    W8A8,
    *map(Int4Format, GROUP_SIZES),
    FP8,
    NVFP4,
    MXFP4,
    Int8Format(32),
    Int8Format(64),
)
