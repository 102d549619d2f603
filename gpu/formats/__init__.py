"""Weight formats. Each is one object, which implements `WeightFormat` of base.py.

A new one needs a module here, a header in cuda_src/gemm/formats/ and in gpu/cpu/native/core/formats/, a
reader in models/checkpoint/, and an entry in this list, which the tools and the checks iterate over.
"""

from .dense import DENSE
from .int4 import GROUP_SIZES, Int4Format
from .w8a8 import W8A8

WEIGHT_FORMATS = (DENSE, W8A8, *map(Int4Format, GROUP_SIZES))
