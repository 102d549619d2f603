"""`nybble bench tune`: time every plan for a model's matmuls on this card, and keep the winners."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import cast

import click
import msgspec

from ... import NybbleError
from ...gpu.backend import GPU
from ...gpu.choice import open_backend
from ...gpu.cuda import tuned
from ...gpu.cuda.backend import KernelBackend
from ...gpu.cuda.device import KernelDevice
from ...gpu.cuda.tiling import MatmulProblem
from ...gpu.device import Epilogue, MatmulUse
from ...gpu.selfcheck.matmul import matmul_error_ratio
from ...models.checkpoint.random_weights import RandomWeights
from ...models.checkpoint.source import resolve_model
from ...models.config import read_config
from ...server.engine.ipc.messages import DeviceName, DtypeName
from ...server.engine.runner import buckets
from ..options import device_flag, dtype_flag
from . import workloads
from .flags import counts, json_flag
from .kernels import first_layer_uses, open_device
from .report import warning_for
from .tables import columns, figure, json_text
from .timing import cold_copies, is_gpu, seconds_each

MARGIN = 0.98  # a plan must beat the default by more than noise


class TuneRow(msgspec.Struct):
    name: str
    tokens: int
    winner: str
    tried: int
    default_us: float
    winner_us: float

    def cells(self) -> dict[str, str]:
        return {
            "matmul": self.name,
            "winner": self.winner,
            "tokens": str(self.tokens),
            "plans": str(self.tried),
            "default µs": figure(self.default_us),
            "winner µs": figure(self.winner_us),
        }


@click.command()
@click.argument("model")
@device_flag
@dtype_flag
@click.option(
    "--tokens",
    type=counts,
    metavar="N,N,...",
    help="Tokens in a step. Default: the server's sizes up to 2048 on a GPU, and 1,16 elsewhere.",
)
@json_flag
def tune(model: str, device: DeviceName, dtype: DtypeName, tokens: list[int] | None, as_json: bool) -> None:
    """Find the fastest way to run each matmul of MODEL on this card. The server then uses it.

    MODEL is a folder or a Hugging Face id. Only its config.json is read.
    """
    config = read_config(resolve_model(model, weights=False, tokenizer=False))
    if not isinstance(backend := open_backend(device), KernelBackend):
        raise NybbleError("the CPU has no kernels to tune: run this on the machine with the GPU")
    tokens = tokens or ([*buckets(512), 1024, GPU.step_tokens] if is_gpu(backend) else [1, 16])
    weights, card = RandomWeights(config), backend.driver.card
    opened = cast(KernelDevice, open_device(backend, config, weights, dtype, max(tokens)))
    uses = first_layer_uses(opened, config, weights)
    opened.set_overlap(True)

    rows: list[TuneRow] = []
    for use in uses.values():
        rows += tune_matmul(backend, opened, use, tokens)
        tuned.add(card, opened.dtype, opened.tuning.winners)  # now, so an interruption loses little
    notes = [warning_for(backend), f"The winners are in {tuned.path_of(card, opened.dtype)}"]
    table = "\n".join([columns([row.cells() for row in rows], left=2), "", *filter(None, notes)])
    click.echo(json_text(rows) if as_json else table)


def tune_matmul(
    backend: KernelBackend, device: KernelDevice, use: MatmulUse, tokens: Sequence[int]
) -> Iterator[TuneRow]:
    """It cycles through copies of the weights, to keep L2 cold. A winner must also agree with NumPy."""
    name, shape, matmuls = use.name, use.matrix.shape, device.matmuls
    problems = {
        MatmulProblem.of(count, shape, use.normed): count for count in tokens if count <= use.max_rows
    }
    with device.scratch():
        gated, spare = Epilogue.SWIGLU in use.epilogues, cold_copies(backend, shape.nbytes) - 1
        copies = [use.matrix, *(device.load_matrix(use.parts, gated=gated) for _ in range(spare))]
        for problem, count in problems.items():
            plans, seconds = matmuls.candidates(problem), {}
            with device.scratch():
                launches = workloads.matmul(device, use, copies, shape.nbytes, count).launches
                for plan in plans:
                    device.tuning.prefer(problem, plan)
                    seconds[plan] = seconds_each(backend, launches)
            for winner in sorted(plans, key=lambda plan: seconds[plan] * (MARGIN if plan is plans[0] else 1)):
                device.tuning.prefer(problem, winner)
                if all(matmul_error_ratio(device, use, count, epilogue) <= 1 for epilogue in use.epilogues):
                    break
            else:
                raise NybbleError(f"no plan for {name} agrees with NumPy: please report `nybble gpu-check`")
            default_us, winner_us = 1e6 * seconds[plans[0]], 1e6 * seconds[winner]
            yield TuneRow(name, count, str(winner), len(plans), default_us, winner_us)
