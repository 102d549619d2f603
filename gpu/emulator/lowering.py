"""A parsed kernel to the table of instructions that the core runs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from .abi import INSTRUCTION, OPERANDS, Space
from .layout import MemoryLayout
from .ptx import PtxKernel, Statement, parse_number
from .registers import RegisterFile
from .rules import EmulatorRule, Rules, space_of
from .selection import MachineOperation, Selector
from .watching import watch_products


@dataclass(frozen=True, slots=True)
class Program:
    kernel: PtxKernel  # without its body
    layout: MemoryLayout
    code: NDArray[np.void]  # of abi.INSTRUCTION; the core adds to its counts
    is_counted: NDArray[np.bool_]  # false for the steps that selection added
    rows: NDArray[np.uint32]


def lower(kernel: PtxKernel, rules: Rules, place: Callable[[bytes], int]) -> Program:
    steps = list(watch_products(kernel, rules, list(Selector(kernel, rules).steps())))
    layout = MemoryLayout(kernel, place)
    registers = RegisterFile(kernel.registers, steps)
    encoder = _Encoder(kernel, layout, registers, _label_positions(steps))
    code = np.array([encoder.encode(statement, rule) for statement, rule, _ in steps if rule], INSTRUCTION)
    is_counted = np.array([step.is_counted for step in steps if step.rule])
    heading = replace(kernel, statements=[], registers={})  # kept, they would slow every garbage collection
    return Program(heading, layout, code, is_counted, registers.image())


def _label_positions(steps: list[MachineOperation]) -> dict[str, int]:
    labels = [(index, step.statement.operands[0].name) for index, step in enumerate(steps) if not step.rule]
    return {name: index - earlier_labels for earlier_labels, (index, name) in enumerate(labels)}


@dataclass(frozen=True, slots=True)
class _Encoder:
    kernel: PtxKernel
    layout: MemoryLayout
    registers: RegisterFile
    labels: dict[str, int]

    def encode(self, statement: Statement, rule: EmulatorRule) -> tuple[object, ...]:
        """The fields of abi.INSTRUCTION."""
        line, opcode, operands, guard = statement
        sums = [self.registers.rows[operand.name] for operand in operands[: rule.signature.count("s")]]
        rows = [self.registers.list_of(sums)] if sums else []
        addresses: list[tuple[int, bool, int]] = []
        members = 0
        for (name, offset, _), letter in zip(operands, rule.signature, strict=True):
            if letter == "a":
                is_wide = self.kernel.registers.get(name) != "r"
                addresses.append((self._row(line, name, "l"), is_wide, offset or 0))
            elif letter == "m":
                members = self._row(line, name, "r")
            elif letter == "t" and name in self.labels:
                rows.append(self.labels[name])
            elif letter == "t":
                raise self.kernel.fault(line, f"unknown label {name}")
            elif letter != "s":
                rows.append(self._row(line, name, letter))
        return (
            rule.number,  # the loader puts its handler in its place
            0,  # times executed
            rule.flow,
            self._row(line, guard.name if guard else "1", "p"),
            0xFFFFFFFF if guard and guard.is_negated else 0,
            rows + [0] * (OPERANDS - len(rows)),
            members,
            space_of(opcode) if addresses else Space.GENERIC,
            line,
            addresses + [(0, False, 0)] * (2 - len(addresses)),
            0,  # traffic
        )

    def _row(self, line: int, name: str, kind: str) -> int:
        """Of a register, or else of a constant of that kind: a number, or the address of a variable."""
        if name in self.registers.rows:
            return self.registers.rows[name]
        symbol, _, offset = name.partition("+")
        if symbol in self.layout.addresses:
            return self.registers.constant(self.layout.addresses[symbol] + int(offset or 0), kind)
        if (value := parse_number(name)) is None:
            raise self.kernel.fault(line, f"unknown operand {name}")
        return self.registers.constant(value, kind)
