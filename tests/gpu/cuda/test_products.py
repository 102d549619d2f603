"""The check of wgmma's registers in machine code can fail. test_builds.py applies it to the kernels."""

from dataclasses import replace

import pytest

from nybble.gpu.cuda import nvrtc
from nybble.gpu.cuda.compiler import Compiler, Source
from nybble.tools.dev.disassembly import disassemble
from support.products import product_faults

# Two sets of A take turns, so each is written while the other's product runs.
PIPELINE = """#include "common/wgmma.cuh"
KERNEL(128) pipeline(float* out, const u32* in, int turns) {
  extern __shared__ __align__(PANEL_ALIGNMENT) u8 tile[];
  float sums[4][4] = {};
  pin(sums);
  half2 a[2][4];
#pragma unroll 1
  for (int turn = 0; turn < turns; ++turn)
#pragma unroll
    for (int set = 0; set < 2; ++set) {
      for (int i = 0; i < 4; ++i) a[set][i] = in[8 * turn + 4 * set + i + threadIdx.x] ^ 5;
      wgmma_fence(a[set]);
      wgmma(sums, a[set], describe(tile) + 32 * set);
      wgmma_commit();
      wgmma_wait<1>();
    }
  wgmma_wait<0>(sums);
  for (int i = 0; i < 16; ++i) out[128 * i + threadIdx.x] = sums[i / 4][i % 4];
}"""


def build(text):
    return Compiler(90).compile(Source("pipeline.cu", (("BF16", 0),), text))


@pytest.fixture(scope="module")
def code():
    return disassemble(build(PIPELINE))


def test_a_source_with_wgmma_builds_for_hopper_alone():
    assert ".target sm_90a\n" in build(PIPELINE).ptx
    assert ".target sm_90\n" in build('#include "common/ptx.cuh"\nKERNEL(1) plain() {}').ptx
    with pytest.raises(nvrtc.NvrtcError, match="sm_86"):
        Compiler(86).compile(Source("pipeline.cu", (("BF16", 0),), PIPELINE))


def test_a_build_that_the_assembler_serialises_is_refused():
    with pytest.raises(nvrtc.NvrtcError, match=r"serialised the products of pipeline.cu:\n.*\(C75\d\d\)"):
        build(PIPELINE.replace("wgmma_wait<1>();", "wgmma_wait<1>(); out[turn] = sums[0][0];"))


def test_a_sound_pipeline_passes(code):
    assert sum(each.name == "HGMMA" for each in code) == 2 and not product_faults(code)


@pytest.mark.parametrize(("wait", "fault"), [("0x1", "writes the A of"), ("0x0", "touches the sums of")])
@pytest.mark.parametrize("change", [{"operands": ("gsb0", "0x2")}, {"guarded": True}], ids=["lax", "guarded"])
def test_a_wait_that_may_not_cover_a_product_is_found(code, wait, fault, change):
    planted = [replace(each, **change) if each.operands == ("gsb0", wait) else each for each in code]
    assert any(fault in each for each in product_faults(planted))


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("MOV R{a}, RZ", "writes the A"),
        ("SHFL.BFLY PT, R{a}, RZ, 0x1, 0x1f", "writes the A"),
        ("LDS.128 R{before_a}, [UR4]", "writes the A"),
        ("LDSM.16.M88.4 R{before_a}, [UR4]", "writes the A"),
        ("STS [UR4], R{a}", None),
        ("FADD RZ, -R{last_sum}, 1", "touches the sums"),
        ("STS.128 [UR4], R{before_sums}", "touches the sums"),
        ("HGMMA.64x16x16.F32 R{sums}, gdesc[UR8], R{sums}", "touches the sums"),
    ],
)
def test_an_instruction_planted_after_a_product_is_judged(code, text, fault):
    index, product = next((index, each) for index, each in enumerate(code) if each.name == "HGMMA")
    sums, a = (int(operand[1:]) for operand in product.operands[:2])
    text = text.format(a=a, before_a=a - 3, sums=sums, before_sums=sums - 3, last_sum=sums + 15)
    opcode, operands = text.split(" ", 1)
    planted = replace(product, text=text, opcode=opcode, operands=tuple(operands.split(", ")))
    detour = [*code[:index], replace(product, following=(len(code),)), *code[index + 1 :], planted]
    faults = product_faults(detour)
    assert any(each.startswith(f"{text} {fault}") for each in faults) if fault else not faults
