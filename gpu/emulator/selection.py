"""Gives each statement a rule of the core, and spells out in simpler steps the forms that the core lacks."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from .abi import Flow
from .ptx import LABEL, WGMMA_TARGET, Operand, PtxKernel, Statement
from .rules import EmulatorRule, Rules

COLLECTIVES = (Flow.MEMBERS, Flow.WHOLE_WARP, Flow.BARRIER, Flow.UNALIGNED_BARRIER)


class MachineOperation(NamedTuple):
    statement: Statement
    rule: EmulatorRule | None  # a label has none
    is_counted: bool = False  # one step of each statement counts as its instruction


class Selector:
    def __init__(self, kernel: PtxKernel, rules: Rules) -> None:
        self._kernel = kernel
        self._rules = rules
        self._serial = itertools.count()

    def steps(self) -> Iterator[MachineOperation]:
        for statement in self._kernel.statements:
            if statement.opcode == LABEL:
                yield MachineOperation(statement, None)
            elif statement.opcode in ("brx.idx", "brx.idx.uni") and not statement.guard:
                yield from self._jump_table(statement)
            else:
                yield from self._instruction(statement)

    def _instruction(self, statement: Statement) -> Iterator[MachineOperation]:
        if ".L2::cache_hint" in statement.opcode:
            statement = statement._replace(operands=statement.operands[:-1])  # the policy changes no result
        if statement.opcode.startswith("wgmma.") and self._kernel.target != WGMMA_TARGET:
            raise self._kernel.fault(statement.line, f"wgmma needs the target {WGMMA_TARGET}")
        rule = self._rule(statement)
        if statement.guard and rule.flow in COLLECTIVES:
            yield from self._branch_around(statement, statement.guard)
            return
        before: list[MachineOperation] = []
        after: list[MachineOperation] = []
        operands = [
            self._fit(statement, operand, letter, before, after)
            for operand, letter in zip(statement.operands, rule.signature, strict=True)
        ]
        yield from before
        yield MachineOperation(statement._replace(operands=operands), rule, is_counted=True)
        yield from after

    def _fit(
        self,
        statement: Statement,
        operand: Operand,
        letter: str,
        before: list[MachineOperation],
        after: list[MachineOperation],
    ) -> Operand:
        """The operand as the rule wants it, by way of a new register if need be."""
        kind, wanted = self._kernel.registers.get(operand.name), letter.lower()
        if (letter == "a") != (operand.offset is not None):
            raise self._kernel.fault(statement.line, f"operand {operand.name} has the wrong form")
        if operand.name == "_":
            return self._new_register(wanted)
        if letter in "at" or (kind, letter) == ("r", "s") or (kind == wanted and not operand.is_negated):
            return operand
        if (kind is None and letter in "rlpm") or (kind, letter) == ("r", "m"):
            return operand
        spare = self._new_register(wanted)
        # Loads, stores and conversions may name a register that is wider than their type.
        may_be_wider = kind == "l" and statement.opcode.startswith(("ld.", "st.", "cvt."))
        if kind == letter == "p":
            before.append(self._step(statement, "not.pred", spare, Operand(operand.name)))
        elif may_be_wider and letter == "r":
            before.append(self._step(statement, "cvt.u32.u64", spare, operand))
        elif may_be_wider and letter == "R":
            words = statement.opcode.split(".")
            is_signed = words[-2 if words[0] == "cvt" else -1].startswith("s")
            after.append(self._step(statement, "cvt.s64.s32" if is_signed else "cvt.u64.u32", operand, spare))
        else:
            raise self._kernel.fault(statement.line, f"operand {operand.name} has the wrong type")
        return spare

    def _branch_around(self, statement: Statement, guard: Operand) -> Iterator[MachineOperation]:
        """Lanes that a guard keeps out of a collective must not wait at it."""
        label = Operand(f"after@{next(self._serial)}")
        opposite = guard._replace(is_negated=not guard.is_negated)
        yield self._step(statement._replace(guard=opposite), "bra", label)
        yield from self._instruction(statement._replace(guard=None))
        yield MachineOperation(Statement(statement.line, LABEL, [label]), None)

    def _jump_table(self, statement: Statement) -> Iterator[MachineOperation]:
        index, table = statement.operands
        is_chosen = self._new_register("p")
        for case, label in enumerate(self._kernel.jump_tables[table.name]):
            comparison = self._step(statement, "setp.eq.u32", is_chosen, index, Operand(str(case)))
            yield comparison._replace(is_counted=case == 0)
            yield self._step(statement._replace(guard=is_chosen), "bra", Operand(label))
        yield self._step(statement, "trap")

    def _step(self, origin: Statement, opcode: str, *operands: Operand) -> MachineOperation:
        statement = Statement(origin.line, opcode, list(operands), origin.guard)
        return MachineOperation(statement, self._rule(statement))

    def _rule(self, statement: Statement) -> EmulatorRule:
        count = len(statement.operands)
        if rule := self._rules.find(statement.opcode, count):
            return rule
        what = f"unknown instruction or modifier: {statement.opcode} with {count} operands"
        raise self._kernel.fault(statement.line, what)

    def _new_register(self, kind: str) -> Operand:
        name = f"spare@{next(self._serial)}"
        self._kernel.registers[name] = kind
        return Operand(name)
