"""Planted faults must be caught in both orders, and their mended twins must pass."""

import re

import numpy as np
import pytest

from nybble.gpu.emulator.driver import EmulatorFault

ARRAYS = """
    __shared__ __align__(16) volatile int a[128], b[128];
    extern __shared__ volatile int dynamic[];
    const auto fetch = [&](int chunk) { copy_async((int*)a + 4 * chunk, data + 4 * chunk); };
"""


def run(bench, body, threads=64):
    """`data` has 128 ints, `dynamic` has 64, and `one` is 1 in a way that the compiler cannot see."""
    function = bench.cuda("int* data, int one", ARRAYS + body)
    bench.run(function, np.zeros(128, np.int32), np.int32(1), threads=threads, shared_bytes=256)


FAULTS = {
    "data[2 * t + 2] = 0;": "thread 63: out-of-bounds global write of 4 bytes at offset 512 of the 512",
    "data[t] = data[t - one];": "thread 0: out-of-bounds global read of 4 bytes at offset -4",
    "*(int*)size_t(one - 1) = 0;": "out-of-bounds global write of 4 bytes at 0, near no allocation",
    "atomicAdd(data + 128, 1);": "out-of-bounds global atomic",
    "if (t == 0) copy_async((int*)a, data + 128);": "out-of-bounds global read of 16 bytes",
    "a[t + 65] = b[t];": "thread 63: out-of-bounds shared write of 4 bytes at offset 512 of a static array",
    "a[t] = b[t - one];": "thread 0: out-of-bounds shared read of 4 bytes at offset -4 of a static array",
    "dynamic[t + 1] = a[t];": "thread 63: out-of-bounds shared write .* of a dynamic array of 256 bytes",
    "volatile int own[4] = {}; data[t] = own[t % 5];": "out-of-bounds local read of 4 bytes at offset 16",
    "*(int4*)(data + one) = {};": "misaligned write of 16 bytes",
    "data[t] = *(volatile int*)((char*)a + 2 * one);": "misaligned read of 4 bytes",
    "volatile int own[4] = {}; data[t] = *(volatile int*)((char*)own + one);": "misaligned read",
    "if (t == 0) copy_async((int*)a, data + one);": "misaligned read of 16 bytes",
    "if (t == 0) copy_async((int*)a + one, data);": "misaligned cp.async of 16 bytes",
    "half2 m[4]; load_matrices(m, (int*)a + t);": "misaligned read of 16 bytes",
    "if (t < 32) __syncthreads(); else data[t] = __syncthreads_or(t);": "divergent barrier",
    "if (t < 32) __barrier_sync(0); else __syncthreads();": "divergent barrier",
    "if (t < 32) __barrier_sync(0); else { a[t] = 0; __barrier_sync(1); b[t] = 0; }": "divergent barrier",
    "if (t % 2) __syncthreads(); else __syncwarp();": "deadlock: lanes of one warp",
    "data[t] = t % 2 ? __shfl_xor_sync(~0u, t, 1) : __ballot_sync(~0u, one);": "deadlock: lanes of one warp",
    "data[t] = __shfl_sync(0xffff, t, 0);": "not in its own member mask",
    "if (t % 32 == 31) return; half2 m[4]; load_matrices(m, (int*)a);": "needs all 32 lanes",
    "if (t == 0) while (*(volatile int*)data == 0);": "deadlock: the warp is still looping",
    "if (t == 40) __trap();": "thread 40: the kernel trapped",
}


@pytest.mark.parametrize("body", FAULTS)
def test_a_fault_is_caught(either_order, body):
    with pytest.raises(EmulatorFault, match=FAULTS[body]):
        run(either_order, body)


# Each runs cleanly as it stands, and races once the part in « » is taken out.
RACES = {
    "read after write": "a[t] = 1; «__syncthreads();» data[t] = a[63 - t];",
    "write after read": "data[t] = a[63 - t]; «__syncthreads();» a[t] = 1;",
    "write after write": "a[t] = 1; «__syncthreads();» a[63 - t] = 2;",
    "a barrier met from two places": """
        if (t < 32) { a[t] = 1; «__barrier_sync(0);» } else { «__barrier_sync(0);» b[t] = a[t - 32]; }""",
    "within a warp": "a[t] = 1; «__syncwarp();» data[t] = a[t ^ 1];",
    "within one instruction": "«if (t == 0)» a[0] = t;",
    "syncwarp across warps": "a[t] = 1; __syncwarp(); «__syncthreads();» data[t] = a[t ^ 32];",
    "a shuffle orders nothing": """
        a[t] = 1; data[t] = __shfl_sync(~0u, t, 0); «__syncwarp();» b[t] = a[t ^ 1];""",
    "half a warp": """
        a[t] = 1; __syncwarp(0xffffu << (t & 16)); b[t] = a[t ^ 1]; «__syncwarp();» b[t] = a[t ^ 16];""",
    "one of many readers": "data[t] = a[0]; __syncwarp(); «__syncthreads();» if (t == 63) a[0] = 1;",
    "a lane among readers": "if (t < 32) data[t] = a[0]; «__syncwarp();» if (t == 31) a[0] = 1;",
    "the next turn of a loop": """
        for (int i = 0; i <= one; ++i) { a[t] = i; __syncthreads(); b[t] = a[0]; «__syncthreads();» }""",
    "bytes of one word": """
        ((volatile u8*)a)[t] = 1; b[t] = ((volatile u8*)a)[t]; «__syncwarp();» b[t] = a[t / 4];""",
    "a word of a vector": "if (t == 0) *(int4*)a = {}; «__syncthreads();» if (t == 63) data[0] = a[3];",
    "a vector over a word": "if (t == 0) data[0] = a[3]; «__syncthreads();» if (t == 63) *(int4*)a = {};",
    "read after atomics": """
        atomicAdd((int*)a, 1); __syncwarp(); «__syncthreads();» if (t == 0) data[0] = a[0];""",
    "atomics after write": "if (t == 0) a[0] = 0; «__syncthreads();» atomicAdd((int*)a, 1);",
    "atomics after read": "if (t == 0) data[0] = a[0]; «__syncthreads();» atomicAdd((int*)a, 1);",
    "no wait": "if (t < 32) { fetch(t); commit_copies(); «wait_copies<0>();» data[t] = a[4 * t]; }",
    "no commit": "if (t < 32) { fetch(t); «commit_copies();» wait_copies<0>(); data[t] = a[4 * t]; }",
    "the newest group": """
        if (t < 32) { fetch(t); commit_copies(); «commit_copies();» wait_copies<1>(); b[t] = a[4 * t]; }""",
    "a barrier is no wait": """
        if (t < 32) fetch(t); commit_copies(); «wait_copies<0>();» __syncthreads(); b[t] = a[t];""",
    "a wait is no barrier": """
        if (t < 32) fetch(t); commit_copies(); __syncthreads(); wait_copies<0>(); «__syncthreads();»
        b[t] = a[t];""",
    "another's wait": """
        if (t == 0) fetch(0); commit_copies(); if (t != 0 «|| one») wait_copies<0>(); __syncthreads();
        b[t] = a[0];""",
    "refilled too soon": """
        half2 m[4]; load_matrices(m, (int*)a + t % 32 * 4); «__syncthreads();» if (t < 32) fetch(t);""",
}


@pytest.mark.parametrize("name", RACES)
def test_a_race_is_caught_and_its_mended_twin_passes(either_order, name):
    run(either_order, re.sub("[«»]", "", RACES[name]))
    with pytest.raises(EmulatorFault, match="shared-memory race"):
        run(either_order, re.sub("«.*?»", "", RACES[name]))


def test_a_chain_of_partial_syncwarps_orders_its_ends(either_order):
    body = "if (t == 0) a[0] = 1; if (t < 2) __syncwarp(3); if (t == 1 || t == 2) __syncwarp(6);"
    run(either_order, body + "if (t == 2) data[0] = a[0];")
    with pytest.raises(EmulatorFault, match="race"):
        run(either_order, body + "if (t == 3) data[0] = a[0];")


def test_a_copy_left_in_flight_does_not_haunt_the_next_launch(bench):
    run(bench, "if (t < 32) fetch(t);")
    run(bench, "data[t] = a[t];")


def test_a_report_names_the_kernel_block_threads_and_lines(bench):
    function = bench.cuda(
        "int* data", ARRAYS + "if (blockIdx.y == 2) { a[t] = 1; if (t == 37) *data = a[5]; }"
    )
    with pytest.raises(EmulatorFault) as caught:
        bench.run(function, np.zeros(1, np.int32), grid=(1, 3, 1), threads=64)
    first, at, other = str(caught.value).splitlines()
    assert first.startswith("probe, block (0, 2, 0), thread 37: shared-memory race: read of byte 20")
    assert "the write by thread 5" in first
    assert re.match(r"  at PTX line \d+: ld\.volatile\.shared", at)
    assert re.match(r"  and PTX line \d+: st\.volatile\.shared", other)


def kernel_with(statement):
    return f".entry probe(.param .u32 n) {{\n.reg .b32 %r; .reg .b64 %l; .reg .pred %p;\n{statement}\n}}"


@pytest.mark.parametrize(("offset", "message"), [(4, "out-of-bounds param read"), (2, "misaligned read")])
def test_parameters_are_checked_like_other_memory(bench, offset, message):
    with pytest.raises(EmulatorFault, match=message):
        bench.run(bench.ptx(kernel_with(f"ld.param.u32 %r, [n+{offset}];")), np.int32(0))


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("mbarrier.inval.b64 %l;", "unknown instruction"),
        ("wgmma.fence.sync.aligned;", "wgmma needs the target sm_90a"),
        ("add.sat.s32 %r, %r, %r;", "unknown instruction or modifier: add.sat.s32"),
        ("bar.sync 1, 64;", "bar.sync with 2 operands"),
        ("mov.u32 %r, %clock;", "unknown operand %clock"),
        ("add.s32 %r, %l, 1;", "operand %l has the wrong type"),
        ("bra nowhere;", "unknown label"),
    ],
)
def test_what_is_unknown_is_refused_at_load(bench, statement, message):
    with pytest.raises(EmulatorFault, match=f"probe: .*{message}.*\n  at PTX line 3: {statement}"):
        bench.ptx(kernel_with(statement))
