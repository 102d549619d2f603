"""The `quantize` stage: a small model quantized on the GPU by each method, against the same on the CPU."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ....quant.weights.layerwise import Method
from ...dev.synthetic.decoder import write_checkpoint
from ...quantize.job import Options, calibrate, quantize
from ..check import Check, Target, require

CASES: list[tuple[Method, str]] = [
    ("awq", "float16"),
    ("awq", "bfloat16"),
    ("mixed", "float16"),
    ("rtn", "float16"),
    ("smooth", "float16"),
]
# Rounding is chaotic, so the two KLs can only be near each other. RTN's is far higher than AWQ's.
TOLERANCE = 0.25


def checks(target: Target) -> Iterator[Check]:
    for method, dtype in CASES if target.on_gpu else CASES[:1]:
        yield Check(f"--method {method}, {dtype}", _against_cpu, target, method, dtype)


def _against_cpu(target: Target, method: Method, dtype: str) -> str:
    """If cuBLAS is missing, its warning fails the check."""
    folder = target.new_folder()
    model = str(write_checkpoint(folder / "model", dtype=dtype, num_hidden_layers=2 if target.on_gpu else 1))
    samples, length = (16, 128) if target.on_gpu else (4, 32)
    options = Options(calib_samples=samples, calib_seqlen=length, eval_samples=samples, device=target.device)
    backend = target.new_backend()
    options = replace(options, calib_dataset=str(calibrate(model, folder / "text", options, backend)))
    ours = quantize(model, folder / "gpu", options, method=method, backend=backend)
    theirs = quantize(model, folder / "cpu", replace(options, device="cpu"), method=method)
    found = f"KL is {ours.accuracy.kl:.3g} after {ours.seconds} s, and on the CPU {theirs.accuracy.kl:.3g}"
    require(abs(ours.accuracy.kl / theirs.accuracy.kl - 1) <= TOLERANCE, found)
    return found
