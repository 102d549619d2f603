"""PTX text to one kernel's declarations and statements. Nothing here knows what an instruction does."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field
from typing import NamedTuple

from .fault import EmulatorFault

LABEL = ":"  # the opcode of a statement that only marks a place
WGMMA_TARGET = "sm_90a"

COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
ITEM = re.compile(r"\s*(?:(?P<brace>[{}])|(?P<label>[\w$]+):|\.loc\b[^\n]*|(?P<statement>[^;]+);)")
INSTRUCTION = re.compile(r"(?:@(!?)(\S+)\s+)?([\w.:]+)\s*(.*)", re.DOTALL)
OPERAND = re.compile(r"\[\s*([^\s\]+]+)\s*(?:\+\s*(-?\w+)\s*)?\]|(!?)([^\s,{}|]+)")
DECLARATION = (
    r"\.(param|shared|local|global|const)\s+([^;=()\[\]]*?)\s([\w$]+)\s*((?:\[\d*\])*)\s*(?:=([^;]*))?"
)
MODULE_VARIABLE = re.compile(rf"^[ \t]*(?:\.(?:extern|visible|weak)\s+)*({DECLARATION});", re.MULTILINE)


class Operand(NamedTuple):
    name: str  # of a register, variable or label, or the text of a number
    offset: int | None = None  # only an address in brackets has one
    is_negated: bool = False


class Statement(NamedTuple):
    line: int
    opcode: str
    operands: list[Operand]  # with vectors flattened
    guard: Operand | None = None


@dataclass(frozen=True, slots=True)
class Variable:
    name: str
    space: str
    type: str  # of an element, such as "u32"
    nbytes: int  # 0 for the dynamic shared array
    alignment: int
    initial: tuple[str, ...]


@dataclass(slots=True)
class PtxKernel:
    name: str
    target: str  # such as "sm_90a"
    lines: list[str]
    parameters: list[Variable]
    variables: dict[str, Variable]
    bounds: dict[str, int]  # threads in a block, under "maxntid" and "reqntid"
    registers: dict[str, str] = field(default_factory=dict)  # "r", "l" or "p", as in a rule's signature
    jump_tables: dict[str, list[str]] = field(default_factory=dict)
    statements: list[Statement] = field(default_factory=list)

    def quote(self, line: int) -> str:
        return f"PTX line {line}: {' '.join(self.lines[line - 1].split())}"

    def fault(self, line: int, what: str) -> EmulatorFault:
        return EmulatorFault(f"{self.name}: {what}\n  at {self.quote(line)}")


def parse(ptx: str, entry: str) -> PtxKernel:
    text = COMMENT.sub(lambda comment: "\n" * comment[0].count("\n"), ptx)
    head = re.search(rf"\.entry\s+{re.escape(entry)}\s*\(([^)]*)\)([^{{]*)", text)
    if not head:
        entries = ", ".join(re.findall(r"\.entry\s+([\w$]+)", text))
        raise EmulatorFault(f"there is no kernel {entry}; the module has: {entries}")
    variables = [_variable(found[1]) for found in MODULE_VARIABLE.finditer(text, 0, head.start())]
    bounds = re.findall(r"\.(maxntid|reqntid)\s+(\d[\d, ]*)", head[2])
    kernel = PtxKernel(
        name=entry,
        target="".join(re.findall(r"^\s*\.target\s+(\w+)", text[: head.start()], re.MULTILINE)),
        lines=ptx.split("\n"),
        parameters=[_variable(part.strip()) for part in head[1].split(",") if part.strip()],
        variables={variable.name: variable for variable in variables},
        bounds={kind: _product(sizes) for kind, sizes in bounds},
    )
    _read_body(kernel, text, head.end())
    return kernel


def parse_number(text: str) -> int | None:
    """The bits of an integer or of a float in hexadecimal. None if `text` is neither."""
    try:
        return int(text[2:], 16) if text[:2] in ("0f", "0F", "0d", "0D") else int(text.removesuffix("U"), 0)
    except ValueError:
        return None


def _product(text: str) -> int:
    """Of the numbers in "[4][8]" or "128, 1, 1"."""
    return math.prod(map(int, re.findall(r"\d+", text)))


def _variable(declaration: str) -> Variable:
    found = re.fullmatch(DECLARATION, declaration)
    element = found and re.search(r"\.([bsuf](8|16|32|64))\b", found[2])
    if not found or not element:
        raise EmulatorFault(f"unknown declaration: {declaration}")
    space, attributes, name, shape, initial = found.groups("")
    width = int(element[2]) // 8
    aligned = re.match(r"\.align\s+(\d+)", attributes)  # after the type, it would describe a pointer's target
    nbytes = 0 if shape == "[]" else width * _product(shape)
    values = tuple(re.findall(r"[^\s,{}]+", initial))
    return Variable(name, space, element[1], nbytes, int(aligned[1]) if aligned else width, values)


@dataclass(slots=True)
class _Scope:
    """A pair of braces. Inline assembly opens them, and declares the same names in each."""

    first_statement: int
    position: int
    registers: dict[str, str] = field(default_factory=dict)
    labels: list[str] = field(default_factory=list)


def _read_body(kernel: PtxKernel, text: str, position: int) -> None:
    scopes: list[_Scope] = []
    line, counted = 1, 0
    while item := ITEM.match(text, position):
        position = item.end()
        start = item.start(item.lastindex or 0)
        line, counted = line + text.count("\n", counted, start), start
        if item["statement"]:
            _read_statement(kernel, scopes[-1], line, item["statement"].strip())
        elif item["label"]:
            scopes[-1].labels.append(item["label"])
            kernel.statements.append(Statement(line, LABEL, [Operand(item["label"])]))
        elif item["brace"] == "{":
            scopes.append(_Scope(len(kernel.statements), position))
        elif item["brace"] and len(scopes) > 1:
            _close_scope(kernel, scopes.pop())
        elif item["brace"]:
            kernel.registers |= scopes[0].registers
            kernel.statements.append(Statement(line, "exit", []))
            return
    raise kernel.fault(line, "the kernel's body is cut short")


def _read_statement(kernel: PtxKernel, scope: _Scope, line: int, text: str) -> None:
    if declared := re.match(r"\.reg\s*\.(pred|b?[bsuf](?:8|16|32|64)(?:x2)?)\s", text):
        kind = "p" if declared[1] == "pred" else "l" if declared[1].endswith("64") else "r"
        for name, count in re.findall(r"([\w$%]+)(?:<(\d+)>)?", text[declared.end() :]):
            names = [f"{name}{index}" for index in range(int(count))] if count else [name]
            scope.registers |= dict.fromkeys(names, kind)
    elif text.startswith((".shared", ".local", ".param")):
        variable = _variable(text)
        kernel.variables[variable.name] = variable
    elif text.startswith(".branchtargets"):
        kernel.jump_tables[kernel.statements.pop().operands[0].name] = re.findall(r"[\w$]+", text)[1:]
    elif not text.startswith(".pragma"):
        kernel.statements.append(_instruction(kernel, line, text))


def _instruction(kernel: PtxKernel, line: int, text: str) -> Statement:
    found = INSTRUCTION.match(text)
    if not found:
        raise kernel.fault(line, "unknown instruction")
    negation, guard, opcode, rest = found.groups()
    operands = [
        Operand(base, int(offset or "0", 0)) if base else Operand(name, None, bool(bang))
        for base, offset, bang, name in OPERAND.findall(rest)
    ]
    if opcode.startswith("mov.") and len(operands) > 2:
        opcode = opcode.replace("mov", "unpack" if rest.startswith("{") else "pack")
    return Statement(line, opcode, operands, Operand(guard, None, bool(negation)) if guard else None)


def _close_scope(kernel: PtxKernel, scope: _Scope) -> None:
    """Makes the scope's names unique."""
    unique = {name: f"{name}@{scope.position}" for name in (*scope.registers, *scope.labels)}
    kernel.registers |= {unique[name]: kind for name, kind in scope.registers.items()}

    def renamed(operand: Operand) -> Operand:
        return operand._replace(name=unique[operand.name]) if operand.name in unique else operand

    kernel.statements[scope.first_statement :] = [
        Statement(line, opcode, [*map(renamed, operands)], guard and renamed(guard))
        for line, opcode, operands, guard in kernel.statements[scope.first_statement :]
    ]
