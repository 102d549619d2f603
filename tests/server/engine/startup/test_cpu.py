"""Starting on the CPU: which kernels serve, on how many threads, and what happens when they cannot."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from click.testing import CliRunner
from threadpoolctl import threadpool_limits

from nybble import NybbleError
from nybble.gpu.cpu import attention
from nybble.gpu.cpu import backend as cpu
from nybble.gpu.cpu.native import build
from nybble.gpu.cpu.native.device import NativeDevice
from nybble.gpu.cpu.native.library import KernelLibrary
from nybble.gpu.cxx import CompileError
from nybble.gpu.device import KernelNeeds
from nybble.gpu.host import host_threads
from nybble.gpu.sampling import Sampling
from nybble.gpu.selfcheck import result_cache
from nybble.gpu.spans import Span
from nybble.server.engine.ipc.messages import EngineOptions
from nybble.server.engine.startup.plan.planner import Planner
from nybble.server.engine.startup.start import start_runner
from nybble.tools.cli import nybble
from nybble.tools.dev.synthetic.decoder import write_checkpoint
from nybble.tools.dev.synthetic.formats import FORMATS
from nybble.tools.dev.synthetic.vision import TOWERS, write_vision_checkpoint
from support.devices import NATIVE
from support.scoring import worst_error

DEEP = {"hidden_size": 512, "intermediate_size": 1024, "num_attention_heads": 8, "num_hidden_layers": 24}
MIXTURE = {
    "model_type": "qwen3_moe",
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
}


@pytest.fixture(autouse=True)
def blas_is_put_back():
    with threadpool_limits(None):
        yield


@pytest.fixture
def folder(tmp_path):
    return write_checkpoint(tmp_path / "model", group_size=64)


def start(folder, **more):
    return start_runner(EngineOptions(folder=str(folder), **{"device": "cpu", "kv_tokens": 512} | more))


@pytest.mark.parametrize("isa", NATIVE)
@pytest.mark.parametrize(("group", "allowed"), [(None, 0.01), (64, 0.3)])
def test_a_model_agrees_with_float64_and_the_summary_names_its_kernels(
    isa, group, allowed, tmp_path, monkeypatch
):
    monkeypatch.setenv("NYBBLE_CPU_ISA", isa.upper())
    folder = write_checkpoint(tmp_path, group_size=group, attention_bias=True)
    runner, ready = start(folder, threads=3)
    assert ready.summary.startswith(f"cpu ({isa} kernels, 3 threads), ") and " in float16; " in ready.summary
    assert worst_error(runner, folder, prompt_lengths=(1, 70, 150)) < allowed


def test_float32_is_numpy_and_no_card_takes_it(folder):
    runner, ready = start(folder, dtype="float32")
    assert ready.summary.startswith("cpu (NumPy), ")
    assert worst_error(runner, folder, prompt_lengths=(1, 70)) < 1e-4
    with pytest.raises(NybbleError, match="add --device cpu"):
        start(folder, dtype="float32", device="emulator")


def test_a_step_of_any_size_replays_unpadded_and_builds_no_call_twice(folder, monkeypatch):
    (runner, _), calls, encode = start(folder), [], KernelLibrary.encode
    monkeypatch.setattr(KernelLibrary, "encode", lambda *given: calls.append(given[1:]) or encode(*given))
    for slot in range(2):
        runner.admit(slot, range(11), 11, (), Sampling())
        runner.submit([Span(slot, 0, 11, 1, new_pages=(slot,))]).result()
        matmul_rows = [call[9] for call in calls if call[0] == "Matmul"]
        assert matmul_rows == [11] * 8 + [1] * (len(matmul_rows) - 8)


@pytest.mark.parametrize(
    "overrides",
    [
        {},
        {"dtype": "float32"},
        {"group_size": 32, "vocab_size": 333},
        {"group_size": 64, "dtype": "float32", **MIXTURE},
        {"quantization_config": FORMATS["gptq"] | {"group_size": -1}, "intermediate_size": 520},  # expanded
        *({"vision": name} for name in TOWERS),
    ],
)
def test_the_plan_counts_what_the_device_takes(tmp_path, overrides, monkeypatch):
    plans, plan = [], Planner.plan
    monkeypatch.setattr(Planner, "plan", lambda self: plans.append(plan(self)) or plans[-1])
    if "vision" in overrides:
        write_vision_checkpoint(tmp_path, overrides["vision"])
    else:
        write_checkpoint(tmp_path, **overrides)
    runner, _ = start(tmp_path, kv_tokens=65536)
    assert plans[0].ranks[0].allocated == runner.decoder.device.used_bytes


@pytest.mark.parametrize(
    "overrides",
    [
        {"vocab_size": 100_000},
        *({"quantization_config": FORMATS[name], **DEEP} for name in ("awq", "gptq", "w4a16")),
    ],
)
def test_loading_leaves_little_of_the_file_in_memory(tmp_path, overrides):
    write_checkpoint(tmp_path, **overrides)
    script = f"""
import re
from nybble.gpu.cpu.native import matrix
from nybble.gpu.selfcheck.result_cache import SelfCheckResult
from nybble.server.engine.startup.start import EngineOptions, start_runner
def peak(): return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
matrix.PIECE_WEIGHTS, SelfCheckResult.passed_before, before = 1 << 20, lambda _: True, peak()
start_runner(EngineOptions(folder={str(tmp_path)!r}, device="cpu", kv_tokens=64))
print(peak() - before)
"""
    grown = int(subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout)
    assert 0.8 < grown / (tmp_path / "model.safetensors").stat().st_size < 1.5


def test_a_self_check_result_holds_only_for_the_kv_formats_that_were_checked(folder, monkeypatch):
    checked = []
    monkeypatch.setattr(result_cache, "cache_folder", lambda _: folder.parent / "self-checks")
    monkeypatch.setattr(
        cpu.CpuBackend, "self_check", lambda _, model: checked.append(model.needs.kv_bits) or True
    )
    for kv_cache in ("auto", "auto", "int8"):
        start(folder, kv_cache=kv_cache)
    assert checked == [[16], [16, 8]]


@pytest.mark.skipif(len(NATIVE) == 1, reason="there is no narrower set")
def test_a_set_that_the_compiler_lacks_gives_way_to_the_next(monkeypatch):
    def find(isa):
        if isa.name == NATIVE[0]:
            raise CompileError("g++ failed")
        return build.find_or_build(isa)

    monkeypatch.setattr(cpu, "find_or_build", find)
    assert cpu.CpuBackend().library.isa == NATIVE[1]


@pytest.mark.parametrize("isa", NATIVE)
def test_a_prompt_has_the_same_bits_in_pieces_with_no_flag(tmp_path, isa, monkeypatch):
    monkeypatch.setenv("NYBBLE_CPU_ISA", isa)
    runner, logits = (
        start(write_checkpoint(tmp_path, group_size=64, attention_bias=True, mlp_bias=True))[0],
        set(),
    )
    for step in (20, 5):
        runner.admit(0, range(20), 20, [0], Sampling())
        for first in range(0, 20, step):
            runner.submit([Span(0, first, first + step, 1)]).result()
        logits.add(runner.read_logits(1).tobytes())
    assert len(logits) == 1


@pytest.mark.parametrize(
    ("compiler", "cause"),
    [("no-such-c++", "no C++ compiler"), ("false", "false failed"), ("g++ '", "CXX is not a command")],
)
def test_without_a_compiler_numpy_serves_and_one_line_says_why(folder, compiler, cause, monkeypatch, caplog):
    monkeypatch.setenv("NYBBLE_CACHE_DIR", str(folder.parent / "cache"))
    monkeypatch.setenv("CXX", compiler)
    runner, ready = start(folder, session_len=512)
    (line,) = caplog.messages
    assert line.startswith("Using NumPy") and cause in line and "\n" not in line
    assert ready.summary.startswith("cpu (NumPy)") and worst_error(runner, folder, prompt_lengths=(9,)) < 1e-4


def test_baked_kernels_need_no_compiler_and_a_plainer_processor_takes_its_own(folder, monkeypatch):
    baked = folder.parent / "baked"
    baked.mkdir()
    for isa in build.runnable_isas():  # to spare the time of building them again
        shutil.copy(build.find_or_build(isa), baked)
    result = CliRunner().invoke(nybble, ["compile", "--device", "cpu", "--output", str(baked)])
    assert result.exit_code == 0 and "portable kernels in" in result.output
    monkeypatch.setenv("NYBBLE_KERNEL_DIR", str(baked))
    monkeypatch.setenv("NYBBLE_CACHE_DIR", str(folder.parent / "cache"))
    monkeypatch.setenv("CXX", "false")
    assert start(folder)[1].summary.startswith(f"cpu ({NATIVE[0]} kernels")
    monkeypatch.setitem(build.__cpu_features__, "F16C", False)
    monkeypatch.setenv("NYBBLE_CPU_ISA", "avx512")
    assert start(folder)[1].summary.startswith("cpu (portable kernels")


@pytest.mark.parametrize(
    ("lacking", "chosen"),
    [("", "avx512"), ("AVX512VNNI", "avx2"), ("AVX512VL", "avx2"), ("FMA3", "portable")],
)
def test_the_widest_instruction_set_that_the_processor_has_whole_is_chosen(lacking, chosen):
    features = dict.fromkeys(build.ISAS[0].features, True) | {lacking: False}
    assert build.runnable_isas(features)[0].name == chosen


@pytest.mark.skipif(len(NATIVE) == 1, reason="the registers named are x86's")
@pytest.mark.parametrize(
    ("name", "absent"), [("portable", (b"\tv", b"%ymm")), ("avx2", (b"%zmm", b"vpdp", b"%k"))]
)
def test_a_library_has_no_instruction_beyond_its_set(name, absent):
    library = build.find_or_build(next(isa for isa in build.ISAS if isa.name == name))
    code = subprocess.run(
        ["objdump", "-d", "--no-show-raw-insn", library], capture_output=True, check=True
    ).stdout
    assert b"%xmm" in code and not [each for each in absent if each in code]


def test_an_unknown_instruction_set_is_refused(folder, monkeypatch):
    monkeypatch.setenv("NYBBLE_CPU_ISA", "neon")
    with pytest.raises(NybbleError, match="NYBBLE_CPU_ISA is 'neon', expected one of avx512, avx2, portable"):
        start(folder)


@pytest.mark.parametrize(
    ("operation", "field", "wrong", "subject"),
    [
        ("Repack", 10, 0, "the matmul"),  # up lands on gate
        ("Matmul", 12, 0.05, "the matmul"),  # the norm's epsilon
        ("AddNorm", 3, None, "add_norm"),  # no bias
        ("Reorder", 4, None, "reorder"),  # no norm
        ("Route", 3, 0, "the routing"),  # never normalised
        ("Attend", 3, 0, "attention"),  # no window
    ],
)
def test_a_wrong_kernel_refuses_the_start(tmp_path, operation, field, wrong, subject, monkeypatch):
    def faulty(self, name, *fields):
        return encode(
            self, name, *(wrong if (name, at) == (operation, field) else it for at, it in enumerate(fields))
        )

    encode = KernelLibrary.encode
    monkeypatch.setattr(KernelLibrary, "encode", faulty)
    monkeypatch.setattr(result_cache, "cache_folder", lambda _: tmp_path / "self-checks")
    with pytest.raises(NybbleError, match=f"kernels, .*{subject}.* differs from NumPy.*--dtype float32"):
        start(write_checkpoint(tmp_path / "model", group_size=64, **MIXTURE))
    assert not (tmp_path / "self-checks").exists()


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"cpu.max": "250000 100000\n"}, 3),
        ({"cpu.max": "max 100000\n", "slice/cpu.max": "50000 100000\n"}, 1),
        ({"cpu/cpu.cfs_quota_us": "400000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 4),
        ({"cpu,cpuacct/job/cpu.cfs_quota_us": "5000\n", "cpu,cpuacct/job/cpu.cfs_period_us": "1000\n"}, 5),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 12),
        ({"cpu.max": "6400000 100000\n"}, 12),
    ],
)
def test_a_containers_quota_bounds_the_threads(tmp_path, files, expected, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(12))
    for name, text in {"../../../proc/self/cgroup": "2:cpu,cpuacct:/job\n0::/slice/unit\n", **files}.items():
        (path := (tmp_path / "sys/fs/cgroup" / name).resolve()).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    assert host_threads(tmp_path) == expected


def test_ranks_divide_the_threads(folder, monkeypatch):
    monkeypatch.setattr(cpu, "host_threads", lambda: 7)
    device = start(folder)[0].decoder.device
    assert isinstance(device, NativeDevice) and "7 threads" in device.description
    monkeypatch.setattr(cpu, "SocketCollective", lambda *_: None)
    (backend := cpu.CpuBackend()).connect(0, 2, lambda own: [own, own], "")
    assert "3 threads" in backend.open_device(KernelNeeds(np.float16, device.capacity, [], [16])).description


@pytest.mark.parametrize("kv_cache", ["auto", "int8"])
def test_numpy_reads_only_the_pages_in_a_window(tmp_path, kv_cache, monkeypatch):
    class Counted(np.ndarray):
        def __getitem__(self, index):
            read.append(index)
            return self.view(np.ndarray)[index]

    folder = write_checkpoint(tmp_path, model_type="mistral", sliding_window=40)
    runner, read, load = start(folder, dtype="float32", kv_cache=kv_cache)[0], [], attention.load
    monkeypatch.setattr(attention, "load", lambda a, b, pages, *rest: load(a, b, pages.view(Counted), *rest))
    runner.admit(0, [1] * 500, 500, range(8), Sampling())
    for first, stop in ((0, 250), (250, 480), (480, 481)):
        runner.submit([Span(0, first, stop, 1)]).result()
    assert read[-2:] == [slice(6, 8)] * 2
