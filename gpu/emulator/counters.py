"""What the kernels have done since the last reset: instructions, and a model of their memory traffic."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import astuple, dataclass

import numpy as np
from numpy.typing import NDArray

from .lowering import Program


@dataclass(frozen=True, slots=True)
class Counts:
    instructions: int = 0  # of a warp, however many of its lanes are active
    bytes_read: int = 0  # global memory, summed over threads
    bytes_written: int = 0
    sectors_read: int = 0  # of 32 bytes, summed over warp instructions as if there were no cache
    sectors_written: int = 0
    wavefronts: int = 0  # shared memory
    bank_conflicts: int = 0  # the wavefronts that a conflict-free layout would save

    def __add__(self, other: Counts) -> Counts:
        return Counts(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))


class Counters:
    """Only work that has run is counted, so wait for an event first."""

    def __init__(self) -> None:
        self._programs: list[Program] = []

    def watch(self, program: Program) -> None:
        self._programs.append(program)

    def reset(self) -> None:
        for program in self._programs:
            program.code["executed"] = program.code["traffic"] = 0

    def total(self) -> Counts:
        return sum(self.by_kernel().values(), Counts())

    def by_kernel(self) -> dict[str, Counts]:
        """Variants with the same entry name are added up."""
        counts: dict[str, Counts] = defaultdict(Counts)
        for program in self._programs:
            if program.code["executed"].any():
                counts[program.kernel.name] += Counts(*_table(program).sum(axis=0).tolist())
        return dict(counts)

    def by_line(self, kernel: str) -> dict[str, Counts]:
        """Keyed by the number and text of each PTX line that has run."""
        counts: dict[str, Counts] = defaultdict(Counts)
        for program in self._programs:
            if program.kernel.name == kernel:
                for line, row in zip(program.code["line"].tolist(), _table(program).tolist(), strict=True):
                    if any(row):
                        counts[program.kernel.quote(line)] += Counts(*row)
        return dict(counts)


def _table(program: Program) -> NDArray[np.uint64]:
    """[instruction][field of Counts]"""
    return np.column_stack([program.code["executed"] * program.is_counted, program.code["traffic"]])
