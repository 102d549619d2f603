"""Places registers and constants in the rows of a warp's register file.

PTX gives every value a register of its own. A row for each would spill a large kernel out of the host's
caches, so registers that live and die between two labels take turns in the same rows.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from .abi import LANES, SPECIAL_ROWS
from .selection import MachineOperation

LANE = np.arange(LANES, dtype=np.int64)
FIXED_SPECIALS = {  # blocks have one dimension
    **dict.fromkeys(("%tid.y", "%tid.z"), 0 * LANE),
    **dict.fromkeys(("%ntid.y", "%ntid.z"), 0 * LANE + 1),
    "WARP_SZ": 0 * LANE + LANES,
    "%laneid": LANE,
    "%lanemask_eq": 1 << LANE,
    "%lanemask_lt": (1 << LANE) - 1,
    "%lanemask_le": (2 << LANE) - 1,
    "%lanemask_gt": -(2 << LANE),
    "%lanemask_ge": -(1 << LANE),
}


class RegisterFile:
    def __init__(self, kinds: Mapping[str, str], steps: Sequence[MachineOperation]) -> None:
        self.rows = {name: row for row, name in enumerate(SPECIAL_ROWS)}
        self._count = len(SPECIAL_ROWS)
        self._contents: dict[int, NDArray[np.uint32]] = {}
        self._constants: dict[tuple[int, str], int] = {}
        for name, values in FIXED_SPECIALS.items():
            self.rows[name] = self._add_filled(values.astype(np.uint32))
        self._allocate(kinds, steps)

    def constant(self, value: int, kind: str) -> int:
        """The row that holds `value` in every lane."""
        if (value, kind) not in self._constants:
            bits = np.full(LANES, (-bool(value) if kind == "p" else value) % 2**64, np.uint64)
            words = bits.view(np.uint32) if kind == "l" else bits.astype(np.uint32)
            self._constants[value, kind] = self._add_filled(words)
        return self._constants[value, kind]

    def list_of(self, rows: Sequence[int]) -> int:
        """The first of the rows that hold this list's length, and then the list."""
        words = np.array([len(rows), *rows], np.uint32)
        return self._add_filled(np.pad(words, (0, -len(words) % LANES)))

    def image(self) -> NDArray[np.uint32]:
        """[row][lane] as a launch finds it: constants, and poison elsewhere."""
        image = np.full(self._count * LANES, 0xFFFFFFFF, np.uint32)
        for row, words in self._contents.items():
            image[row * LANES :][: len(words)] = words
        return image.reshape(-1, LANES)

    def _allocate(self, kinds: Mapping[str, str], steps: Sequence[MachineOperation]) -> None:
        # A row is reused only for the same kind, so that no lane's value overlaps that of a parked lane.
        free: dict[str, list[int]] = defaultdict(list)
        last_uses = _short_lives(steps)
        for index, (statement, _, _) in enumerate(steps):
            operands = [*statement.operands, statement.guard] if statement.guard else statement.operands
            names = [operand.name for operand in operands if operand.name in kinds]
            for name in names:
                if name not in self.rows:
                    kind = kinds[name]
                    is_shared = name in last_uses and free[kind]
                    self.rows[name] = free[kind].pop() if is_shared else self._add(2 if kind == "l" else 1)
            for name in names:
                if last_uses.get(name) == index:
                    del last_uses[name]
                    free[kinds[name]].append(self.rows[name])

    def _add(self, rows: int) -> int:
        self._count += rows
        return self._count - rows

    def _add_filled(self, words: NDArray[np.uint32]) -> int:
        row = self._add(len(words) // LANES)
        self._contents[row] = words
        return row


def _short_lives(steps: Sequence[MachineOperation]) -> dict[str, int]:
    """The last use of each register that is surely written before it is read, with no label in its life."""
    last_uses: dict[str, int] = {}
    born_here: set[str] = set()  # since the last label
    long_lived: set[str] = set()
    for index, (statement, rule, _) in enumerate(steps):
        if rule is None:
            born_here.clear()
            continue
        uses = list(zip(statement.operands, rule.signature, strict=True))
        uses += [(statement.guard, "p")] if statement.guard else []
        for (name, _, _), letter in reversed(uses):  # sources before targets
            if name not in last_uses and letter.isupper() and not statement.guard:
                born_here.add(name)
            elif name not in born_here:
                long_lived.add(name)
            last_uses[name] = index
    return {name: index for name, index in last_uses.items() if name not in long_lived}
