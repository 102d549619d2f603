"""Log-probabilities and greedy tokens against those that transformers and the formats' own libraries gave."""

import json
import re
from itertools import product

import pytest

from support import golden
from support.ranks import BACKENDS, on_ranks

REAL = "models/SmolLM2-135M-Instruct-AWQ"
# These need many kernel builds of their own, so `make test` leaves their emulator runs to CI.
MANY_BUILDS = [
    case for case in golden.CASES if re.search("gemma|deepseek|lite|oss|fp8|fp4|mixed|moe_ct", case)
]
CASES = [
    (REAL, "numpy"),
    (REAL, "cpu"),
    pytest.param(REAL, "emulator", marks=pytest.mark.exhaustive),
    *(
        (f"golden/{case}", backend)
        for case, backend in product(golden.CASES, BACKENDS)
        if backend != "emulator" or case not in MANY_BUILDS
    ),
]


@pytest.mark.parametrize(("case", "backend"), CASES)
def test_golden(fixtures, case, backend):
    check(fixtures, case, backend, tp=1)


@pytest.mark.exhaustive
@pytest.mark.parametrize("case", MANY_BUILDS)
def test_golden_with_many_builds(fixtures, case):
    check(fixtures, f"golden/{case}", "emulator", tp=1)


def split_cases():
    """`make test` runs the one whose groups do not divide evenly among the ranks."""
    splits = [("numpy", 2), ("numpy", 3), ("numpy", 4), ("cpu", 3), ("emulator", 2)]
    for case, (backend, tp) in product(golden.CASES, splits):
        marks = () if "odd_groups" in case else pytest.mark.exhaustive
        yield pytest.param(case, backend, tp, marks=marks)


@pytest.mark.parametrize(("case", "backend", "tp"), list(split_cases()))
def test_golden_on_several_ranks(fixtures, case, backend, tp):
    config = json.loads((fixtures / "golden" / case / "config.json").read_text())
    if tp > config.get("text_config", config)["num_attention_heads"]:
        pytest.skip("it has fewer query heads")
    check(fixtures, f"golden/{case}", backend, tp)


@pytest.mark.exhaustive
@pytest.mark.parametrize("case", [case for case in golden.CASES if "awq" in case])
@pytest.mark.parametrize(("arch", "tp"), list(product((70, 75), (1, 2))))
def test_golden_on_older_cards(fixtures, case, arch, tp):
    check(fixtures, f"golden/{case}", "emulator", tp, arch=arch)


@pytest.mark.parametrize(
    ("backend", "tp"),
    [
        *product(("numpy", "cpu"), [1]),
        *(
            pytest.param(*run, marks=pytest.mark.exhaustive)
            for run in [("emulator", 1), *product(BACKENDS, [2])]
        ),
    ],
)
def test_golden_adapters_take_turns_in_one_slot(fixtures, backend, tp):
    cases = ["golden/lora_qwen3_all_linear", "golden/lora_qwen3_attention"]
    options = {"adapters": {case: str(fixtures / case) for case in cases}, "adapter_slots": 1}
    with on_ranks(fixtures / "golden/qwen3", tp, **BACKENDS[backend], **options) as (runner, ready):
        for adapter, case in [*enumerate(cases), (None, "golden/qwen3")]:
            golden.compare(fixtures, case, backend, runner, ready, adapter)


def check(fixtures, case, backend, tp, **options):
    with on_ranks(fixtures / case, tp, **BACKENDS[backend], **options) as (runner, ready):
        golden.compare(fixtures, case, backend, runner, ready)


@pytest.mark.parametrize(
    ("backend", "tp"),
    [
        ("numpy", 1),
        *(pytest.param(*run, marks=pytest.mark.exhaustive) for run in product(("cpu", "emulator"), (1, 2))),
    ],
)
async def test_golden_images(fixtures, backend, tp):
    with on_ranks(fixtures / "golden/qwen3_5_picture", tp, **BACKENDS[backend]) as (runner, ready):
        await golden.compare_images(fixtures, "golden/qwen3_5_picture", backend, runner, ready)
