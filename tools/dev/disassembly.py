"""A cubin's machine code (SASS), its control flow and its loops.

It needs nvdisasm, which the `test` extra installs. Nothing that serves imports it.
"""

from __future__ import annotations

import re
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from ... import NybbleError
from ...gpu.driver import Binary

LOADS, STORES = ("LDG", "LDGSTS", "LD"), ("STG", "ST", "ATOMG", "ATOM", "RED", "REDG")


@dataclass(frozen=True, slots=True)
class Instruction:
    text: str
    guarded: bool
    opcode: str
    operands: tuple[str, ...]
    following: tuple[int, ...]  # the instructions that can run next

    @property
    def name(self) -> str:
        return self.opcode.partition(".")[0]


Code = Sequence[Instruction]


def find_nvdisasm() -> str:
    spec = find_spec("nvidia")
    folders = spec.submodule_search_locations or () if spec else ()
    wheels = (str(path) for folder in folders for path in Path(folder).glob("*/bin/nvdisasm"))
    if not (program := next(wheels, None) or shutil.which("nvdisasm")):
        raise NybbleError("reading machine code needs nvdisasm: pip install nvidia-cuda-nvdisasm")
    return program


def disassemble(binary: Binary) -> Code:
    """Of a cubin with one kernel."""
    done = subprocess.run([find_nvdisasm(), "-c", binary.cubin], capture_output=True, text=True, check=False)
    if done.returncode:
        raise NybbleError(f"nvdisasm cannot read {binary.cubin}: {done.stderr.strip()}")
    lines: list[str] = []
    labels: dict[str, int] = {}
    for line in done.stdout.splitlines():
        if label := re.match(r"(\S+):$", line):
            labels[label[1]] = len(lines)
        elif statement := re.match(r"\s+/\*[0-9a-f]+\*/\s+(.*?)\s*;", line):
            lines.append(statement[1])
    return [_parse(text, index, labels) for index, text in enumerate(lines)]


def _parse(text: str, index: int, labels: dict[str, int]) -> Instruction:
    guarded = text.startswith("@")
    opcode, _, rest = (text.split(None, 1)[1] if guarded else text).partition(" ")
    name, operands = opcode.partition(".")[0], tuple(each.strip() for each in rest.split(","))
    jumps = name in ("BRA", "BRX", "CALL")  # a call is taken as a branch that may also fall through
    targets = [labels[label] for label in re.findall(r"[.$][\w$.]+", rest) if jumps and label in labels]
    conditional = guarded or (name == "BRA" and len(operands) > 1)
    ends = name in ("BRA", "BRX", "EXIT", "RET") and not conditional
    return Instruction(text, guarded, opcode, operands, (*targets, *([] if ends else [index + 1])))


def loops(code: Code) -> list[Code]:
    return [code[to : index + 1] for index, each in enumerate(code) for to in each.following if to <= index]


def main_loop(code: Code) -> Code:
    """The shortest that both fetches and multiplies."""
    return min((loop for loop in loops(code) if {"LDGSTS", "HMMA"} <= {each.name for each in loop}), key=len)
