"""Each rule of wgmma, broken once. test_triton.py has the layouts that another compiler chose."""

import re
from pathlib import Path

import numpy as np
import pytest

from nybble.gpu.emulator.driver import EmulatorFault

# The faults are written in PTX: from CUDA, the assembler would refuse many of them first.
HEAD = """.target sm_90a
.extern .shared .align 1024 .b8 tiles[];
.entry probe(.param .u64 data) {
.reg .b32 %t, %at, %x, %s<8>, %u<4>, %a<4>; .reg .b64 %data, %own, %b, %l; .reg .pred %p, %warp1;
mov.u32 %t, %tid.x; shr.u32 %x, %t, 5; setp.eq.u32 %warp1, %x, 1;
ld.param.u64 %data, [data]; mad.wide.u32 %own, %t, 16, %data;
mov.u32 %at, tiles; mad.lo.u32 %at, %t, 16, %at; mov.b64 %b, 0x4000004000010000;
"""
PRODUCT = "wgmma.mma_async.sync.aligned.m64n{}k16.f32.f16.f16 {{{}}}, {{%a0, %a1, %a2, %a3}}, %b, 1, 1, 1, 0;"
WORDS = {
    "store": "st.shared.v4.b32 [%at], {%t, %t, %t, %t};",
    "copy": "cp.async.cg.shared.global [%at], [%own], 16;",
    "land": "cp.async.wait_all;",
    "proxy": "fence.proxy.async.shared::cta;",
    "barrier": "bar.sync 0;",
    "fence": "wgmma.fence.sync.aligned;",
    "multiply": PRODUCT.format(8, "%s0, %s1, %s2, %s3"),
    "multiply_wider": PRODUCT.format(16, "%s0, %s1, %s2, %s3, %s4, %s5, %s6, %s7"),
    "multiply_renamed": PRODUCT.format(8, "%u0, %u1, %u2, %u3"),
    "rename": "mov.b32 %u0, %s0; mov.b32 %u1, %s1; mov.b32 %u2, %s2; mov.b32 %u3, %s3;",
    "commit": "wgmma.commit_group.sync.aligned;",
    "wait0": "wgmma.wait_group.sync.aligned 0;",
    "wait1": "wgmma.wait_group.sync.aligned 1;",
    "read_sum": "st.global.b32 [%own], %s1;",
    "read_renamed": "st.global.b32 [%own], %u1;",
    "write_sum": "add.u32 %s2, %t, 1;",
    "zero_sum": "mov.b32 %s2, 0;",
    "read_a": "st.global.b32 [%own], %a3;",
    "write_a": "ld.global.b32 %a3, [%own];",
    "move_to_a": "add.u32 %x, %t, 1; mov.b32 %a3, %x;",
    "sum_to_a": "mov.b32 %a3, %s0;",
    "but_warp1": "@!%warp1",
    "in_warp1": "@%warp1",
    "step_b": "add.u64 %b, %b, 2;",
}
GROUP = "fence multiply commit"
UNWAITED = "of a wgmma that the warp has not waited for"


def run(bench, words, threads=128, shared_bytes=2048):
    ptx = HEAD + "\n".join(WORDS.get(word, word) for word in words.split()) + "\n}"
    bench.run(bench.ptx(ptx), np.zeros(1024, np.int32), threads=threads, shared_bytes=shared_bytes)


# Each runs cleanly as it stands, and faults once the part in « » is taken out.
NEEDED = {
    # A product reads its tiles until the wait.
    f"{GROUP} «wait0» barrier store wait0": "write of byte .* which a wgmma reads until its wait",
    f"{GROUP} «commit» wait1 barrier copy wait0": "cp.async of byte .* which a wgmma reads until its wait",
    "fence multiply «commit» wait0 barrier store commit wait0": "which a wgmma reads until its wait",
    f"{GROUP} barrier wait0 «barrier» store": "shared-memory race",
    f"{GROUP} «wait0»": "exits before it has waited",
    # Its registers are its own until then.
    f"{GROUP} «wait0» read_sum wait0": f"read of an accumulator {UNWAITED}",
    f"{GROUP} multiply commit wait1 «wait0» read_sum wait0": f"read of an accumulator {UNWAITED}",
    f"{GROUP} «wait0» write_sum wait0": f"write to an accumulator {UNWAITED}",
    f"{GROUP} «wait0» zero_sum wait0": f"write to an accumulator {UNWAITED}",
    f"{GROUP} read_a «wait0» write_a wait0": f"write to an A register {UNWAITED}",
    f"{GROUP} «wait0» move_to_a wait0": f"write to an A register {UNWAITED}",
    f"{GROUP} «wait0» fence multiply_wider commit wait0": f"another shape on an accumulator {UNWAITED}",
    f"{GROUP} rename multiply_renamed commit «wait0» read_renamed wait0": f"read of .* {UNWAITED}",
    f"{GROUP} «wait0» sum_to_a fence multiply_renamed commit wait0": UNWAITED,
    # A fence hands them over.
    "«fence» multiply commit wait0": "no wgmma.fence precedes the first product",
    "fence write_sum «fence» multiply commit wait0": "no wgmma.fence .* the write of an accumulator",
    f"{GROUP} wait0 read_sum «fence» multiply commit wait0": "no wgmma.fence .* the read of an accumulator",
    "fence write_a «fence» multiply commit wait0": "no wgmma.fence .* the write of an A register",
    "fence move_to_a «fence» multiply commit wait0": "no wgmma.fence .* the write of an A register",
    # It sees a write after a barrier and a proxy fence.
    f"store «proxy» barrier {GROUP} wait0": "the write by thread .* with no proxy fence between",
    f"store barrier «proxy» {GROUP} wait0": "with no proxy fence between",
    f"store but_warp1 proxy «proxy» barrier {GROUP} wait0": "by thread 36 with no proxy fence between",
    f"store barrier but_warp1 proxy «proxy» {GROUP} wait0": "thread 32: .* with no proxy fence between",
    f"copy proxy land «proxy» barrier {GROUP} wait0": "the cp.async by .* with no proxy fence between",
    f"copy «land» proxy barrier {GROUP} wait0": "that it has not waited for",
    f"store proxy «barrier» {GROUP} wait0": "shared-memory race",
}
# The four warps agree. Each of these faults as it stands, and runs cleanly once the part in « » is taken out.
HARMFUL = [
    "fence «but_warp1» multiply commit wait0",
    f"{GROUP} wait0 «in_warp1» commit",
    f"«in_warp1» step_b {GROUP} wait0",
    f"{GROUP} wait0 «in_warp1» fence barrier «but_warp1» fence",
]


@pytest.mark.parametrize("words", NEEDED)
def test_a_missing_step_is_named(either_order, words):
    run(either_order, re.sub("[«»]", "", words))
    with pytest.raises(EmulatorFault, match=NEEDED[words]):
        run(either_order, re.sub("«.*?»", "", words))


@pytest.mark.parametrize("words", HARMFUL)
def test_the_warps_of_a_warpgroup_must_agree(either_order, words):
    run(either_order, re.sub("«.*?»", "", words))
    with pytest.raises(EmulatorFault, match="thread 32: divergent warpgroup"):
        run(either_order, re.sub("[«»]", "", words))


@pytest.mark.parametrize(
    ("before", "options", "message"),
    [
        ("", {"threads": 192}, "needs four warps, but its warpgroup has 2"),
        ("", {"shared_bytes": 1000}, "out-of-bounds shared read by wgmma at offset 1008"),
        ("add.u64 %b, %b, 128;", {}, "byte 2048, which is in no array"),
        ("or.b64 %b, %b, 0x2000000000000;", {}, "has a base offset"),
        ("cvt.u64.u32 %l, %t; add.u64 %b, %b, %l;", {}, "different descriptors"),
    ],
)
def test_a_product_that_cannot_run_is_refused(bench, before, options, message):
    with pytest.raises(EmulatorFault, match=message):
        run(bench, f"{before} {GROUP} wait0", **options)


def test_a_report_quotes_the_product_too(bench):
    with pytest.raises(
        EmulatorFault, match=r"at PTX line \d+: st.global.*\n  and PTX line \d+: wgmma.mma_async"
    ):
        run(bench, f"{GROUP} read_sum wait0")


def test_a_warp_that_left_its_warpgroup_early_is_reported_at_its_exit(bench):
    with pytest.raises(EmulatorFault, match=r"thread 32: divergent warpgroup.*\n  at PTX line 8: @%warp1"):
        run(bench, f"in_warp1 exit; barrier barrier {GROUP} wait0")


def test_only_hopper_loads_it(make_bench):
    with pytest.raises(EmulatorFault, match="code for sm_90a cannot run on sm_120"):
        make_bench(arch=120).ptx((Path(__file__).parent / "triton_ptx/attention_wgmma.ptx").read_text())


def test_a_product_counts_once_for_each_warp_and_its_tile_once_for_all(make_bench):
    bench = make_bench()
    run(bench, "fence multiply_wider commit wait0 read_sum")
    lines = bench.driver.counters.by_line("probe")
    product, store = (next(n for line, n in lines.items() if word in line) for word in ("mma_async", "st."))
    assert (product.instructions, product.wavefronts, store.instructions) == (4, 16 * 32 // 128, 4)


@pytest.mark.parametrize("transposed", [False, True])
def test_unswizzled_tiles_and_a_negative_sign(bench, rng, transposed):
    """Triton emits neither. Such a tile is 8 x 8 blocks: here 128 bytes apart along K, and 256 across."""
    a, b = rng.normal(size=(2, 64, 16)).astype(np.float16)
    blocks = np.stack([a, b]).reshape(16, 8, 2, 8).transpose((0, 2, 3, 1) if transposed else (0, 2, 1, 3))
    data = blocks.copy().ravel().view(np.float32)
    body = f"""
        cp.async.cg.shared.global [%at], [%own], 16; cp.async.cg.shared.global [%at+2048], [%own+2048], 16;
        cp.async.wait_all; fence.proxy.async; bar.sync 0; wgmma.fence.sync.aligned;
        wgmma.mma_async.sync.aligned.m64n16k16.f32.f16.f16 {{%s0, %s1, %s2, %s3, %s4, %s5, %s6, %s7}},
            0x1000080000, 0x1000080080, 0, 1, -1, {transposed:d}, {transposed:d};
        wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;
        st.global.v4.b32 [%own], {{%s0, %s1, %s2, %s3}};
        st.global.v4.b32 [%own+2048], {{%s4, %s5, %s6, %s7}}; }}"""
    bench.run(bench.ptx(HEAD + body), data, threads=128, shared_bytes=4096)
    sums = data.reshape(2, 4, 8, 4, 2, 2).transpose(1, 4, 2, 0, 3, 5)  # from [tile][warp][g][t][i / 2][i % 2]
    np.testing.assert_allclose(sums.reshape(64, 16), -a.astype(np.float64) @ b[:16].T, atol=1e-5)
