"""Brings a schema's formula into disjunctive normal form: a list of cases, each one atom, with no negation.

llguidance has unions and intersections, but no complement. `not`, `oneOf` and `if` need one, so it is taken
here, a level at a time: an object misses an atom if it lacks a required property, or if one property misses
that property's formula, which is negated only when its own cases are asked for.

One complement has no atom: "some property, whatever its name, does not fit". Where a schema says nothing of
such properties, those values are left out, which is safe in a case to write but not in a case to subtract. So
cases come as a lower bound, which allows no value that the formula forbids, or as an `upper` one.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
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
    both,
)
from .scalars import Scalars, no_complement

MAX_CASES = 4096
_A = TypeVar("_A", Array, Object)


class Cases:
    def __init__(self, scalars: Scalars) -> None:
        self._scalars = scalars
        self._known: dict[tuple[Formula, bool], Sequence[Atom]] = {}
        self._open: set[tuple[Formula, bool]] = set()  # those that are being worked out

    def of(self, formula: Formula, upper: bool = False) -> Sequence[Atom]:
        if (key := (formula, upper)) not in self._known:
            if key in self._open:
                raise Unenforceable("a `$ref` in it leads back to itself")
            self._open.add(key)
            try:
                self._known[key] = self._restrict(ANYTHING, formula, upper)
            finally:
                self._open.remove(key)
        return self._known[key]

    def surely_empty(self, formula: Formula) -> bool:
        try:
            return not self.of(formula, upper=True)
        except Unenforceable:
            return False

    def property(self, atom: Object, name: str) -> Formula:
        """What the atom demands of a property with this name."""
        matched = [
            formula for pattern, formula in atom.patterns.items() if self._scalars.matches(pattern, name)
        ]
        if name in atom.properties:
            return both(atom.properties[name], *matched) if matched else atom.properties[name]
        return both(*matched) if matched else atom.additional

    def _restrict(self, cases: Sequence[Atom], formula: Formula, upper: bool) -> Sequence[Atom]:
        """The part of the cases that fits the formula."""
        match formula:
            case Subschema():
                return self._restrict(cases, formula.formula, upper) if cases else cases
            case AllOf(parts):
                for part in parts:
                    cases = self._restrict(cases, part, upper)
                return cases
            case AnyOf(parts):
                return limited(case for part in parts for case in self._restrict(cases, part, upper))
            case OneOf(parts):
                return limited(case for n in range(len(parts)) for case in self._only(cases, parts, n, upper))
            case Not(Not(part)):
                return self._restrict(cases, part, upper)
            case Not(part):
                return self._without(cases, part, upper)
            case PropertyNames(part):
                return self._restrict(cases, AnyOf((*NOT_OBJECTS, self._with_names(part, upper))), upper)
        return [met for case in cases if (met := self._intersect(case, formula))]

    def _only(
        self, cases: Sequence[Atom], branches: Sequence[Formula], index: int, upper: bool
    ) -> Sequence[Atom]:
        cases = self._restrict(cases, branches[index], upper)
        for other in (*branches[:index], *branches[index + 1 :]):
            cases = self._without(cases, other, upper, rival=True)
        return cases

    def _without(
        self, cases: Sequence[Atom], formula: Formula, upper: bool, rival: bool = False
    ) -> Sequence[Atom]:
        """`rival` says that the formula is another branch of a `oneOf`."""
        for taken in self.of(formula, not upper) if cases else ():
            cases = limited(rest for case in cases for rest in self._subtract(case, taken, upper, rival))
        return cases

    def _with_names(self, names: Formula, upper: bool) -> Object:
        strings = [case for case in self.of(both(Scalar("string"), names), upper) if isinstance(case, Scalar)]
        if Scalar("string") in strings:
            return Object()
        listed = {name: TRUE for case in strings for name in case.values or ()}
        pattern = "|".join(f"(?:{self._scalars.pattern(case)})" for case in strings if case.values is None)
        return Object(listed, patterns={pattern: TRUE} if pattern else {}, additional=FALSE)

    def _intersect(self, a: Atom, b: Atom) -> Atom | None:
        """None if no value fits both."""
        if a.type != b.type:
            return None
        if b in ANYTHING:
            return a
        if isinstance(a, Scalar) and isinstance(b, Scalar):
            return self._scalars.intersect(a, b)
        if isinstance(a, Array) and isinstance(b, Array):
            prefix = tuple(both(item(a, n), item(b, n)) for n in range(max(len(a.prefix), len(b.prefix))))
            array = Array(
                prefix,
                both(a.items, b.items),
                max(a.least, b.least),
                min(a.most, b.most),
                a.unique or b.unique,
            )
            needed = (*prefix, array.items)[: array.least]
            return None if array.least > array.most or any(map(self.surely_empty, needed)) else array
        assert isinstance(a, Object) and isinstance(b, Object)
        return self._intersect_objects(a, b)

    def _intersect_objects(self, a: Object, b: Object) -> Object | None:
        def demand(name: str) -> Formula:
            return both(self.property(a, name), self.property(b, name))

        required = tuple(dict.fromkeys(a.required + b.required))
        least, most = max(a.least, b.least), min(a.most, b.most)
        if max(least, len(required)) > most or any(self.surely_empty(demand(name)) for name in required):
            return None
        if a.patterns and b.patterns and a.patterns.keys() != b.patterns.keys():
            raise Unenforceable(
                "two sets of `patternProperties` or `propertyNames` apply to one object; merge them"
            )
        properties = {name: demand(name) for name in (*a.properties, *b.properties)}
        patterns = {
            pattern: both(a.patterns.get(pattern, a.additional), b.patterns.get(pattern, b.additional))
            for pattern in (*a.patterns, *b.patterns)
        }
        if (additional := both(a.additional, b.additional)) == FALSE:
            patterns = {pattern: formula for pattern, formula in patterns.items() if formula != FALSE}
        # The patterns have taken on the `additional` of a side that has none, which spared that side's names.
        for side in (side for side in (a, b) if not side.patterns):
            for name, pattern in product(side.properties, patterns):
                if self._scalars.matches(pattern, name) and not self._implies(demand(name), side.additional):
                    raise Unenforceable(
                        f"a pattern of `propertyNames` or `patternProperties` covers both {name!r} and the "
                        "`additionalProperties`, whose values differ; narrow the pattern, or leave it out"
                    )
        return Object(properties, required, patterns, additional, least, most)

    def _subtract(self, a: Atom, b: Atom, upper: bool, rival: bool) -> Iterator[Atom]:
        """Cases for the values of `a` that do not fit `b`."""
        if not self._intersect(a, b):
            yield a
        elif isinstance(a, Scalar) and isinstance(b, Scalar):
            yield from self._scalars.subtract(a, b)
        elif isinstance(a, Array) and isinstance(b, Array):
            yield from self._peel(
                a, self._array_tests(b, len(a.prefix)), lambda rest: self._other_items(rest, b)
            )
        elif isinstance(a, Object) and isinstance(b, Object):
            names = list({**a.properties, **b.properties})
            if rival and not upper and not set(b.required) <= set(a.required):
                # It can lack what `b` requires, so it need not take on `b`'s properties just to break them.
                known = {*a.properties, *a.required}
                names = [name for name in names if name in known or b.properties[name] == FALSE]
            tests = self._object_tests(b, names, a)
            yield from self._peel(a, tests, lambda rest: self._other_properties(rest, b, upper))

    def _peel(
        self, a: _A, tests: Iterable[tuple[_A, _A]], last: Callable[[_A], Iterable[_A]]
    ) -> Iterator[_A]:
        """Each test is two atoms, to fail and to pass it. A case fails one, having passed those before it."""
        rest = a
        for failed, passed in tests:
            if case := self._intersect(rest, failed):
                yield case  # type: ignore[misc]
                if not (rest := self._intersect(rest, passed)):  # type: ignore[assignment]
                    return
        yield from last(rest)

    def _array_tests(self, b: Array, prefix: int) -> Iterator[tuple[Array, Array]]:
        yield from _count_tests(Array(), b)
        for n in range(max(prefix, len(b.prefix))):
            before = (TRUE,) * n
            yield Array((*before, Not(item(b, n))), least=n + 1), Array((*before, item(b, n)))

    def _object_tests(self, b: Object, names: Sequence[str], a: Object) -> Iterator[tuple[Object, Object]]:
        for name in b.required:
            yield Object({name: FALSE}), Object(required=(name,))
        yield from _count_tests(Object(), b)
        for name in names:
            demand = self.property(b, name)
            if not self._implies(self.property(a, name), demand):
                yield Object({name: Not(demand)}, (name,)), Object({name: demand})

    def _other_items(self, a: Array, b: Array) -> Iterator[Array]:
        """The arrays that miss `b` only by an item after the prefixes."""
        start = max(len(a.prefix), len(b.prefix))
        if b.unique and not a.unique and a.most > 1:
            raise no_complement("uniqueItems")
        if a.most > start and not self._implies(a.items, b.items):
            if not self.surely_empty(both(a.items, b.items)):
                raise no_complement("items")
            yield replace(a, least=max(a.least, start + 1))

    def _other_properties(self, a: Object, b: Object, upper: bool) -> Iterator[Object]:
        """The objects that miss `b` only by a property that neither names."""
        ours, theirs = ([*each.patterns.values(), each.additional] for each in (a, b))
        pairs = list(product(ours, theirs))
        if a.patterns.keys() == b.patterns.keys():
            pairs = [
                (a.additional, b.additional),
                *((a.patterns[key], b.patterns[key]) for key in a.patterns),
            ]
        if all(self._implies(*pair) for pair in pairs):
            return
        if upper:
            yield a
        elif not a.required and all(self.surely_empty(both(*pair)) for pair in pairs) and self._is_map(a):
            absent = dict.fromkeys(b.properties, FALSE)
            yield replace(a, properties={**a.properties, **absent}, least=max(a.least, 1))
        elif ours != [TRUE]:
            raise no_complement("additionalProperties")

    def _is_map(self, atom: Object) -> bool:
        return all(formula == FALSE for formula in atom.properties.values())

    def _implies(self, a: Formula, b: Formula) -> bool:
        return both(a, b) == a or self.surely_empty(both(a, Not(b)))


def item(array: Array, index: int) -> Formula:
    return array.prefix[index] if index < len(array.prefix) else array.items


def limited(cases: Iterable[Atom]) -> list[Atom]:
    """Without repeats."""
    distinct: dict[Atom, None] = {}
    for case in cases:
        distinct[case] = None
        if len(distinct) > MAX_CASES:
            raise Unenforceable(
                f"it is too complex: its conditions split a value into over {MAX_CASES} cases"
            )
    return list(distinct)


def _count_tests(free: _A, b: _A) -> Iterator[tuple[_A, _A]]:
    if b.least:
        yield replace(free, most=b.least - 1), replace(free, least=b.least)
    if b.most < free.most:
        yield replace(free, least=int(b.most) + 1), replace(free, most=b.most)
