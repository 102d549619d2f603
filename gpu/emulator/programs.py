"""PTX to programs, through a disk cache. Lowering a kernel takes longer than most of its launches."""

from __future__ import annotations

import hashlib
import pickle
import zlib
from functools import cached_property
from pathlib import Path

import numpy as np

from ..cache import cache_folder, find_sealed, remember
from .lowering import Program, lower
from .machine import Machine
from .ptx import parse


class ProgramLoader:
    """Entries are pickled. The folder is trusted with code anyway, since the core is loaded from it."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine

    def load(self, ptx: str, entry: str) -> Program:
        key = hashlib.sha256(self._version + f"{entry}\n{ptx}".encode()).hexdigest()
        path = cache_folder("emulator") / f"{key}.program"
        if found := find_sealed(path):
            program: Program = pickle.loads(zlib.decompress(found[1]))
        else:
            program = lower(parse(ptx, entry), self._machine.rules, self._machine.place)
            if not program.layout.has_globals:  # their addresses hold in this machine alone
                remember(path, zlib.compress(pickle.dumps(program), level=1))
        program.code["run"] = self._machine.rules.handlers[program.code["run"]]
        return program

    @cached_property
    def _version(self) -> bytes:
        """Of all but the PTX that decides a program."""
        sources = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
        return hashlib.sha256(repr((sources, self._machine.rules.listed, np.__version__)).encode()).digest()
