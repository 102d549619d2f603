"""The GEMV's main loop, in machine code. Most of a small step is spent in it."""

import numpy as np

from nybble.gpu.cuda.compiler import Compiler
from nybble.gpu.cuda.variants import Gemv
from nybble.tools.dev.disassembly import disassemble, main_loop
from support.matmuls import G128


def test_the_main_loop_works_out_no_address_anew():
    """Its registers are at their limit. Past that, the assembler recomputes addresses for each record."""
    binary = Compiler(90).compile(Gemv(G128).source(np.dtype(np.float16)))
    assert len(main_loop(disassemble(binary))) <= 190  # 176 with NVRTC 12.9, and 195 if it recomputes them
