"""`nybble bench audit`: what makes the kernels fast, as far as it can be shown without a GPU.

Llama-3-8B AWQ's shapes run in the emulator as on an H100. Its counters give the traffic, the cubins' machine
code gives the loops, and the launch plans give the rest.
"""

from __future__ import annotations

import click
from tqdm import tqdm

from ..bench.flags import counts, json_flag
from ..bench.tables import columns, json_text
from .audit_busy import FEW_PAGES, BusyRow
from .audit_lora import LORA_HEADING, LoraRow
from .audit_rows import audit_rows
from .audit_targets import AuditRow

HEADING = """Llama-3-8B AWQ in float16, on sm_90 with 132 SMs. These are counts, and not timings.
Other formats have the shapes of its qkv and down. The delta net is Qwen3.6-27B's, and its weights are states.
Heads of 512 are Gemma 4 31B's, and the latent is GLM-4.7-Flash's.
reads: bytes of weights or pages fetched, over those stored. width: the narrowest such access, in bytes.
KB in flight: for each SM, of weights or pages, and then with the inputs.
busy: the mean SM's work over the busiest one's.
slots: instructions in the main loop for 16 x 16 weights, a page or a state, over what full speed allows.
too few heads: a block takes a whole head, so some SMs have none. It does not change the exit status.
"""
BUSY_HEADING = f"""Attention's pages, dealt to the SMs in the order of the grid. Merging is not counted.
A row sweeps 1 to 256 new tokens on a prefix, or 1 to 256 decodes, over one doubling of the context.
Turns and equal decodes of up to {FEW_PAGES} pages in all are tried at every length. The rest are samples.
busy: the mean SM's pages over the busiest one's, in the worst step.
SMs with work: the share that have any page, in the step where it is least.
too few pages: some steps are under 90%, yet their busiest SM has only the mean's pages, rounded up.
No cuts between pages could mend that, so it does not change the exit status.
"""


@click.command()
@click.option("--tokens", type=counts, metavar="N,N,...", default="1,8,16,32,64", help="Tokens in a step.")
@click.option("--only", default="", metavar="TEXT", help="Audit only the rows with this in their name.")
@json_flag
def audit(tokens: list[int], only: str, as_json: bool) -> None:
    """Count the kernels' traffic and instructions at an 8B model's shapes, with no GPU.

    The exit status is 1 if a row misses a target. The time grows with the tokens.
    """
    rows = list(tqdm(audit_rows(tokens, only), "Emulating", unit="row", delay=2, leave=False, disable=None))
    if not rows:
        raise click.UsageError(
            f"no kernel has {only!r} in its name: try qkv, fp8, attention, delta, lora or busy"
        )
    tables = [
        f"{heading}\n{columns(cells, left=2)}"
        for heading, kind in ((HEADING, AuditRow), (LORA_HEADING, LoraRow), (BUSY_HEADING, BusyRow))
        if (cells := [row.cells() for row in rows if isinstance(row, kind)])
    ]
    click.echo(json_text(rows) if as_json else "\n\n".join(tables))
    if missed := [f"{row.label}: {miss}" for row in rows for miss in row.misses()]:
        raise click.ClickException("missed " + "; ".join(missed))
