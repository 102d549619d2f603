"""The machine code of attention on wgmma. The assembler can undo the overlap, and no result would show it."""

from itertools import product

import numpy as np
import pytest

from nybble.gpu.cuda.attention_wgmma import wgmma_build
from nybble.gpu.cuda.compiler import Compiler
from nybble.gpu.cuda.kernel import BFLOAT16
from nybble.tools.dev.disassembly import disassemble, loops

FP16 = np.dtype(np.float16)
USUAL = [(FP16, 64, 16), (BFLOAT16, 128, 16), (BFLOAT16, 128, 4)]
CASES = [
    pytest.param(*case, id="-".join(map(str, case)), marks=() if case in USUAL else pytest.mark.exhaustive)
    for case in product((FP16, BFLOAT16), (64, 128), (16, 8, 4))
]


@pytest.mark.builds
@pytest.mark.parametrize(("dtype", "head_size", "bits"), CASES)
def test_every_exponential_of_a_turn_is_taken_while_a_product_runs(dtype, head_size, bits):
    code = disassemble(Compiler(90).compile(wgmma_build(dtype, head_size, bits)[0]))
    turn = min((loop for loop in loops(code) if any(each.name == "HGMMA" for each in loop)), key=len)
    keys, open_groups, hidden, exposed = 128 if bits == 16 else 64, 0, 0, 0
    for each in turn:
        if each.name == "HGMMA":
            open_groups += "gsb0" in each.operands
        elif each.opcode == "WARPGROUP.DEPBAR.LE":
            open_groups = min(open_groups, int(each.operands[1], 16))
        elif each.opcode == "MUFU.EX2":
            hidden, exposed = hidden + bool(open_groups), exposed + (not open_groups)
    assert sum(each.name == "HGMMA" for each in turn) == (head_size + keys) // 16
    assert hidden >= keys // 2  # a lane has a quarter of two queries' scores
    assert not exposed
