"""The core's table of instructions. core/rules.h explains patterns and signatures."""

from __future__ import annotations

import ctypes
import re
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from .abi import Flow, Space

SPACES = {space.name.lower(): space for space in Space} | {"const": Space.GLOBAL}


@dataclass(frozen=True, slots=True)
class EmulatorRule:
    pattern: str
    signature: str
    number: int  # in the core's table
    flow: Flow


class Rules:
    def __init__(self, core: ctypes.CDLL) -> None:
        self._by_initials = defaultdict[str, list[EmulatorRule]](list)  # so that few patterns need compiling
        self._found: dict[tuple[str, int], EmulatorRule | None] = {}
        self.listed: list[EmulatorRule] = []
        handlers: list[int] = []

        def add(pattern: bytes, signature: bytes, handler: int | None, flow: int) -> None:
            expression = pattern.decode().replace(".", r"\.")
            rule = EmulatorRule(expression, signature.decode(), len(handlers), Flow(flow))
            self.listed.append(rule)
            handlers.append(handler or 0)
            self._by_initials[expression[:2]].append(rule)

        visitor = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p, ctypes.c_void_p, ctypes.c_uint32)
        core.list_rules(visitor(add))
        self.handlers = np.array(handlers, np.uint64)  # by number: C++ functions, at this process's addresses

    def find(self, opcode: str, operands: int) -> EmulatorRule | None:
        if (opcode, operands) not in self._found:
            candidates = (rule for rule in self._by_initials[opcode[:2]] if len(rule.signature) == operands)
            matches = (rule for rule in candidates if re.fullmatch(rule.pattern, opcode))
            self._found[opcode, operands] = next(matches, None)
        return self._found[opcode, operands]


def space_of(opcode: str) -> Space:
    return next((SPACES[word] for word in re.split(r"[.:]", opcode) if word in SPACES), Space.GENERIC)
