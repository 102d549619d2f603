"""What the emulator cannot see, read from the machine code: waits for the kernel before, and fences."""

from dataclasses import replace

import numpy as np
import pytest

from nybble.gpu.cuda import nvrtc
from nybble.gpu.cuda.compiler import SOURCE_FOLDER, Compiler
from nybble.gpu.cuda.delta_net import delta_net_sources
from nybble.gpu.cuda.device import sources
from nybble.gpu.cuda.kernel import signature
from nybble.gpu.cuda.lora import lora_sources
from nybble.gpu.cuda.matmul_heads import matmul_heads_source
from nybble.gpu.cuda.wide_attention import wide_sources
from nybble.gpu.driver import SHARED_BYTES
from nybble.gpu.formats.w8a8 import W8A8
from nybble.tools.dev.disassembly import disassemble
from support.hopper import FP16, hopper_cases
from support.matmuls import G128
from support.orderings import SIGNAL, fence_faults, overlap_faults

LAYER = {
    "gather",
    "gemv",
    "gemm",
    "add_norm",
    "sandwich_norm",
    "softcap",
    "join",
    "kv_append",
    "attention_prefill",
    "attention_decode",
    "quantize_w8a8",
    "moe_route",
    "moe_combine",
    "moe_gate_up",
    "moe_down",
    "delta_recurrent",
    "delta_prepare",
    "delta_scan",
    "delta_finish",
    "wide_prepare",
    "wide_attention",
    "wide_merge",
    "matmul_heads",
    "lora_shrink",
    "lora_expand",
}
# What each kernel may read before its wait. No kernel writes these, but for `pages` and
# `assignments`, which give only hints, and the items, which rewind.cu moves before a step's first kernel.
EARLY = {
    "gemv": {"weights"},
    "gemm": {"weights"},
    "matmul_heads": {"weights"},
    "gemm_wgmma": {"weights"},
    "attention_decode": {"counts", "items", "pages"},
    "wide_attention": {"counts", "decode_items", "prefill_items", "pages"},
    "wide_merge": {"counts", "decode_items", "prefill_items"},
    "delta_recurrent": {"counts", "items"},
    "moe_route": {"counts"},
    "moe_gate_up": {"counts"},
    "moe_down": {"counts", "assignments", "weights"},
    "lora_shrink": {"segments", "order", "factors", "a", "b", "gain"},
    "lora_expand": {"segments", "order", "factors", "b"},
}
# The matmul before it writes none of these, and signals after its wait: so earlier kernels have ended.
SETTLED = {"lora_shrink": {"x", "residual", "shrunk"}}
# The kernel after it reads early only what no kernel writes. All others must wait first, for SETTLED's sake.
SIGNALS_EARLY = {"lora_shrink"}


def model_sources(arch):
    return sources(np.dtype(np.float16), [G128, W8A8], 128, SHARED_BYTES[arch])


def faults_of(source, binary, arch):
    (entry, parameters), code = signature(source), disassemble(binary)
    faults = fence_faults(code)
    if binary.waits:
        constant, settled = (frozenset(each.get(entry, ())) for each in (EARLY, SETTLED))
        faults += overlap_faults(code, arch, parameters, constant, settled)
        faults = [each for each in faults if not (entry in SIGNALS_EARLY and SIGNAL in each)]
        faults += [] if any(each.name == SIGNAL for each in code) else ["it never lets the next one start"]
    return faults


LATER = pytest.mark.exhaustive  # CI runs these with CUDA 12 alone


@pytest.mark.parametrize(
    "arch",
    [pytest.param(90, marks=LATER if nvrtc.version()[0] == 12 else ()), pytest.param(120, marks=LATER)],
)
def test_a_layers_kernels_wait_before_they_touch_activations_and_fence_their_counters(arch):
    wanted = (
        model_sources(arch) + delta_net_sources(FP16) + wide_sources(FP16, [16]) + [matmul_heads_source(FP16)]
    )
    wanted += lora_sources(FP16)
    built = dict(zip(wanted, Compiler(arch).compile_all(wanted), strict=True))
    assert {signature(source)[0] for source, binary in built.items() if binary.waits} >= LAYER
    for source, binary in built.items():
        if binary.waits or "atom.global.inc" in binary.ptx:
            assert not faults_of(source, binary, arch), source
        assert not binary.waits or ".nc." not in binary.ptx, source


@pytest.mark.parametrize(("source", "_"), hopper_cases(FP16))
def test_so_do_hoppers(source, _):
    binary = Compiler(90).compile(source)
    assert binary.waits and ".nc." not in binary.ptx and not faults_of(source, binary, 90)


WAIT = "  wait_for_inputs();\n"
COPY = "  if (x) copy_async(shared, x);\n"


@pytest.mark.parametrize(
    ("file", "right", "wrong", "fault"),
    [
        ("gemm/gemv.cu", WAIT, COPY + WAIT, "a read of ['x']"),
        ("common/add_norm.cu", WAIT, "  residual[0] = 0;\n" + WAIT, "before the wait: STG"),
        ("common/add_norm.cu", WAIT, "  if (blockIdx.x == 9) return;\n" + WAIT, "EXIT"),
        ("common/add_norm.cu", WAIT, "  if (partial) wait_for_inputs();\n", "'residual']: "),
        ("common/add_norm.cu", WAIT, "  let_next_start();\n" + WAIT, "before the wait: PREEXIT"),
    ],
)
def test_a_misplaced_wait_is_found(file, right, wrong, fault):
    source = next(each for each in model_sources(90) if each.file == file)
    assert right in source.read()
    source = replace(source, text=source.read().replace(right, wrong))
    assert any(fault in each for each in faults_of(source, Compiler(90).compile(source), 90))


@pytest.mark.exhaustive
def test_an_early_read_of_activations_through_l1_is_found():
    shrink = lora_sources(FP16)[0]
    source = replace(shrink, text=shrink.read().replace("v = load_coherent(", "v = *("))
    (fault, *_) = faults_of(source, Compiler(90).compile(source), 90)
    assert "a read of ['x']" in fault


@pytest.mark.parametrize(
    ("right", "wrong", "fault"),
    [
        ("  __threadfence();\n  __syncthreads();", "  __syncthreads();", "no fence before"),
        (
            "  __threadfence();\n  __syncthreads();",
            "  __threadfence_block();__syncthreads();",
            "no fence before",
        ),
        ("  __threadfence();\n  __syncthreads();", "  __syncthreads();__threadfence();", "no barrier before"),
        ("    __threadfence();\n  }", "  }", "no fence between"),
    ],
)
def test_a_missing_fence_is_found(right, wrong, fault):
    header = (SOURCE_FOLDER / "common/threads.cuh").read_text()
    assert right in header
    kernel = """
KERNEL(64) join(float4* parts, u32* counter) {
  parts[64 * blockIdx.x + threadIdx.x] = {1, 2, 3, 4};
  if (last_to_arrive(counter, gridDim.x)) parts[threadIdx.x] = load_coherent(parts + 64 + threadIdx.x);
}"""
    good, bad = (
        fence_faults(disassemble(Compiler(90).compile(replace(model_sources(90)[0], text=text + kernel))))
        for text in (header, header.replace(right, wrong))
    )
    assert not good and any(fault in each for each in bad)
