"""A cubin's machine code (SASS), and checks of the memory orderings that the emulator cannot see.

It needs nvdisasm, which the `test` extra installs. Nothing that serves imports it.
"""

from __future__ import annotations

import re
import shutil
import subprocess
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from ... import NybbleError
from ...gpu.cuda.kernel import Parameter
from ...gpu.driver import Binary

FIRST_PARAMETER = {90: 0x210, 100: 0x380, 120: 0x380}  # in constant bank 0
WAIT, SIGNAL = "ACQBULK", "PREEXIT"  # griddepcontrol.wait and .launch_dependents
LOADS, STORES = ("LDG", "LDGSTS", "LD"), ("STG", "ST", "ATOMG", "ATOM", "RED", "REDG")

Sources = frozenset[str]  # the pointer parameters that a register's value was made from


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


def reached(code: Code, starts: Iterable[int], stops: Callable[[Instruction], bool]) -> list[Instruction]:
    """All that can run from `starts` on, up to an instruction that surely runs and `stops`."""
    seen: set[int] = set()
    pending = list(starts)
    while pending:
        index = pending.pop()
        if index not in seen and index < len(code) and (code[index].guarded or not stops(code[index])):
            seen.add(index)
            pending += code[index].following
    return [code[index] for index in sorted(seen)]


def loops(code: Code) -> list[Code]:
    return [code[to : index + 1] for index, each in enumerate(code) for to in each.following if to <= index]


def main_loop(code: Code) -> Code:
    """The shortest that both fetches and multiplies."""
    return min((loop for loop in loops(code) if {"LDGSTS", "HMMA"} <= {each.name for each in loop}), key=len)


def fence_faults(code: Code) -> list[str]:
    """Between a store and a block's counter come a fence and then a barrier; after the counter, a fence."""

    def after(wanted: Callable[[Instruction], bool]) -> list[int]:
        return [index + 1 for index, each in enumerate(code) if wanted(each)]

    def is_fence(each: Instruction) -> bool:
        return each.name == "MEMBAR" and each.opcode.endswith((".GPU", ".SYS"))

    def is_counter(each: Instruction) -> bool:
        return each.name in STORES and ".INC" in each.opcode

    def is_barrier(each: Instruction) -> bool:
        return each.name == "BAR"

    stores = after(lambda each: each.name in STORES and not is_counter(each))
    unfenced, unmet = reached(code, stores, is_fence), reached(code, [0, *stores], is_barrier)
    unmet += reached(code, after(is_fence), is_barrier)
    early = reached(code, after(is_counter), is_fence)
    return [
        *(f"no fence before {each.text}" for each in unfenced if is_counter(each)),
        *(f"no barrier before {each.text}" for each in unmet if is_counter(each)),
        *(f"no fence between the counter and {each.text}" for each in early if each.name in LOADS),
    ]


def overlap_faults(code: Code, arch: int, parameters: Sequence[Parameter], constant: Sources) -> list[str]:
    """Every thread waits. Until then it neither stores nor signals, and reads only through `constant`."""
    faults = []
    for index, registers in _before_the_wait(code, _pointer_offsets(arch, parameters)).items():
        each = code[index]
        if each.name in (*STORES, SIGNAL, "EXIT"):
            faults.append(f"before the wait: {each.text}")
        elif each.name in LOADS:
            address = [operand for operand in each.operands if "[" in operand][-1].rpartition("[")[2]
            sources = _sources_of([address], registers, {})
            if not sources or sources - constant:
                faults.append(f"before the wait, a read of {sorted(sources - constant) or '?'}: {each.text}")
    return faults


def _pointer_offsets(arch: int, parameters: Sequence[Parameter]) -> dict[int, str]:
    """By the offset of each half."""
    offsets, offset = {}, FIRST_PARAMETER[arch]
    for parameter in parameters:
        if parameter.is_pointer:
            offset += offset % 8
            offsets[offset] = offsets[offset + 4] = parameter.name
        offset += 8 if parameter.is_pointer else 4
    return offsets


def _before_the_wait(code: Code, pointers: dict[int, str]) -> dict[int, dict[str, Sources]]:
    """For each instruction that can run before the wait, what each register may have come from."""
    states: dict[int, dict[str, Sources]] = {0: {}}
    pending = [0]
    while pending:
        index = pending.pop()
        each = code[index]
        if each.name == WAIT and not each.guarded:
            continue
        result = {**states[index], **_written(each, states[index], pointers)}
        for following in each.following:
            known = states.get(following, {})
            merged = {**known, **{name: known.get(name, Sources()) | new for name, new in result.items()}}
            if merged != states.get(following):
                states[following] = merged
                pending.append(following)
    return states


def _written(
    each: Instruction, registers: dict[str, Sources], pointers: dict[int, str]
) -> dict[str, Sources]:
    first = next((i for i, operand in enumerate(each.operands) if not re.fullmatch(r"U?P[\dT]", operand)), 0)
    target = re.fullmatch(r"(U?R)(\d+)", each.operands[first])
    if not target or (first and each.name not in ("SHFL", "LOP3")):
        return {}
    count = 4 if ".128" in each.opcode else 2 if re.search(r"\.(64|WIDE)", each.opcode) else 1
    inputs = () if each.name in (*LOADS, "LDS") else each.operands[first + 1 :]
    written = {}
    for word in range(count):
        name = f"{target[1]}{int(target[2]) + word}"
        shifted = {at - 4 * word: each for at, each in pointers.items()} if "LDC" in each.name else pointers
        kept = registers.get(name, Sources()) if each.guarded else Sources()
        written[name] = kept | _sources_of(inputs, registers, shifted)
    return written


def _sources_of(operands: Iterable[str], registers: dict[str, Sources], pointers: dict[int, str]) -> Sources:
    text = " ".join(operands)
    offsets = (int(offset, 16) for offset in re.findall(r"c\[0x0\]\[(0x\w+)\]", text))
    direct = Sources(pointers[offset] for offset in offsets if offset in pointers)
    return direct.union(*(registers.get(name, ()) for name in re.findall(r"\bU?R\d+", text)))
