"""Every kernel variant, built for every architecture by the NVRTC that is installed."""

import inspect
import re
from itertools import product

import numpy as np
import pytest

from nybble.gpu import lora
from nybble.gpu.cuda import nvrtc, sampling, tiling
from nybble.gpu.cuda.attention import attention_build
from nybble.gpu.cuda.attention_wgmma import wgmma_build
from nybble.gpu.cuda.compare import compare_source
from nybble.gpu.cuda.compiler import SAME_CODE, SOURCE_FOLDER, Compiler, Source, usage
from nybble.gpu.cuda.delta_net import SCAN, SCAN_SHARED_BYTES, delta_net_sources
from nybble.gpu.cuda.device import sources
from nybble.gpu.cuda.kernel import BFLOAT16, ELEMENT_TYPES, signature
from nybble.gpu.cuda.lora import CHUNK_BYTES, GROUP_RANKS, SHRUNK_QUADS, lora_sources
from nybble.gpu.cuda.matmul_heads import matmul_heads_source
from nybble.gpu.cuda.pool import POOL
from nybble.gpu.cuda.ranks import RANK_SOURCES
from nybble.gpu.cuda.slabs import library_sources
from nybble.gpu.cuda.speculation import SPECULATION_SOURCES
from nybble.gpu.cuda.vision import full_attention_build, vision_sources
from nybble.gpu.cuda.wide_attention import WIDE_SHARED_BYTES, wide_sources
from nybble.gpu.driver import SHARED_BYTES
from nybble.gpu.formats import WEIGHT_FORMATS
from nybble.gpu.formats.dense import DENSE
from nybble.gpu.routing import NOWHERE
from nybble.gpu.sampling import MAX_TOP_LOGPROBS, NOT_FINITE
from nybble.gpu.spans import PAGE_TOKENS
from nybble.tools.dev.disassembly import disassemble
from support.build_record import BuildRecord
from support.hopper import hopper_builds, hopper_cases
from support.matmuls import G128
from support.products import product_faults
from support.scaled import SCALED

DTYPES = (np.dtype(np.float16), BFLOAT16)
# From the CUDA programming guide, and on purpose not from the table that the product reads.
CARD_KIB = {70: 96, 75: 64, 80: 163, 86: 99, 90: 227, 100: 227, 120: 99, 89: 99}
CARD_KIB |= {87: 163, 88: 99, 103: 227, 107: 227, 110: 227, 121: 99}  # from CCCL's arch_traits.h
TARGETS = [arch for arch in CARD_KIB if arch not in SAME_CODE]
FP16, BF16 = DTYPES
CASES = [
    (arch, dtype)
    for arch, dtype in product(TARGETS, DTYPES)
    if arch in nvrtc.architectures() and (arch >= 80 or dtype == FP16)
]
# What `make test` builds with each major version of NVRTC. `.ci/run` and `make test-all` build the rest.
# The "common" variants are those for heads of 128 and groups of 128. The "scaled" are FP8, FP4 and INT8.
USUAL = {
    (12, "common"): {(70, FP16), (75, FP16), (90, FP16), (90, BF16)},
    (13, "common"): {(80, BF16), (90, FP16), (120, FP16)},
}
BUILDS = [
    pytest.param(
        *case,
        part,
        id=f"sm_{case[0]}-{case[1]}-{part}",
        marks=() if case in USUAL.get((nvrtc.version()[0], part), ()) else pytest.mark.exhaustive,
    )
    for case in CASES
    for part in ("common", "other", "scaled")
]
# CI builds heads of 80 and 96 for these targets only. Its formats are the three of 96, and 16 bits of 80.
NARROW_IN_CI = {(75, FP16), (86, BF16), (90, BF16), (120, BF16)}
NARROW_BUILDS = [
    pytest.param(
        *case,
        head,
        bits,
        id=f"sm_{case[0]}-{case[1]}-{head}-{bits}",
        marks=[pytest.mark.builds] if case in NARROW_IN_CI and (head == 96 or bits == 16) else [],
    )
    for case in CASES
    for head, bits in product((80, 96), (16, 8, 4))
]


def heads(arch):
    return (64, 128) if arch < 80 else (64, 128, 256)


def every_source(arch, dtype):
    found = (sources(dtype, WEIGHT_FORMATS, head, SHARED_BYTES[arch], (16, 8, 4)) for head in heads(arch))
    own = dict.fromkeys(source for format in found for source in format)
    own |= dict.fromkeys(vision_sources(dtype, (64, 72, 128), arch))
    own |= dict.fromkeys(lora_sources(dtype))
    own |= dict.fromkeys(delta_net_sources(dtype) if arch >= 80 else ())
    own |= dict.fromkeys([*wide_sources(dtype), matmul_heads_source(dtype)] if arch >= 80 else ())
    return [
        *own,
        *library_sources(dtype, WEIGHT_FORMATS),
        compare_source(dtype),
        *RANK_SOURCES,
        *SPECULATION_SOURCES,
        POOL,
    ]


def dynamic_shared_bytes(arch, dtype):
    """The GEMV's depends on the shape: tests/gpu/cuda/test_tiling.py bounds it."""
    sizes = {SCAN: SCAN_SHARED_BYTES}
    sizes[lora_sources(dtype)[1]] = lora.MAX_PARTS * lora.MAX_RANK // lora.RANK_STEP * CHUNK_BYTES
    sizes |= {it: WIDE_SHARED_BYTES for it in wide_sources(dtype) if "wide_attention" in it.file}
    for head, bits in product(heads(arch), (16, 8, 4)):
        build = attention_build(dtype, head, bits, SHARED_BYTES[arch])
        sizes |= {build.decode: build.decode_shared_bytes, build.prefill: build.prefill_shared_bytes}
    for head in (64, 72, 128):
        source, shared_bytes = full_attention_build(dtype, head, arch)
        sizes[source] = shared_bytes
    for format in WEIGHT_FORMATS:
        gemv, *tiles = tiling.variants(format, SHARED_BYTES[arch])
        sizes[gemv.source(dtype)] = SHARED_BYTES[arch]
        sizes |= {tile.source(dtype): tile.shared_bytes for tile in tiles}
    return sizes


@pytest.mark.builds
@pytest.mark.parametrize(("arch", "dtype", "part"), BUILDS)
def test_every_variant_builds_without_spills_and_fits_the_card(arch, dtype, part, pytestconfig):
    common = sources(dtype, [DENSE, G128], 128, SHARED_BYTES[arch], (16, 4))
    common += vision_sources(dtype, [128], arch)
    headers = {format.macros["FORMAT"] for format in SCALED}
    scaled = [it for it in every_source(arch, dtype) if dict(it.defines).get("FORMAT") in headers]
    other = [it for it in every_source(arch, dtype) if it not in common + scaled]
    wanted = {"common": common, "other": other, "scaled": scaled}[part]
    dynamic = dynamic_shared_bytes(arch, dtype)
    # The common variants, and all of the H100's, are built every time.
    record = BuildRecord(None if part == "common" or arch == 90 else pytestconfig.getoption("build_record"))
    check = [*map(inspect.getsource, (check_builds, usage)), CARD_KIB[arch], *map(dynamic.get, wanted)]
    with record.case(f"sm_{arch} {dtype} {part}", arch, wanted, *check):
        check_builds(arch, wanted, dynamic)


@pytest.mark.builds
@pytest.mark.parametrize(("source", "shared_bytes"), hopper_cases(*DTYPES))
def test_so_do_hoppers_and_nothing_disturbs_their_products(source, shared_bytes, request):
    # CUDA 12 builds them every time.
    record = BuildRecord(request.config.getoption("build_record") if nvrtc.version()[0] > 12 else None)
    code = check_hopper_build, check_builds, usage, *map(inspect.getmodule, (product_faults, disassemble))
    with record.case(request.node.callspec.id, 90, [source], *map(inspect.getsource, code), shared_bytes):
        check_hopper_build(source, shared_bytes)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("arch", "dtype", "head", "bits"), NARROW_BUILDS)
def test_so_do_those_for_heads_of_80_and_96(arch, dtype, head, bits):
    build = attention_build(dtype, head, bits, SHARED_BYTES[arch])
    sizes = {build.decode: build.decode_shared_bytes, build.prefill: build.prefill_shared_bytes}
    check_builds(arch, [build.append, *sizes], sizes)
    if arch == 90:
        check_hopper_build(*wgmma_build(dtype, head, bits))


def check_hopper_build(source, shared_bytes):
    """The compiler itself refuses a build whose products the assembler has serialised."""
    check_builds(90, [source], {source: shared_bytes})
    code = disassemble(Compiler(90).compile(source))
    assert any(each.name == "HGMMA" for each in code) and not product_faults(code)


def check_builds(arch, wanted, dynamic):
    faults = []
    for source, binary in zip(wanted, Compiler(arch).compile_all(wanted), strict=True):
        entry, parameters = signature(source)
        used, threads = usage(binary)[entry], int(re.search(r"\.maxntid (\d+)", binary.ptx)[1])
        assert 0 < used.registers * threads <= 65536
        if used.spill_bytes or used.stack_bytes:
            faults.append((source, used))
        if used.static_shared_bytes + dynamic.get(source, 0) > CARD_KIB[arch] << 10:
            faults.append((source, "shared memory"))

        declared = re.findall(rf"\.param \.(\w+) [^,)]*?{entry}_param_\d+", binary.ptx)
        kinds = ["u64" if p.is_pointer else {"int": "u32", "float": "f32"}[p.c_type] for p in parameters]
        assert declared == kinds, source
    assert not faults, "\n".join(map(str, faults))


def test_every_card_that_nvrtc_knows_can_be_named():
    """sm_72 has no driver for CUDA 12, and CUDA 13 renamed sm_101 as sm_110."""
    known = {arch for arch in nvrtc.architectures() if arch >= 70} - {72, 101}
    assert {arch: SHARED_BYTES.get(arch) for arch in known} == {arch: CARD_KIB[arch] << 10 for arch in known}


@pytest.mark.parametrize(("card", "target"), SAME_CODE.items())
def test_a_card_takes_only_cubins_that_run_on_it_and_fit(card, target):
    assert card // 10 == target // 10 and card > target and CARD_KIB[card] == CARD_KIB[target]
    assert every_source(card, FP16) == every_source(target, FP16)


def test_no_load_can_move_above_a_wait_and_new_tokens_are_fenced():
    """test_ordering.py reads the machine code for the rest."""
    built = sources(DTYPES[0], [G128], 128, SHARED_BYTES[90], (16, 4))
    for source, binary in zip(built, Compiler(90).compile_all(built), strict=True):
        assert ".nc." not in binary.ptx, source
        if source.file == "attention/attention_decode.cu":  # the new token, before its page is fetched
            steps = re.findall(r"membar\.gl|bar\.sync|st\.global", binary.ptx)
            assert "st.global membar.gl bar.sync" in " ".join(steps)


def test_every_source_file_is_among_the_variants():
    assert {source.file for source in (*every_source(90, FP16), *hopper_builds(FP16))} == {
        str(path.relative_to(SOURCE_FOLDER)) for path in SOURCE_FOLDER.rglob("*.cu")
    }


def test_inline_ptx_is_in_two_headers():
    users = [path.name for path in SOURCE_FOLDER.rglob("*.cu*") if re.search(r"\basm\b", path.read_text())]
    assert sorted(users) == ["ptx.cuh", "wgmma.cuh"]


@pytest.mark.parametrize("format", WEIGHT_FORMATS, ids=str)
def test_python_and_cuda_agree_on_a_format(format):
    claims = [
        f"Record::BYTES == {format.record_bytes}",
        f"2 * Record::K == {format.input_bytes}",
        f"Record::K * (QUANTIZED_INPUT ? 2 : 1) == {format.record_inputs}",
        f"QUANTIZED_INPUT == {format.quantizes_input:d}",
        f"GROUP_SCALES * SCALED_K == {format.group_size if format.scales_sums else 0}",
        f"CHANNEL_SCALES == {format.has_channel_scales:d}",
    ]
    text = "#include FORMAT\n" + "".join(f'static_assert({claim}, "{claim}");\n' for claim in claims)
    macros = (("BF16", 0), *format.macros.items())
    Compiler(90).compile(
        Source("claims.cu", macros, text + "KERNEL(1) claims() {}")
    )  # raises if one is false


def test_python_and_cuda_agree_on_layouts_and_constants():
    claims = [
        f"PAGE_TOKENS == {PAGE_TOKENS} && NOWHERE == {NOWHERE}",
        f"MAX_TOP_LOGPROBS == {MAX_TOP_LOGPROBS} && NOT_FINITE == {NOT_FINITE}",
        f"SLICE == {sampling.SLICE} && THREADS == {sampling.MAX_SLICES}",
        f"MAX_PARTS == {lora.MAX_PARTS} && SEGMENT_ROWS == {lora.SEGMENT_ROWS} && BASE == {lora.BASE}",
        f"CHUNK_RANKS == {lora.RANK_STEP} && COLUMN_STEP == {lora.COLUMN_STEP}",
        f"GROUP_RANKS == {GROUP_RANKS} && sizeof(Shrunk) == 16 * {SHRUNK_QUADS}",
        f"sizeof(RankChunk) == {CHUNK_BYTES}",
    ]
    for name, dtype in ELEMENT_TYPES.items():
        claims.append(f"sizeof({name}) == {dtype.itemsize}")
        for field, (_, offset) in (dtype.fields or {}).items():
            if not field.startswith("padding"):
                claims.append(f"OFFSET({name}, {field}) == {offset}")
    text = '#include "moe/routing.cuh"\n#include "sampling/sampling.cuh"\n#include "lora/segments.cuh"\n'
    text += "#define OFFSET(T, f) __INTADDR__(&((T*)0)->f)\n"
    text += "".join(f'static_assert({claim}, "{claim}");\n' for claim in claims)
    Compiler(90).compile(
        Source("claims.cu", (("BF16", 0),), text + "KERNEL(1) claims() {}")
    )  # raises if one is false
