"""Converts a schema's formula to disjunctive normal form: a list of cases, each one atom, with no negation.

llguidance has unions and intersections, but no complement. `not`, `oneOf` and `if` need one, so it is taken
here, a level at a time: an object fails an atom if it lacks a required property, or if one property fails
that property's formula, which is negated only when its own cases are needed.

One complement has no atom: "some property, whatever its name, is invalid". Where a schema says nothing of
such properties, those values are left out, which is safe in a case to emit but not in a case to subtract. So
cases under-approximate the formula, allowing no value that it forbids, or with `upper` over-approximate it.
"""

from __future__ import annotations

from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import TypeVar

from .formula import (
    ANYTHING,
    FALSE,
    NOT_OBJECTS,
    TRUE,
    AllOf,
    AnyOf,
    Array,
    Atom,
    Formula,
    Not,
    Object,
    OneOf,
    PropertyNames,
    Scalar,
    Subschema,
    Unenforceable,
    conjoin,
)
from .scalars import Scalars, no_complement

MAX_CASES = 4096
_A = TypeVar("_A", Array, Object)


class Cases:
    def __init__(self, scalars: Scalars) -> None:
        self._scalars = scalars
        self._cache: dict[tuple[Formula, bool], Sequence[Atom]] = {}
        self._in_progress: set[tuple[Formula, bool]] = set()  # to detect a cycle

    def of(self, formula: Formula, upper: bool = False) -> Sequence[Atom]:
        if (key := (formula, upper)) not in self._cache:
            if key in self._in_progress:
                raise Unenforceable("a `$ref` in it leads back to itself")
            self._in_progress.add(key)
            try:
                self._cache[key] = self._restrict(ANYTHING, formula, upper)
            finally:
                self._in_progress.remove(key)
        return self._cache[key]

    def provably_empty(self, formula: Formula) -> bool:
        try:
            return not self.of(formula, upper=True)
        except Unenforceable:
            return False

    def property(self, atom: Object, name: str) -> Formula:
        """The formula that the atom applies to a property with this name."""
        matched = [
            formula for pattern, formula in atom.patterns.items() if self._scalars.matches(pattern, name)
        ]
        if name in atom.properties:
            return conjoin(atom.properties[name], *matched) if matched else atom.properties[name]
        return conjoin(*matched) if matched else atom.additional

    def _restrict(self, cases: Sequence[Atom], formula: Formula, upper: bool) -> Sequence[Atom]:
        """The part of the cases that satisfies the formula."""
        match formula:
            case Subschema():
                return self._restrict(cases, formula.formula, upper) if cases else cases
            case AllOf(parts):
                for part in parts:
                    cases = self._restrict(cases, part, upper)
                return cases
            case AnyOf(parts):
                return unique_cases(case for part in parts for case in self._restrict(cases, part, upper))
            case OneOf(parts):
                return unique_cases(self._exactly_one(cases, parts, upper))
            case Not(Not(part)):
                return self._restrict(cases, part, upper)
            case Not(part):
                return self._without(cases, part, upper)
            case PropertyNames(part):
                return self._restrict(cases, AnyOf((*NOT_OBJECTS, self._with_names(part, upper))), upper)
        return [common for case in cases if (common := self._intersect(case, formula))]

    def _exactly_one(self, cases: Sequence[Atom], branches: Sequence[Formula], upper: bool) -> Iterator[Atom]:
        for index, branch in enumerate(branches):
            kept = self._restrict(cases, branch, upper)
            for other in (*branches[:index], *branches[index + 1 :]):
                kept = self._without(kept, other, upper, sibling=True)
            yield from kept

    def _without(
        self, cases: Sequence[Atom], formula: Formula, upper: bool, sibling: bool = False
    ) -> Sequence[Atom]:
        """`sibling` says that the formula is another branch of a `oneOf`."""
        for atom in self.of(formula, not upper) if cases else ():
            cases = unique_cases(
                rest for case in cases for rest in self._subtract(case, atom, upper, sibling)
            )
        return cases

    def _with_names(self, names: Formula, upper: bool) -> Object:
        cases = self.of(conjoin(Scalar("string"), names), upper)
        strings = [case for case in cases if isinstance(case, Scalar)]
        if Scalar("string") in strings:
            return Object()
        listed = {name: TRUE for case in strings for name in case.values or ()}
        pattern = "|".join(f"(?:{self._scalars.pattern(case)})" for case in strings if case.values is None)
        return Object(listed, patterns={pattern: TRUE} if pattern else {}, additional=FALSE)

    def _intersect(self, a: Atom, b: Atom) -> Atom | None:
        """None if the intersection is empty."""
        if a.type != b.type:
            return None
        if b in ANYTHING:
            return a
        if isinstance(a, Scalar) and isinstance(b, Scalar):
            return self._scalars.intersect(a, b)
        if isinstance(a, Array) and isinstance(b, Array):
            prefix = tuple(conjoin(a.item(n), b.item(n)) for n in range(max(len(a.prefix), len(b.prefix))))
            items = conjoin(a.items, b.items)
            low, high = max(a.min_size, b.min_size), min(a.max_size, b.max_size)
            if low > high or any(map(self.provably_empty, (*prefix, items)[:low])):
                return None
            return Array(prefix, items, low, high, a.unique or b.unique)
        assert isinstance(a, Object) and isinstance(b, Object)
        return self._intersect_objects(a, b)

    def _intersect_objects(self, a: Object, b: Object) -> Object | None:
        def merged(name: str) -> Formula:
            return conjoin(self.property(a, name), self.property(b, name))

        required = tuple(dict.fromkeys(a.required + b.required))
        low, high = max(a.min_size, b.min_size), min(a.max_size, b.max_size)
        if max(low, len(required)) > high or any(self.provably_empty(merged(name)) for name in required):
            return None
        if a.patterns and b.patterns and a.patterns.keys() != b.patterns.keys():
            raise Unenforceable(
                "two sets of `patternProperties` or `propertyNames` apply to one object; merge them"
            )
        properties = {name: merged(name) for name in (*a.properties, *b.properties)}
        patterns = {
            pattern: conjoin(a.patterns.get(pattern, a.additional), b.patterns.get(pattern, b.additional))
            for pattern in (*a.patterns, *b.patterns)
        }
        if (additional := conjoin(a.additional, b.additional)) == FALSE:
            patterns = {pattern: formula for pattern, formula in patterns.items() if formula != FALSE}
        # A side with no patterns has added its `additional` to these, though its own names are exempt.
        for side in (side for side in (a, b) if not side.patterns):
            for name, pattern in product(side.properties, patterns):
                if self._scalars.matches(pattern, name) and not self._implies(merged(name), side.additional):
                    raise Unenforceable(
                        f"a pattern of `propertyNames` or `patternProperties` covers both {name!r} and the "
                        "`additionalProperties`, whose values differ; narrow the pattern, or leave it out"
                    )
        return Object(properties, required, patterns, additional, low, high)

    def _subtract(self, a: Atom, b: Atom, upper: bool, sibling: bool) -> Iterator[Atom]:
        """Cases for the values of `a` that fail `b`."""
        if not self._intersect(a, b):
            yield a
        elif isinstance(a, Scalar) and isinstance(b, Scalar):
            yield from self._scalars.subtract(a, b)
        elif isinstance(a, Array) and isinstance(b, Array):
            if array := (yield from self._split(a, self._array_tests(b, len(a.prefix)))):
                yield from self._other_items(array, b)
        elif isinstance(a, Object) and isinstance(b, Object):
            names = list({**a.properties, **b.properties})
            if sibling and not upper and not set(b.required) <= set(a.required):
                # It can lack what `b` requires, so it need not gain `b`'s properties just to violate them.
                known = {*a.properties, *a.required}
                names = [name for name in names if name in known or b.properties[name] == FALSE]
            if rest := (yield from self._split(a, self._object_tests(b, names, a))):
                yield from self._other_properties(rest, b, upper)

    def _split(self, a: _A, tests: Iterable[tuple[_A, _A]]) -> Generator[Atom, None, _A | None]:
        """Yields a case for each test that can be the first to fail, and returns what passes them all.

        A test is two atoms: one that fails it, and one that passes it.
        """
        for failed, passed in tests:
            if case := self._intersect(a, failed):
                yield case
                if not (a := self._intersect(a, passed)):  # type: ignore[assignment]
                    return None
        return a

    def _array_tests(self, b: Array, prefix: int) -> Iterator[tuple[Array, Array]]:
        yield from _count_tests(Array(), b)
        for n in range(max(prefix, len(b.prefix))):
            before = (TRUE,) * n
            yield Array((*before, Not(b.item(n))), min_size=n + 1), Array((*before, b.item(n)))

    def _object_tests(self, b: Object, names: Sequence[str], a: Object) -> Iterator[tuple[Object, Object]]:
        for name in b.required:
            yield Object({name: FALSE}), Object(required=(name,))
        yield from _count_tests(Object(), b)
        for name in names:
            formula = self.property(b, name)
            if not self._implies(self.property(a, name), formula):
                yield Object({name: Not(formula)}, (name,)), Object({name: formula})

    def _other_items(self, a: Array, b: Array) -> Iterator[Array]:
        """The arrays that fail `b` only by an item after the prefixes."""
        start = max(len(a.prefix), len(b.prefix))
        if b.unique and not a.unique and a.max_size > 1:
            raise no_complement("uniqueItems")
        if a.max_size > start and not self._implies(a.items, b.items):
            if not self.provably_empty(conjoin(a.items, b.items)):
                raise no_complement("items")
            yield replace(a, min_size=max(a.min_size, start + 1))

    def _other_properties(self, a: Object, b: Object, upper: bool) -> Iterator[Object]:
        """The objects that fail `b` only by a property that neither names."""
        ours, theirs = ([*each.patterns.values(), each.additional] for each in (a, b))
        pairs = list(product(ours, theirs))
        if a.patterns.keys() == b.patterns.keys():
            pairs = [(a.additional, b.additional)]
            pairs += ((a.patterns[key], b.patterns[key]) for key in a.patterns)
        if all(self._implies(*pair) for pair in pairs):
            return
        is_map = not a.required and all(formula == FALSE for formula in a.properties.values())
        if upper:
            yield a
        elif is_map and all(self.provably_empty(conjoin(*pair)) for pair in pairs):
            absent = dict.fromkeys(b.properties, FALSE)
            yield replace(a, properties={**a.properties, **absent}, min_size=max(a.min_size, 1))
        elif ours != [TRUE]:
            raise no_complement("additionalProperties")

    def _implies(self, a: Formula, b: Formula) -> bool:
        return conjoin(a, b) == a or self.provably_empty(conjoin(a, Not(b)))


def unique_cases(cases: Iterable[Atom]) -> tuple[Atom, ...]:
    """Deduplicated, and at most `MAX_CASES`."""
    distinct: dict[Atom, None] = {}
    for case in cases:
        distinct[case] = None
        if len(distinct) > MAX_CASES:
            raise Unenforceable(
                f"it is too complex: its conditions split a value into over {MAX_CASES} cases"
            )
    return tuple(distinct)


def _count_tests(free: _A, b: _A) -> Iterator[tuple[_A, _A]]:
    if b.min_size:
        yield replace(free, max_size=b.min_size - 1), replace(free, min_size=b.min_size)
    if b.max_size < free.max_size:
        yield replace(free, min_size=int(b.max_size) + 1), replace(free, max_size=b.max_size)
