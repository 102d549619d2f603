"""Writes a schema again with only the keywords that llguidance enforces. It never allows more than it did."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby, permutations
from typing import Any

from llguidance import LLMatcher

from .cases import Cases, limited
from .formula import ANYTHING, FALSE, Array, Atom, Formula, Object, Scalar, Unenforceable, read_schema
from .scalars import Scalars, scalar_schema

# A mask's time grows as the square of the optional properties that may come next, and the step waits for it.
MAX_OPTIONAL = 1024  # in a row, in one object
MAX_OPTIONAL_IN_CASES = 4096  # summed over the cases of one value
MAX_UNIQUE_ARRAYS = 512  # `uniqueItems` is enforced by listing the arrays


class TooWide(Unenforceable):
    pass


def rewrite(schema: dict[str, Any], compile: Callable[[str], LLMatcher]) -> dict[str, Any]:
    """`compile` makes a matcher of bytes from a Lark expression."""
    try:
        return _Writer(Cases(Scalars(compile))).document(read_schema(schema))
    except RecursionError:
        raise Unenforceable("its references are nested too deeply, or one leads back to itself") from None


class _Writer:
    def __init__(self, cases: Cases) -> None:
        self._cases = cases
        self._written: dict[Formula, Any] = {}
        self._names: dict[tuple[Atom, ...], int] = {}
        self._waiting: deque[Sequence[Atom]] = deque()  # in the order of their names

    def document(self, root: Formula) -> dict[str, Any]:
        if (start := self._schema(root)) is False:
            raise Unenforceable("no value fits it; in a `oneOf`, a value must fit exactly one branch")
        definitions: dict[str, Any] = {}
        while self._waiting:
            definitions[str(len(definitions))] = self._union(self._waiting.popleft())
        return {"allOf": [start], "$defs": definitions}

    def _schema(self, formula: Formula) -> Any:
        """A reference, so that a formula is written once however often it is used, even within itself."""
        if formula not in self._written:
            cases = tuple(limited(part for case in self._cases.of(formula) for part in self._plain(case)))
            if cases and cases != ANYTHING and cases not in self._names:
                self._names[cases] = len(self._names)
                self._waiting.append(cases)
            name = self._names.get(cases)
            self._written[formula] = bool(cases) if name is None else {"$ref": f"#/$defs/{name}"}
        return self._written[formula]

    def _plain(self, case: Atom) -> Iterator[Atom]:
        if isinstance(case, Array) and case.unique and case.most > 1:
            yield from self._distinct(case)
        elif isinstance(case, Object) and (case.least or case.most < math.inf):
            yield from self._counted(case)
        else:
            yield case

    def _distinct(self, array: Array) -> Iterator[Array]:
        cases = self._cases.of(array.items)
        listed = [case for case in cases if isinstance(case, Scalar) and case.values]
        items = limited(Scalar(case.type, (value,)) for case in listed for value in case.values or ())
        lengths = range(array.least, int(min(array.most, len(items))) + 1)
        count = sum(math.perm(len(items), length) for length in lengths)
        if array.prefix or len(listed) < len(cases) or count > MAX_UNIQUE_ARRAYS:
            raise Unenforceable(
                "`uniqueItems` needs items from an `enum` of about five values; "
                "leave it out, and remove repeats from the answer"
            )
        for length in lengths:
            yield from (Array(chosen, FALSE, length, length) for chosen in permutations(items, length))

    def _counted(self, atom: Object) -> Iterator[Object]:
        """llguidance counts only where no named property is optional, so each is made present or absent."""
        waiting = [atom]
        while waiting:
            atom = waiting.pop()
            optional = [name for name in self._allowed(atom) if name not in atom.required]
            closed = not atom.patterns and not self._cases.of(atom.additional)
            fewest = len(atom.required)
            most = fewest + len(optional) if closed else math.inf
            if max(atom.least, fewest) > min(atom.most, most):
                continue
            if atom.least <= fewest and most <= atom.most:
                yield replace(atom, least=0, most=math.inf)
            elif not optional:
                yield atom
            else:
                waiting.append(replace(atom, properties={**atom.properties, optional[0]: FALSE}))
                waiting.append(replace(atom, required=(*atom.required, optional[0])))

    def _allowed(self, atom: Object) -> list[str]:
        return [name for name, formula in atom.properties.items() if self._cases.of(formula)]

    def _union(self, cases: Sequence[Atom]) -> Any:
        runs = [self._longest_optional_run(case) for case in cases if isinstance(case, Object)]
        if max(runs, default=0) > MAX_OPTIONAL:
            raise TooWide(
                f"an object in it has {max(runs)} optional properties in a row, "
                f"and the limit is {MAX_OPTIONAL}; group them in smaller objects"
            )
        if sum(runs) > MAX_OPTIONAL_IN_CASES:
            raise TooWide(
                f"it is too complex: a value in it has {len(runs)} forms with {sum(runs)} optional "
                f"properties among them, and the limit is {MAX_OPTIONAL_IN_CASES}"
            )
        return self._atom(cases[0]) if len(cases) == 1 else {"anyOf": list(map(self._atom, cases))}

    def _longest_optional_run(self, atom: Object) -> int:
        runs = groupby(self._allowed(atom), set(atom.required).__contains__)
        return max((len(list(run)) for required, run in runs if not required), default=0)

    def _atom(self, atom: Atom) -> dict[str, Any]:
        if isinstance(atom, Scalar):
            return scalar_schema(atom)
        if isinstance(atom, Array):
            prefix = list(map(self._schema, atom.prefix))
            schema = {"type": "array", "prefixItems": prefix, "items": self._schema(atom.items)}
        else:
            schema = {
                "type": "object",
                "properties": self._each(atom.properties),
                "required": list(atom.required),
                "patternProperties": self._each(atom.patterns),
                "additionalProperties": self._schema(atom.additional),
            }
        counted = "Items" if isinstance(atom, Array) else "Properties"
        schema |= {f"min{counted}": atom.least} if atom.least else {}
        return schema | ({f"max{counted}": atom.most} if atom.most < math.inf else {})

    def _each(self, formulas: Mapping[str, Formula]) -> dict[str, Any]:
        return {name: self._schema(formula) for name, formula in formulas.items()}
