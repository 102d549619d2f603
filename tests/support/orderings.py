"""Checks, on a kernel's machine code, of the memory orderings that the emulator cannot see."""

import re
from collections.abc import Callable, Iterable, Sequence

from nybble.gpu.cuda.kernel import Parameter
from nybble.tools.dev.disassembly import LOADS, STORES, Code, Instruction

FIRST_PARAMETER = {90: 0x210, 100: 0x380, 120: 0x380}  # in constant bank 0
WAIT, SIGNAL = "ACQBULK", "PREEXIT"  # griddepcontrol.wait and .launch_dependents

Sources = frozenset[str]  # the pointer parameters that a register's value was made from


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


def overlap_faults(
    code: Code, arch: int, parameters: Sequence[Parameter], constant: Sources, settled: Sources
) -> list[str]:
    """Every thread waits. Until then it neither stores nor signals, and reads only through `constant`.

    What is `settled` only kernels that have ended can have written. It may be stored to, or read past L1.
    """
    faults = []
    for index, registers in _before_the_wait(code, _pointer_offsets(arch, parameters)).items():
        each = code[index]
        addresses = [operand.rpartition("[")[2] for operand in each.operands if "[" in operand]
        sources = _sources_of(addresses[-1:], registers, {})
        may_store = sources & settled and sources <= settled | constant  # an index may carry a table's name
        if each.name in (SIGNAL, "EXIT") or (each.name in STORES and not may_store):
            faults.append(f"before the wait: {each.text}")
        elif each.name in LOADS:
            wrong = sources - constant - (settled if ".STRONG.GPU" in each.opcode else Sources())
            if wrong or not sources:
                faults.append(f"before the wait, a read of {sorted(wrong) or '?'}: {each.text}")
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
