"""`nybble bench tune`: time every plan for a model's matmuls on this card, and keep the winners."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import click
import msgspec

from ... import NybbleError
from ...gpu.choice import open_driver
from ...gpu.cuda import tuned
from ...gpu.cuda.device import KernelDevice
from ...gpu.cuda.tiling import MatmulProblem
from ...gpu.device import Epilogue, MatmulUse
from ...gpu.selfcheck.matmul import matmul_error_ratio
from ...models.checkpoint.random_weights import RandomWeights
from ...models.checkpoint.source import resolve_model
from ...models.config import read_config
from ...server.engine.ipc.messages import DeviceName, DtypeName
from ...server.engine.runner import buckets
from ...server.engine.startup.plan.device_info import is_gpu
from ...server.engine.startup.plan.planner import GPU_STEP_TOKENS, activation_type
from ..options import device_flag, dtype_flag
from . import workloads
from .flags import counts, json_flag
from .kernels import capacity_for, first_layer_uses
from .report import warning_for
from .tables import columns, figure, json_text
from .timing import cold_copies, seconds_each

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
    if (driver := open_driver(device)) is None:
        raise NybbleError("the CPU has no kernels to tune: run this on the machine with the GPU")
    tokens = tokens or ([*buckets(512), 1024, GPU_STEP_TOKENS] if is_gpu(driver) else [1, 16])
    weights, capacity = RandomWeights(config), capacity_for(config, max(tokens))
    card = KernelDevice(driver, activation_type(dtype, config, weights, driver.card), capacity)
    uses = first_layer_uses(card, config, weights)
    card.matmuls.start(driver, {use.matrix.format for use in uses.values()})
    card.kernels.overlap = driver.card.overlaps

    rows: list[TuneRow] = []
    for name, use in uses.items():
        rows += tune_matmul(card, name, use, tokens)
        tuned.add(driver.card, card.dtype, card.matmuls.winners)  # now, so an interruption loses little
    notes = [warning_for(driver), f"The winners are in {tuned.path_of(driver.card, card.dtype)}"]
    table = "\n".join([columns([row.cells() for row in rows], left=2), "", *filter(None, notes)])
    click.echo(json_text(rows) if as_json else table)


def tune_matmul(device: KernelDevice, name: str, use: MatmulUse, tokens: Sequence[int]) -> Iterator[TuneRow]:
    """Copies of the weights take turns, so that L2 cannot hold them. A winner must also agree with NumPy."""
    shape, matmuls = use.matrix.shape, device.matmuls
    problems = {
        MatmulProblem.of(count, shape, use.normed): count for count in tokens if count <= use.max_rows
    }
    with device.scratch():
        gated, spare = Epilogue.SWIGLU in use.epilogues, cold_copies(device.driver, shape.nbytes) - 1
        copies = [use.matrix, *(device.load_matrix(use.parts, gated=gated) for _ in range(spare))]
        for problem, count in problems.items():
            plans, seconds = matmuls.candidates(problem), {}
            with device.scratch():
                launches = workloads.matmul(device, use, copies, shape.nbytes, count).launches
                for plan in plans:
                    matmuls.prefer(problem, plan)
                    seconds[plan] = seconds_each(device.driver, launches)
            for winner in sorted(plans, key=lambda plan: seconds[plan] * (MARGIN if plan is plans[0] else 1)):
                matmuls.prefer(problem, winner)
                if all(matmul_error_ratio(device, use, count, epilogue) <= 1 for epilogue in use.epilogues):
                    break
            else:
                raise NybbleError(f"no plan for {name} agrees with NumPy: please report `nybble gpu-check`")
            yield TuneRow(
                name, count, str(winner), len(plans), 1e6 * seconds[plans[0]], 1e6 * seconds[winner]
            )
