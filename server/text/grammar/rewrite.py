"""Rewrites a schema with only the keywords that llguidance enforces. It never accepts more than before."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby, permutations
from typing import Any

from llguidance import LLMatcher

from .cases import Cases, unique_cases
from .formula import ANYTHING, FALSE, Array, Atom, Formula, Object, Scalar, SchemaDocument, Unenforceable
from .scalars import Scalars, scalar_schema

# A token mask takes time quadratic in the optional properties that may come next, and the step waits for it.
MAX_OPTIONAL = 1024  # in a row, in one object
MAX_OPTIONAL_IN_CASES = 4096  # summed over the cases of one value
MAX_UNIQUE_ARRAYS = 512  # `uniqueItems` is enforced by listing the arrays


class TooWide(Unenforceable):
    pass


def rewrite(schema: dict[str, Any], compile: Callable[[str], LLMatcher]) -> dict[str, Any]:
    """`compile` makes a matcher of bytes from a Lark expression."""
    try:
        return _Writer(Cases(Scalars(compile))).document(SchemaDocument(schema).root)
    except RecursionError:
        raise Unenforceable("its references are nested too deeply, or one leads back to itself") from None


class _Writer:
    def __init__(self, cases: Cases) -> None:
        self._cases = cases
        self._written: dict[Formula, Any] = {}
        self._names: dict[tuple[Atom, ...], int] = {}
        self._pending: deque[Sequence[Atom]] = deque()  # in the order of their names

    def document(self, root: Formula) -> dict[str, Any]:
        if (start := self._schema(root)) is False:
            raise Unenforceable("no value fits it; in a `oneOf`, a value must fit exactly one branch")
        definitions: dict[str, Any] = {}
        while self._pending:
            definitions[str(len(definitions))] = self._union(self._pending.popleft())
        return {"allOf": [start], "$defs": definitions}

    def _schema(self, formula: Formula) -> Any:
        """A reference, so that a formula is written once however often it is used, even within itself."""
        if formula not in self._written:
            cases = unique_cases(part for case in self._cases.of(formula) for part in self._expand(case))
            if cases and cases != ANYTHING and cases not in self._names:
                self._names[cases] = len(self._names)
                self._pending.append(cases)
            name = self._names.get(cases)
            self._written[formula] = bool(cases) if name is None else {"$ref": f"#/$defs/{name}"}
        return self._written[formula]

    def _expand(self, case: Atom) -> Iterator[Atom]:
        if isinstance(case, Array) and case.unique and case.max_size > 1:
            yield from self._expand_unique(case)
        elif isinstance(case, Object) and (case.min_size or case.max_size < math.inf):
            yield from self._expand_counts(case)
        else:
            yield case

    def _expand_unique(self, array: Array) -> Iterator[Array]:
        cases = self._cases.of(array.items)
        listed = [case for case in cases if isinstance(case, Scalar) and case.values]
        items = unique_cases(Scalar(case.type, (value,)) for case in listed for value in case.values or ())
        lengths = range(array.min_size, int(min(array.max_size, len(items))) + 1)
        count = sum(math.perm(len(items), length) for length in lengths)
        if array.prefix or len(listed) < len(cases) or count > MAX_UNIQUE_ARRAYS:
            raise Unenforceable(
                "`uniqueItems` needs items from an `enum` of about five values; "
                "leave it out, and remove repeats from the answer"
            )
        for length in lengths:
            yield from (Array(chosen, FALSE, length, length) for chosen in permutations(items, length))

    def _expand_counts(self, atom: Object) -> Iterator[Object]:
        """llguidance counts only where no named property is optional, so each is made present or absent."""
        pending = [atom]
        while pending:
            atom = pending.pop()
            optional = [name for name in self._allowed(atom) if name not in atom.required]
            closed = not atom.patterns and not self._cases.of(atom.additional)
            fewest = len(atom.required)
            most = fewest + len(optional) if closed else math.inf
            if max(atom.min_size, fewest) > min(atom.max_size, most):
                continue
            if atom.min_size <= fewest and most <= atom.max_size:
                yield replace(atom, min_size=0, max_size=math.inf)
            elif not optional:
                yield atom
            else:
                pending.append(replace(atom, properties={**atom.properties, optional[0]: FALSE}))
                pending.append(replace(atom, required=(*atom.required, optional[0])))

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
                "properties": {name: self._schema(each) for name, each in atom.properties.items()},
                "required": list(atom.required),
                "patternProperties": {name: self._schema(each) for name, each in atom.patterns.items()},
                "additionalProperties": self._schema(atom.additional),
            }
        counted = "Items" if isinstance(atom, Array) else "Properties"
        schema |= {f"min{counted}": atom.min_size} if atom.min_size else {}
        return schema | ({f"max{counted}": atom.max_size} if atom.max_size < math.inf else {})
