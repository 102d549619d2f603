"""Shows the core each use of a register that wgmma names, so that core/products.h can judge it.

Only kernels with wgmma gain steps, so no other pays for the checks.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from .ptx import PtxKernel, Statement
from .rules import Rules
from .selection import MachineOperation

PRODUCT = "wgmma.mma_async"
MOVES = ("mov.b32", "mov.f32", "mov.u32", "mov.s32")


def watch_products(
    kernel: PtxKernel, rules: Rules, steps: Sequence[MachineOperation]
) -> Iterator[MachineOperation]:
    """A watching step reads its register, so registers.py never gives that register's row to another."""
    watched = _watched_registers(kernel)
    for step in steps:
        if watched and step.rule:
            for watch in _watches(step.statement, step.rule.signature, watched):
                yield MachineOperation(watch, rules.find(watch.opcode, len(watch.operands)))
        yield step


def _watches(statement: Statement, signature: str, watched: set[str]) -> Iterator[Statement]:
    uses = [use for use in zip(statement.operands, signature, strict=True) if use[0].name in watched]
    if statement.opcode in MOVES and uses:  # a constant has a row too, which nothing has used
        yield statement._replace(opcode="watch.move")
    elif not statement.opcode.startswith(PRODUCT):
        for operand, letter in uses:
            opcode = "watch.write" if letter.isupper() else "watch.read"
            yield statement._replace(opcode=opcode, operands=[operand])


def _watched_registers(kernel: PtxKernel) -> set[str]:
    """The sums and A of every product, and all that a chain of moves links to them."""
    linked = defaultdict[str, list[str]](list)
    unseen: list[str] = []
    for _, opcode, operands, _ in kernel.statements:
        if opcode.startswith(PRODUCT):
            unseen += [operand.name for operand in operands]
        elif opcode in MOVES and len(operands) == 2:
            linked[operands[0].name].append(operands[1].name)
            linked[operands[1].name].append(operands[0].name)
    watched: set[str] = set()
    while unseen:
        if (name := unseen.pop()) not in watched and kernel.registers.get(name) == "r":
            watched.add(name)
            unseen += linked[name]
    return watched
