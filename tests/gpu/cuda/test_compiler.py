import hashlib
import sys

import pytest

from nybble import NybbleError
from nybble.gpu.cuda import compiler, nvrtc
from nybble.gpu.cuda.compiler import Compiler, Source, usage

STORE = """
#include "answer.cuh"
extern "C" __global__ void store(int* out) { *out = ANSWER + EXTRA; }
"""
GREEDY = """
extern "C" __global__ void tile(float* x) {
    __shared__ float rows[300];
    rows[threadIdx.x] = x[threadIdx.x];
    __syncthreads();
    x[threadIdx.x] = rows[299 - threadIdx.x];
}
extern "C" __global__ void __launch_bounds__(1024, 2) spill(volatile float* x) {
    float held[64];
    #pragma unroll
    for (int i = 0; i < 64; ++i) held[i] = x[i];
    #pragma unroll
    for (int i = 0; i < 64; ++i) x[i] = held[63 - i];
}
"""


def store(extra=0):
    return Source("store.cu", (("EXTRA", extra),))


@pytest.fixture(autouse=True)
def sources(tmp_path, monkeypatch):
    monkeypatch.setenv("NYBBLE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(compiler, "SOURCE_FOLDER", tmp_path)
    (tmp_path / "store.cu").write_text(STORE)
    (tmp_path / "answer.cuh").write_text("#define ANSWER 4200\n")
    return tmp_path


@pytest.fixture
def builds(monkeypatch):
    """The names of the files that reach NVRTC."""
    names, build = [], nvrtc.build
    monkeypatch.setattr(nvrtc, "build", lambda name, *rest: names.append(name) or build(name, *rest))
    return names


def test_one_compile_gives_the_cubin_the_ptx_and_the_report():
    binary = Compiler(80).compile(store(7))
    cubin = binary.cubin.read_bytes()
    section_table, sections = int.from_bytes(cubin[40:48], "little"), int.from_bytes(cubin[60:62], "little")
    assert cubin.startswith(b"\x7fELF") and len(cubin) >= section_table + 64 * sections
    assert binary.digest == hashlib.sha256(cubin).hexdigest()
    assert ".target sm_80" in binary.ptx and "4207" in binary.ptx and "\0" not in binary.ptx
    assert "'store' for 'sm_80'" in binary.report


def test_a_second_start_compiles_nothing(builds):
    assert Compiler(80).compile(store()) == Compiler(80).compile(store())
    assert builds == ["store.cu"]


def test_whatever_changes_the_code_misses_the_cache(sources, builds, monkeypatch):
    Compiler(80).compile(store())
    assert "4201" in Compiler(80).compile(store(1)).ptx
    assert ".target sm_90" in Compiler(90).compile(store()).ptx
    (sources / "answer.cuh").write_text("#define ANSWER 5300\n")
    assert "5300" in Compiler(80).compile(store()).ptx
    (sources / "store.cu").write_text(STORE.replace("EXTRA", "9"))
    assert "5309" in Compiler(80).compile(store()).ptx
    monkeypatch.setattr(nvrtc, "version", lambda: (99, 0))
    Compiler(80).compile(store())
    assert len(builds) == 6


def test_only_the_headers_that_a_source_reaches_are_in_its_key(sources, builds):
    (sources / "answer.cuh").write_text('#pragma once\n#include "inner.cuh"\n')
    (sources / "inner.cuh").write_text('#include "answer.cuh"\n#define ANSWER 4200\n')
    Compiler(80).compile(store())
    (sources / "other.cuh").write_text("#define ANSWER 1\n")
    Compiler(80).compile(store())
    assert len(builds) == 1
    (sources / "inner.cuh").write_text("#define ANSWER 5300\n")
    assert "5300" in Compiler(80).compile(store()).ptx


@pytest.mark.parametrize(
    ("suffix", "damage"),
    [
        ("json", lambda data: data[:50]),
        ("json", lambda data: b"7"),
        ("json", lambda data: data.replace(b"4200", b"4300")),
        ("cubin", lambda data: data[:-1]),
    ],
)
def test_a_damaged_entry_is_built_again(suffix, damage):
    first = Compiler(80).compile(store())
    cubin = first.cubin.read_bytes()
    (path,) = first.cubin.parent.glob(f"*.{suffix}")
    path.write_bytes(damage(path.read_bytes()))
    second = Compiler(80).compile(store())
    assert (second.ptx, second.cubin.read_bytes()) == (first.ptx, cubin)


def test_compile_all_keeps_the_order_and_builds_a_repeat_once(builds):
    extras = [3, 1, 3, 2]
    binaries = Compiler(80).compile_all(store(extra) for extra in extras)
    assert all(str(4200 + extra) in binary.ptx for extra, binary in zip(extras, binaries, strict=True))
    assert len(builds) == 3


def test_usage_tells_kernels_apart():
    used = usage(Compiler(80).compile(Source("greedy.cu", text=GREEDY)))
    assert set(used) == {"tile", "spill"}
    assert (used["tile"].static_shared_bytes, used["tile"].spill_bytes, used["tile"].stack_bytes) == (
        1200,
        0,
        0,
    )
    assert (used["spill"].registers, used["spill"].static_shared_bytes) == (32, 0)  # 65536 / (1024 * 2)
    assert used["spill"].spill_bytes > 0 and used["spill"].stack_bytes > 0


def test_a_fault_in_the_source_names_its_line():
    with pytest.raises(nvrtc.NvrtcError, match=r"bad\.cu\(2\).*nothing"):
        Compiler(80).compile(Source("bad.cu", text="\n__global__ void f() { nothing(); }"))


def test_an_instruction_that_the_card_lacks_is_refused():
    source = Source("new.cu", text='__global__ void f() { asm volatile("griddepcontrol.wait;"); }')
    Compiler(90).compile(source)
    with pytest.raises(nvrtc.NvrtcError, match="sm_90"):
        Compiler(80).compile(source)


def test_an_unknown_architecture_is_refused():
    with pytest.raises(NybbleError, match=r"sm_999.*sm_80"):
        Compiler(999)


def test_a_missing_nvrtc_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    with pytest.raises(NybbleError, match=r"\.\[cuda12\]|cuda12 extra"):
        Compiler(80)


def test_nvrtc_13_is_refused_beside_a_cuda_12_driver(monkeypatch):
    monkeypatch.setattr(nvrtc, "version", lambda: (13, 0))
    nvrtc.check_driver(13)
    with pytest.raises(NybbleError, match=r"NVRTC 13\.0.*CUDA 12"):
        nvrtc.check_driver(12)
