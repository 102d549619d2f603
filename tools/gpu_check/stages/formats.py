"""The `formats` stage: FP8, FP4 and INT8 weights, in every matmul kernel and then in whole checkpoints."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ....gpu.backend import GPU
from ....gpu.cuda.device import KernelDevice, sources
from ....gpu.formats.base import WeightFormat
from ....gpu.selfcheck.step import gather_error_ratio
from ....models.config import read_config
from ...bench.formats import SCALED
from ...bench.kernels import capacity_for
from ...dev.synthetic.formats import SCALED_FORMATS
from ..builds import Build, compile_without_spills, model_errors
from ..check import Check, Target
from ..comparisons import RAGGED, Errors, matmul_variants, variant_errors
from ..shapes import half_types, large_model, mixtures
from ..whole_models import model_against_cpu

IN_EXPERTS = ("fp8", "nvfp4")  # as mixtures are published
CHECKPOINTS = {"fp8": "bfloat16", "nvfp4": "float16", "mxfp4": "bfloat16", "int8": "float16"}


def checks(target: Target) -> Iterator[Check]:
    driver, config = target.driver, read_config(large_model(target))
    rows, halves = GPU.step_tokens if target.on_gpu else 40, half_types(driver.card)
    large = "8B shapes" if target.on_gpu else "stand-in shapes"

    yield Check("compile", _compile_all, target)
    for half in halves:
        build = Build(driver, half, RAGGED)
        for format in SCALED.values():
            yield build.compare(f"gather for {format}", _gather_errors, format)
            for variant in matmul_variants(format, driver.card):
                yield build.compare(str(variant), variant_errors, variant)
    # Sizes change only the plans and the addresses, which the two types share.
    build = Build(driver, halves[-1], capacity_for(config, rows))
    for format in SCALED.values():
        yield build.compare(f"{large}: matmuls for {format}", model_errors, config, format)
    name, mixture = next(iter(mixtures(config, target.on_gpu).items()))
    build = Build(driver, halves[-1], capacity_for(mixture, rows))
    for format in (SCALED[each] for each in IN_EXPERTS):
        yield build.compare(f"{name} experts: {format}", model_errors, mixture, format)
    for name, dtype in CHECKPOINTS.items():
        settings = {"quantization_config": SCALED_FORMATS[name], "dtype": dtype}
        yield Check(f"a checkpoint in {name}, {dtype}", model_against_cpu, target, settings)


def _compile_all(target: Target) -> str:
    card = target.driver.card
    each = (sources(half, SCALED.values(), RAGGED.attention, card.shared_bytes) for half in half_types(card))
    return compile_without_spills(card, {source for own in each for source in own})


def _gather_errors(device: KernelDevice, format: WeightFormat) -> Errors:
    table = format.random(np.random.default_rng(0), "embedding", 304, 320)
    with device.scratch():
        return {"gather": gather_error_ratio(device, device.load_matrix([table]), table)}
