"""Gives an address to each parameter of a kernel, and to each variable that it uses."""

from __future__ import annotations

from collections.abc import Callable

from .abi import SHARED_VARIABLE_SHIFT
from .fault import EmulatorFault
from .ptx import PtxKernel, Variable, parse_number


class MemoryLayout:
    def __init__(self, kernel: PtxKernel, place: Callable[[bytes], int]) -> None:
        """`place` puts bytes in global memory and returns their address."""
        operands = (operand for statement in kernel.statements for operand in statement.operands)
        names = {operand.name.partition("+")[0] for operand in operands}
        used = [variable for variable in kernel.variables.values() if variable.name in names]
        self.addresses: dict[str, int] = {}
        self.parameter_bytes = self._pack(kernel.parameters)
        self.local_bytes = _align(self._pack([v for v in used if v.space == "local"]), 16)

        static = [v for v in used if v.space == "shared" and v.nbytes]
        dynamic = [v for v in used if v.space == "shared" and not v.nbytes]
        self.static_shared_bytes = _align(self._pack(static), max([16, *(v.alignment for v in dynamic)]))
        self._static_extents = [(self.addresses[v.name], self.addresses[v.name] + v.nbytes) for v in static]
        for number, variable in enumerate(static, start=2):
            self.addresses[variable.name] += number << SHARED_VARIABLE_SHIFT
        for variable in dynamic:  # all `extern` arrays are the same memory
            self.addresses[variable.name] = (1 << SHARED_VARIABLE_SHIFT) + self.static_shared_bytes

        placed = {v.name: place(_initial_bytes(v)) for v in used if v.space in ("global", "const")}
        self.addresses |= placed
        self.has_globals = bool(placed)

    def shared_extents(self, dynamic_bytes: int) -> list[tuple[int, int]]:
        return [(self.static_shared_bytes, self.static_shared_bytes + dynamic_bytes), *self._static_extents]

    def _pack(self, variables: list[Variable]) -> int:
        """Lays them end to end from 0, and returns the end."""
        end = 0
        for variable in variables:
            self.addresses[variable.name] = _align(end, variable.alignment)
            end = self.addresses[variable.name] + variable.nbytes
        return end


def _align(offset: int, alignment: int) -> int:
    return -(-offset // alignment) * alignment


def _initial_bytes(variable: Variable) -> bytes:
    bits = int(variable.type[1:])
    data = bytearray()
    for text in variable.initial:
        if (value := parse_number(text)) is None:
            raise EmulatorFault(f"unknown initial value {text} of {variable.name}")
        data += (value % 2**bits).to_bytes(bits // 8, "little")
    return bytes(data.ljust(variable.nbytes, b"\0"))
