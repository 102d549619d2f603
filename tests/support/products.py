"""A check of wgmma on machine code, since the assembler has at times reused a running product's registers.

An HGMMA that names gsb0 closes a group, and `WARPGROUP.DEPBAR.LE gsb0, n` waits for all but the newest n.
"""

import re
from typing import NamedTuple

from nybble.tools.dev.disassembly import Code, Instruction

OLDEST = 8  # more groups than a wait can spare


class Product(NamedTuple):
    sums: range  # of registers
    a: range  # empty if A is in shared memory


def product_faults(code: Code) -> list[str]:
    """On every path from a product to its wait, nothing writes its A, and only its like touches its sums."""
    uses = [(_written(each), _named(each)) for each in code]
    products = {index: _product(each) for index, each in enumerate(code) if each.name == "HGMMA"}
    faults = []
    for start, product in products.items():
        for index in _while_running(code, start):
            written, named = uses[index]
            if other := products.get(index):
                written, named = (
                    {*other.sums},
                    {*other.a, *(() if other.sums == product.sums else other.sums)},
                )
            if not written.isdisjoint(product.a):
                faults.append(f"{code[index].text} writes the A of {code[start].text}")
            if not named.isdisjoint(product.sums):
                faults.append(f"{code[index].text} touches the sums of {code[start].text}")
    return faults


def _while_running(code: Code, start: int) -> list[int]:
    """The instructions that can run before a wait has covered this product."""
    seen: set[tuple[int, int]] = set()  # with the number of groups closed since, its own among them
    pending = [(index, int(_closes_group(code[start]))) for index in code[start].following]
    while pending:
        index, closed = state = pending.pop()
        if state in seen or index >= len(code):
            continue
        seen.add(state)
        each = code[index]
        if not each.guarded:  # one that may not run ends nothing
            if each.opcode == "WARPGROUP.DEPBAR.LE" and closed > int(each.operands[1], 16):
                continue
            closed = min(closed + _closes_group(each), OLDEST)
        pending += [(following, closed) for following in each.following]
    return sorted({index for index, _ in seen})


def _closes_group(each: Instruction) -> bool:
    return each.name == "HGMMA" and "gsb0" in each.operands


def _product(each: Instruction) -> Product:
    columns = int(re.search(r"\.64x(\d+)x", each.opcode)[1])
    return Product(_registers(each.operands[0], columns // 2), _registers(each.operands[1], 4))


def _registers(operand: str, count: int) -> range:
    found = re.search(r"\bR(\d+)(\.64)?", operand)
    return range(int(found[1]), int(found[1]) + (2 if found[2] else count)) if found else range(0)


def _width(each: Instruction) -> int:
    """How many registers its result, or the value that it stores, takes."""
    words = each.opcode.split(".")
    if each.name in ("LDSM", "STSM"):
        return int(words[-1]) if words[-1] in ("2", "4") else 1
    if "128" in words or each.name in ("HMMA", "IMMA"):
        return 4
    return 2 if {"64", "WIDE"} & {*words} or each.opcode == "CS2R" else 1


def _written(each: Instruction) -> set[int]:
    """The result comes first, but after the predicate of the few that give both."""
    gives_both = each.name in ("SHFL", "LOP3", "ATOMG", "ATOM") and each.operands[0].startswith("P")
    target = each.operands[gives_both]
    return {*_registers(target, _width(each))} if target.startswith("R") else set()


def _named(each: Instruction) -> set[int]:
    stored = _registers(each.operands[-1], _width(each)) if each.name.startswith("ST") else ()
    return _written(each).union(stored, *(_registers(operand, 1) for operand in each.operands))
