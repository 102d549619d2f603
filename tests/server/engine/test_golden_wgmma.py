"""The golden cases on an emulated H100, with the wgmma kernels in place of the defaults."""

import pytest

from support import golden
from support.ranks import BACKENDS, on_ranks

USUAL = ("llama_awq_g64",)
WIDE = ("qwen3_5", "gemma", "deepseek", "glm4_moe_lite")  # wgmma attention has no heads over 128
CASES = [case for case in golden.CASES if not case.startswith(WIDE)]


@pytest.mark.parametrize(
    "case",
    [pytest.param(case, marks=() if case in USUAL else pytest.mark.exhaustive) for case in CASES],
)
def test_golden_on_wgmma(fixtures, monkeypatch, case):
    monkeypatch.setenv("NYBBLE_WGMMA", "1")
    with on_ranks(fixtures / "golden" / case, 1, **BACKENDS["emulator"], arch=90) as (runner, ready):
        counters = runner.decoder.device.driver.counters
        counters.reset()  # of the self-check
        golden.compare(fixtures, f"golden/{case}", "emulator", runner, ready)
        ran = counters.by_kernel()
    assert "attention_prefill_wgmma" in ran
    assert "attention_prefill" not in ran
    assert "gemm_wgmma" in ran
