"""A dry run of each stage on the emulator, and a planted fault for each to find."""

import math
import re
import sys
from contextlib import nullcontext
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest

from nybble.gpu.batch import ShapeWork
from nybble.gpu.cuda.attention import PagedAttention
from nybble.gpu.cuda.matmul import Matmuls
from nybble.gpu.cuda.memory import Memory
from nybble.gpu.device import Epilogue
from nybble.gpu.emulator.backend import EmulatorBackend
from nybble.gpu.emulator.driver import EmulatedDriver
from nybble.gpu.formats import WEIGHT_FORMATS
from nybble.models.config import read_config
from nybble.server.engine.distributed.group import RankGroup
from nybble.tools.gpu_check import scoring
from nybble.tools.gpu_check.check import CheckFailed, Target
from nybble.tools.gpu_check.probes import PROBES, WGMMA_PROBES
from nybble.tools.gpu_check.shapes import large_hybrid, large_mixture, large_model
from nybble.tools.gpu_check.stages import (
    bench,
    driver,
    formats,
    heads256,
    hybrid,
    kernels,
    models,
    ptx,
    ranks,
    sanitizer,
    sweeps,
    wide,
)
from nybble.tools.gpu_check.worker import run_check


@pytest.fixture
def target(tmp_path):
    return Target("emulator", EmulatedDriver(), tmp_path, tmp_path)


def run(stage, target, *parts):
    """The checks whose names hold one of these parts."""
    checks = [check for check in stage.checks(target) if any(part in check.name for part in parts)]
    assert all(any(part in check.name for check in checks) for part in parts)
    return {check.name: run_check(check) for check in checks}


def failures(outcomes):
    return {name: outcome.detail for name, outcome in outcomes.items() if outcome.status != "pass"}


class Miscompiling(EmulatedDriver):
    """A card that runs one kernel with some of its PTX changed."""

    def __init__(self, entry, old, new):
        super().__init__()
        self.fault = entry, old, new

    def load(self, binary, entry):
        name, old, new = self.fault
        assert entry != name or old in binary.ptx or "m8n8k4" in binary.ptx  # a V100 has its own instructions
        return super().load(
            replace(binary, ptx=binary.ptx.replace(old, new)) if entry == name else binary, entry
        )


def test_driver_finds_graphs_that_capture_nothing(target):
    class Forgetful(EmulatedDriver):
        def capture(self, enqueue):
            return super().capture(lambda: None)

    assert list(failures(run(driver, replace(target, driver=Forgetful()), ""))) == ["graphs"]


def test_driver_finds_a_fill_that_runs_over(target):
    class Overfilling(EmulatedDriver):
        def fill(self, address, byte, nbytes):
            super().fill(address, byte, -(-nbytes // 4) * 4)

    assert failures(run(driver, replace(target, driver=Overfilling()), "fills"))


def test_ptx_finds_the_one_wrong_instruction_and_saves_every_output(target):
    card = Miscompiling("probe_load_matrices_transposed", ".trans", "")
    wrong = failures(run(ptx, replace(target, driver=card), ""))
    builds = ["float16", "bfloat16", "float16, as sm_75"]
    assert list(wrong) == [f"load_matrices_transposed, {build}" for build in builds]
    saved = np.load(target.out / "ptx-emulator.npz")
    assert len(saved) == 1 + 8 * len(PROBES) + 4 * len(WGMMA_PROBES) and saved["card"] == card.card.name
    assert np.array_equal(saved["load_coherent.float16.out"], saved["load_coherent.float16.in"][..., 4:8])


def test_ptx_with_no_compiler_for_the_emulator_is_skipped(target, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    (outcome,) = run(ptx, target, "mask_or, bfloat16").values()
    assert outcome.status == "skip" and "C++ compiler" in outcome.detail


@pytest.mark.parametrize(("arch", "older"), [(75, set()), (80, {"75", "70"})])
def test_a_card_is_run_only_as_those_that_it_has_room_for(target, arch, older):
    """A T4 has less shared memory than a V100."""
    target = replace(target, driver=EmulatedDriver(arch=arch))
    for stage in (ptx, models):
        names = " ".join(check.name for check in stage.checks(replace(target, device="cuda")))
        assert set(re.findall(r"sm_(\d+)", names)) == older


def test_a_good_t4_passes_ptx(target):
    assert not failures(run(ptx, replace(target, driver=EmulatedDriver(arch=75)), ""))


def test_ranks_reports_an_overhead_that_is_more_than_the_allowance(target, monkeypatch):
    group, free = Mock(RankGroup, supervisor=Mock()), [16 << 30, 10 << 30]
    monkeypatch.setattr(ranks, "self_check_must_pass", nullcontext)
    monkeypatch.setattr(ranks, "start_model", lambda _: (group, None))
    monkeypatch.setattr(ranks, "against_cpu", lambda *_: "they agree")
    monkeypatch.setattr(target.driver, "free_bytes", lambda: free.pop(0))
    (outcome,) = run(ranks, replace(target, device="cuda"), "one card").values()
    assert outcome.status == "pass" and "takes 3.00 GiB of its card" in outcome.detail


def test_kernels_lists_every_variant(target):
    names = [check.name for check in kernels.checks(target)]
    assert len(set(names)) == len(names)
    assert sum(name.startswith(("GEMV", "GEMM")) for name in names) == 2 * (4 * 5 + 4)
    assert sum(name.startswith("wgmma") for name in names) == 2 * (4 * 5 + 2)


def test_kernels_pass(target):
    parts = (
        "GEMV for 16-bit weights, float16",
        "groups of 32 and 32 tokens, bfloat16",
        "wgmma tile of 32 x 128 for 4-bit weights in groups of 128, float16",
        "heads of 128, bfloat16",
        "shapes: gather, add_norm and sampling, float16",
        "matmuls for 4-bit weights in groups of 128, float16",
        "repeats",
        "W8A8 and 16 tokens, float16",
        "experts: routing, float16",
        "LoRA with --batch-invariant",
        "LoRA on a layer's projections",
        "experts: 4-bit weights in groups of 64, float16",
    )
    assert not failures(run(kernels, target, *parts))


def test_kernels_finds_a_wrong_matmul(target):
    card = Miscompiling("gemm", "0xea", "0xe8")
    parts = ("groups of 128 and 16 tokens, float16", "GEMV for 4-bit weights in groups of 128, float16")
    ((name, detail),) = failures(run(kernels, replace(target, driver=card), *parts)).items()
    assert "GEMM" in name and "times what is allowed" in detail


@pytest.mark.parametrize(
    ("entry", "check"),
    [
        ("gemm_wgmma", "wgmma tile of 32 x 128 for 4-bit weights in groups of 128, float16"),
        ("attention_prefill_wgmma", "wgmma attention with heads of 64, float16"),
    ],
)
def test_kernels_really_runs_hoppers_kernels(target, entry, check):
    card = Miscompiling(entry, "wgmma.fence.sync.aligned;", "")
    (detail,) = failures(run(kernels, replace(target, driver=card), check)).values()
    assert entry in detail


@pytest.mark.parametrize("name", ["wgmma attention", "repeats of wgmma attention"])
def test_on_a_card_hoppers_attention_goes_round_its_rings(target, monkeypatch, name):
    """A ring has four stages of two pages. The check is ended at its first launch."""

    def noting(self, spans):
        items = prefill_items(self, spans)
        runs.extend(stop - first for *_, first, stop, _, _, _ in items)
        return items

    prefill_items, runs = ShapeWork.prefill_items, []
    monkeypatch.setattr(ShapeWork, "prefill_items", noting)
    monkeypatch.setattr(PagedAttention, "attend", Mock(side_effect=CheckFailed("launched")))
    target = replace(target, device="cuda", driver=EmulatedDriver(sms=132))
    assert [*failures(run(kernels, target, f"8B shapes: {name}, float16")).values()] == ["launched"]
    assert max(runs) > 2 * 4 * 2


def test_repeats_find_one_result_that_is_the_previous_runs(target, monkeypatch):
    matmul, write, inputs = Matmuls.matmul, Memory.write, []

    def stale_once(self, x, matrix, out, epilogue):
        inputs.append(written[x.address][1])
        if len(inputs) == 5:
            write(written[x.address][0], x, inputs[-2])
        matmul(self, x, matrix, out, epilogue)

    def noting(self, array, values):
        written[array.address] = self, values
        write(self, array, values)

    written = {}
    monkeypatch.setattr(Memory, "write", noting)
    monkeypatch.setattr(Matmuls, "matmul", stale_once)
    (detail,) = failures(run(kernels, target, "matmul of 16 tokens, float16")).values()
    assert detail.startswith("1 of 4 repeats")


def test_heads256_passes_and_finds_a_wrong_kernel(target):
    check = "attention with QK norm, float16"
    assert not failures(run(heads256, target, check))
    card = Miscompiling("attention_decode", "ex2.approx.ftz.f32", "abs.f32")
    (detail,) = failures(run(heads256, replace(target, driver=card), check)).values()
    assert detail.startswith("3 of 3 cases are wrong")


@pytest.mark.exhaustive
def test_wide_passes_and_finds_a_wrong_kernel(target):
    checks = [f"{name}: drafts and norms, float16" for name in wide.STAND_INS]
    assert not failures(run(wide, target, *checks))
    card = Miscompiling("wide_attention", "ex2.approx.ftz.f32", "abs.f32")
    found = failures(run(wide, replace(target, driver=card), *checks)).values()
    assert [detail[:6] for detail in found] == ["6 of 6", "3 of 3"]


@pytest.mark.parametrize("stage", [heads256, wide, hybrid])
def test_a_stage_says_why_a_t4_cannot_run_it(target, stage):
    (outcome,) = run(stage, replace(target, driver=EmulatedDriver(arch=75)), "").values()
    assert outcome.status == "skip" and "needs sm_80" in outcome.detail


def test_every_format_has_its_kernels_in_one_stage(target):
    names = [check.name for stage in (kernels, formats) for check in stage.checks(target)]
    assert [names.count(f"GEMV for {format}, float16") for format in WEIGHT_FORMATS] == [1] * len(
        WEIGHT_FORMATS
    )


def test_formats_passes_and_finds_a_wrong_kernel(target):
    parts = ("GEMV for NVFP4 weights, float16", "gather for FP8 weights, float16")
    assert not failures(run(formats, target, *parts))
    card = Miscompiling("gemv", "mul.f32", "add.f32")
    assert list(failures(run(formats, replace(target, driver=card), *parts))) == [parts[0]]


def test_hybrid_passes_and_finds_a_wrong_kernel(target):
    assert not failures(run(hybrid, target, "the delta net, float16", "prefill, float16"))
    card = Miscompiling("delta_recurrent", "ex2.approx.ftz.f32", "abs.f32")
    (detail,) = failures(run(hybrid, replace(target, driver=card), "the delta net, float16")).values()
    assert detail.startswith("2 of 3 cases are wrong")


def test_models_pass(target):
    assert not failures(
        run(models, target, "qwen2, AWQ 32", "wgmma on qwen3_moe", "nybble serve", "batching of qwen2")
    )


def test_models_finds_a_card_that_reads_one_rope_table_for_every_slot(target, monkeypatch):
    assert not failures(run(models, target, "dynamic RoPE"))
    attend = PagedAttention.attend

    def with_one_table(self, batch, tables, *rest, **named):
        attend(self, batch, replace(tables, rope_starts=None), *rest, **named)

    monkeypatch.setattr(PagedAttention, "attend", with_one_table)
    (detail,) = failures(run(models, target, "dynamic RoPE")).values()
    assert "log-probabilities" in detail


def test_models_finds_a_wrong_encoder(target):
    assert not failures(run(models, target, "encoder of SmolVLM"))
    card = Miscompiling("vision_norm", "sub.f32", "add.f32")
    assert failures(run(models, replace(target, driver=card), "encoder of SmolVLM"))


def test_models_finds_a_tower_that_turns_its_heads_wrongly(target):
    assert not failures(run(models, target, "encoder of Qwen3.6"))
    card = Miscompiling("vision_rope", "sub.f32", "add.f32")
    (detail,) = failures(run(models, replace(target, driver=card), "encoder of Qwen3.6")).values()
    assert "roundings of the CPU's" in detail


def test_models_finds_what_the_self_check_cannot(target, monkeypatch):
    """On the emulator, the self-check runs only one token."""
    matmul = Matmuls.matmul

    def forgetful(self, x, matrix, out, epilogue):
        wrong = epilogue is Epilogue.RESIDUAL and len(out) > 8
        matmul(self, x, matrix, out, Epilogue.PARTIAL if wrong else epilogue)

    monkeypatch.setattr(Matmuls, "matmul", forgetful)
    (detail,) = failures(run(models, target, "llama, float16")).values()
    assert "log-probabilities" in detail


def test_a_fallback_fails_the_model_even_if_its_result_was_once_cached(target, monkeypatch):
    monkeypatch.setattr(scoring, "PROMPT_TOKENS", (3, 2, 1))
    assert not failures(run(models, target, "llama, float16"))
    card = Miscompiling("attention_decode", "ex2.approx.ftz.f32", "abs.f32")
    (detail,) = failures(run(models, replace(target, driver=card), "llama, float16")).values()
    assert "WARNING" in detail and "attention_decode" in detail


def test_the_sanitized_program_runs(capsys):
    sanitizer.run_small_shapes(EmulatorBackend(EmulatedDriver()))
    assert capsys.readouterr().out.count("the worst at") == 2


@pytest.mark.parametrize(
    ("said", "code", "status"),
    [
        ("ERROR SUMMARY: 0 errors", 0, "pass"),
        ("RACECHECK SUMMARY: 0 hazards displayed (0 errors, 0 warnings)", 0, "pass"),
        ("RACECHECK SUMMARY: 2 hazards displayed (0 errors, 2 warnings)", 0, "fail"),
        ("ERROR SUMMARY: 10 errors", 1, "fail"),
        ("ERROR SUMMARY: 0 errors", 1, "fail"),
        ("", 0, "fail"),
        ("Error: Device not supported", 1, "skip"),
        (None, 0, "skip"),
    ],
)
def test_the_sanitizers_report_decides(target, tmp_path, monkeypatch, said, code, status):
    monkeypatch.setenv("PATH", str(tmp_path / "empty"))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    if said is not None:
        (tmp_path / "bin").mkdir()
        script = tmp_path / "bin/compute-sanitizer"
        script.write_text(
            f'#!/bin/sh\necho "$@" > {tmp_path}/arguments\necho "========= {said}"\nexit {code}\n'
        )
        script.chmod(0o755)
    (outcome,) = run(sanitizer, replace(target, device="cuda"), "racecheck").values()
    assert outcome.status == status
    if said is None:
        assert "set CUDA_HOME" in outcome.detail
    else:
        arguments = (tmp_path / "arguments").read_text()
        assert arguments.startswith("--tool racecheck")
        assert arguments.endswith(f"{sys.executable} -P -m nybble.tools.gpu_check.stages.sanitizer cuda\n")


@pytest.mark.exhaustive
def test_drafts_are_compared_with_the_cpu(target):
    assert not failures(run(models, target, "--draft-model", "--speculate mtp"))


def test_bench_fills_in_the_targets(target, monkeypatch):
    monkeypatch.delenv("NYBBLE_PEER_PYTHON", raising=False)
    outcomes = run(bench, target, "") | run(sweeps, target, "W8A8", "speculation")
    assert [outcomes.pop(f"{name} with cuBLAS").status for name in ("matmuls", "serve")] == ["skip"] * 2
    assert not failures(outcomes)
    assert all("nothing about a GPU" in outcome.detail for outcome in outcomes.values())
    lines = outcomes["targets"].detail.splitlines()[-21:]
    measured = [line for line in lines if "not measured" not in line[: lines[0].index("tok/s") + 25]]
    assert [line.split()[0] for line in measured] == [
        *"1145789",
        "10",
        "11",
        "12",
    ]  # the rest need peers or a GPU
    assert all(re.search(r"  [\d.,]+(e-\d+)?( tok/s|%|/s| s| ms| TFLOPS)( |$)", line) for line in measured)
    assert "MISSED" not in outcomes["targets"].detail  # a dry run is not judged


def test_on_a_card_the_large_model_has_the_weights_of_llama_3_8b(target):
    config = read_config(large_model(replace(target, device="cuda")))
    shapes = [matrix.cut.shape for block in config.layers[0] for matrix in block.matrices.values()]
    layer = sum(outputs * inputs for outputs, inputs in shapes) + 2 * config.hidden
    assert len(config.layers) * layer + (2 * config.vocab_size + 1) * config.hidden == 8_030_261_248
    assert config.group_size == 128


def test_on_a_card_the_mixture_has_the_weights_of_qwen3_30b_a3b(target):
    config = read_config(large_mixture(replace(target, device="cuda")))
    blocks = [each for block in config.layers[0] for each in (block, *block.experts)]
    layer = sum(math.prod(matrix.cut.shape) for block in blocks for matrix in block.matrices.values())
    assert round((len(config.layers) * layer + 2 * config.vocab_size * config.hidden) / 1e8) == 305


def test_on_a_card_the_hybrid_has_the_state_of_qwen3_6_27b(target):
    (block,) = read_config(large_hybrid(replace(target, device="cuda"))).delta_net_blocks
    assert 48 * block.state_bytes(np.float16) == pytest.approx(48 * 48 * 128 * 128 * 4, rel=0.04)
