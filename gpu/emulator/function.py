"""A loaded kernel. A launch is checked at once against the kernel's declaration and the card's limits."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import numpy as np

from ..driver import Arguments, Card, Grid
from .fault import EmulatorFault
from .lowering import Program
from .machine import Machine
from .stream import EmulatedStream

MAX_THREADS = 1024
MAX_GRID = (2**31 - 1, 65535, 65535)
ARGUMENT_TYPES: dict[str, tuple[type, ...]] = {  # PTX does not say whether an integer is signed
    **dict.fromkeys(("u64", "s64", "b64"), (np.uint64,)),
    **dict.fromkeys(("u32", "s32"), (np.int32, np.uint32)),
    "f32": (np.float32,),
    "b32": (np.int32, np.uint32, np.float32),
}


@dataclass(frozen=True, slots=True)
class EmulatedFunction:
    program: Program
    card: Card
    machine: Machine
    stream: EmulatedStream
    reverse: bool
    waits: bool

    def launch(
        self, grid: Grid, threads: int, shared_bytes: int, arguments: Arguments, overlap: bool = False
    ) -> None:
        """Kernels run one after another, whatever `overlap` says."""
        if overlap and not self.waits:
            raise self._fault("it was launched to overlap the kernel before, and never waits for that")
        self._check_shape(grid, threads, shared_bytes)
        parameters = self._pack(arguments)  # a copy, so the arguments are frozen from here on
        self.stream.enqueue(
            partial(self.machine.launch, self.program, grid, threads, shared_bytes, parameters, self.reverse)
        )

    def _check_shape(self, grid: Grid, threads: int, shared_bytes: int) -> None:
        bounds, static_bytes = self.program.kernel.bounds, self.program.layout.static_shared_bytes
        if not isinstance(grid, tuple) or len(grid) != len(MAX_GRID):
            raise self._fault(f"the grid must be a tuple of three sizes, not {grid}")
        if not all(1 <= size <= most for size, most in zip(grid, MAX_GRID, strict=True)):
            raise self._fault(f"a grid of {grid} is not between (1, 1, 1) and {MAX_GRID}")
        max_threads = min(bounds.get("maxntid", MAX_THREADS), MAX_THREADS)
        if not 1 <= threads <= max_threads:
            raise self._fault(f"{threads} threads are outside the launch bounds of 1 to {max_threads}")
        if threads != bounds.get("reqntid", threads):
            raise self._fault(f"{threads} threads are outside the launch bounds of just {bounds['reqntid']}")
        if not 0 <= shared_bytes <= self.card.shared_bytes - static_bytes:
            raise self._fault(
                f"{static_bytes} static and {shared_bytes} dynamic bytes of shared memory do not fit "
                f"the {self.card.shared_bytes} of sm_{self.card.arch}"
            )

    def _pack(self, arguments: Arguments) -> bytes:
        parameters, layout = self.program.kernel.parameters, self.program.layout
        if len(arguments) != len(parameters):
            raise self._fault(f"it takes {len(parameters)} arguments, and was given {len(arguments)}")
        packed = bytearray(layout.parameter_bytes)
        for index, (parameter, argument) in enumerate(zip(parameters, arguments, strict=True)):
            if not isinstance(argument, ARGUMENT_TYPES.get(parameter.type, ())):
                origin = "NumPy" if isinstance(argument, np.generic) else "bare Python"
                given = f"{origin} {type(argument).__name__}"
                raise self._fault(f"argument {index} is .{parameter.type}, and was given a {given}")
            start = layout.addresses[parameter.name]
            packed[start : start + argument.nbytes] = argument.tobytes()
        return bytes(packed)

    def _fault(self, what: str) -> EmulatorFault:
        return EmulatorFault(f"{self.program.kernel.name}: {what}")
