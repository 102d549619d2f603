"""Reads a JSON schema, of any draft from 4 on, as a Boolean formula whose atoms each describe one type."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any
from urllib.parse import unquote, urljoin

import msgspec

# The formats that llguidance enforces. Any other is an annotation, which is all that the standard makes it.
FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
UNSUPPORTED = ("contains", "unevaluatedItems", "unevaluatedProperties", "$dynamicRef", "$recursiveRef")


class Unenforceable(Exception):
    """A schema that no grammar can enforce. The message is for the client."""


@dataclass(frozen=True)
class AllOf:
    parts: tuple[Formula, ...]


@dataclass(frozen=True)
class AnyOf:
    parts: tuple[Formula, ...]


@dataclass(frozen=True)
class OneOf:
    parts: tuple[Formula, ...]


@dataclass(frozen=True)
class Not:
    part: Formula


@dataclass(frozen=True)
class PropertyNames:
    part: Formula


TRUE, FALSE = AllOf(()), AnyOf(())


@dataclass(frozen=True)
class Scalar:
    type: str
    values: tuple[Any, ...] | None = None  # all that it allows, if they can be listed
    keywords: tuple[tuple[str, Any], ...] = ()  # or else what bounds them, such as ("minimum", 3)


@dataclass(frozen=True)
class Array:
    type = "array"
    prefix: tuple[Formula, ...] = ()
    items: Formula = TRUE  # after the prefix
    min_size: int = 0
    max_size: float = math.inf
    unique: bool = False

    def item(self, index: int) -> Formula:
        return self.prefix[index] if index < len(self.prefix) else self.items


@dataclass(frozen=True, eq=False)
class Object:
    type = "object"
    properties: Mapping[str, Formula] = field(default_factory=dict)
    required: tuple[str, ...] = ()
    patterns: Mapping[str, Formula] = field(default_factory=dict)
    additional: Formula = TRUE
    min_size: int = 0
    max_size: float = math.inf


Atom = Scalar | Array | Object
ANY_OBJECT = Object()
NOT_OBJECTS = (
    Scalar("null", (None,)),
    Scalar("boolean", (True, False)),
    Scalar("number"),
    Scalar("string"),
    Array(),
)
ANYTHING: tuple[Atom, ...] = (*NOT_OBJECTS, ANY_OBJECT)

_Json = Any  # a subschema, which is checked when it is read. Typed, it would be copied and lose its identity.
_Count = Annotated[int, msgspec.Meta(ge=0)]


class _Keywords(msgspec.Struct, rename="camel"):
    ref: str | None = msgspec.field(name="$ref", default=None)
    type: str | list[str] | None = None
    const: Any = msgspec.UNSET
    enum: list[Any] | None = None
    all_of: list[_Json] = []
    any_of: list[_Json] | None = None
    one_of: list[_Json] | None = None
    not_: _Json = msgspec.field(name="not", default=False)
    if_: _Json = msgspec.field(name="if", default=None)
    then: _Json = True
    else_: _Json = msgspec.field(name="else", default=True)

    minimum: int | float | None = None
    maximum: int | float | None = None
    exclusive_minimum: bool | int | float = False  # draft 4 has a flag here, and later drafts the bound
    exclusive_maximum: bool | int | float = False
    multiple_of: int | float | None = None

    min_length: _Count = 0
    max_length: _Count | None = None
    pattern: str | None = None
    format: Any = None

    prefix_items: list[_Json] = []
    items: _Json = True  # or, before draft 2020-12, a list that is the prefix
    additional_items: _Json = True
    min_items: _Count = 0
    max_items: _Count | None = None
    unique_items: bool = False

    properties: dict[str, _Json] = {}
    required: list[str] = []
    pattern_properties: dict[str, _Json] = {}
    additional_properties: _Json = True
    property_names: _Json = True
    min_properties: _Count = 0
    max_properties: _Count | None = None
    dependencies: dict[str, _Json] = {}  # or lists of names
    dependent_required: dict[str, list[str]] = {}
    dependent_schemas: dict[str, _Json] = {}


def conjoin(*formulas: Formula) -> Formula:
    """Flattened and deduplicated, so that a recursive schema leads to finitely many formulas."""
    flat = (part for each in formulas for part in (each.parts if isinstance(each, AllOf) else [each]))
    parts = tuple(dict.fromkeys(flat))
    return FALSE if FALSE in parts else parts[0] if len(parts) == 1 else AllOf(parts)


class SchemaDocument:
    """A `$ref` reaches only what is in it. Nothing is ever fetched."""

    def __init__(self, schema: dict[str, Any]) -> None:
        draft = re.search(r"draft-0([467])", str(schema.get("$schema")))
        self.ref_stands_alone = bool(draft)  # up to draft 7, the siblings of a `$ref` are ignored
        self._id_keyword = "id" if draft and draft[1] == "4" else "$id"
        self._bases: dict[int, str] = {}  # the URI that each subschema's references are relative to
        self._named: dict[tuple[str, str], _Json] = {("", ""): schema}  # by URI and anchor
        self._parsed: dict[int, Subschema] = {}
        self._index(schema, "")
        self.root = self.subschema(schema)

    def subschema(self, schema: _Json) -> Formula:
        if isinstance(schema, bool) or schema == {}:
            return FALSE if schema is False else TRUE
        return self._parsed.setdefault(id(schema), Subschema(schema, self))

    def target(self, schema: _Json) -> Formula:
        uri, fragment = _resolve(self._bases[id(schema)], schema["$ref"])
        anchor, *pointer = fragment.split("/")
        try:
            found = self._named[uri, anchor]
            for step in pointer:
                key = step.replace("~1", "/").replace("~0", "~")
                found = found[int(key) if isinstance(found, list) else key]
        except (LookupError, TypeError, ValueError):
            raise Unenforceable(f"the `$ref` {schema['$ref']!r} points to nothing in this schema") from None
        return self.subschema(found)

    def _index(self, value: Any, base: str, is_data: bool = False) -> None:
        if isinstance(value, list):
            for each in value:
                self._index(each, base, is_data)
        elif isinstance(value, dict):
            name = value.get(self._id_keyword)
            if isinstance(name, str) and not is_data and not (self.ref_stands_alone and "$ref" in value):
                base, anchor = _resolve(base, name)
                self._named.setdefault((base, anchor), value)
            if isinstance(value.get("$anchor"), str) and not is_data:
                self._named.setdefault((base, value["$anchor"]), value)
            self._bases[id(value)] = base
            for key, each in value.items():
                self._index(each, base, is_data or key in ("const", "enum", "default", "examples"))


def _resolve(base: str, reference: str) -> tuple[str, str]:
    """The URI and the fragment."""
    uri, _, fragment = reference.partition("#")
    try:
        return urljoin(base, uri), unquote(fragment)
    except ValueError:
        raise Unenforceable(f"it is not a valid schema: {reference!r} is not a URI") from None


@dataclass(eq=False)
class Subschema:
    """Parsed lazily, since it may refer to itself."""

    _schema: _Json
    _document: SchemaDocument

    @cached_property
    def formula(self) -> Formula:
        schema = self._schema
        if not isinstance(schema, dict):
            raise Unenforceable(
                f"it is not a valid schema: {schema!r:.100} is neither an object nor a boolean"
            )
        if "$ref" in schema and self._document.ref_stands_alone:
            schema = {"$ref": schema["$ref"]}
        try:
            keywords = msgspec.convert(schema, _Keywords)
        except msgspec.ValidationError as error:
            raise Unenforceable(f"it is not a valid schema: {error}") from None
        for name in UNSUPPORTED:
            if name in schema:
                raise Unenforceable(f"`{name}` is not supported; leave it out, and check the answer for it")
        return conjoin(*self._assertions(keywords), *self._conditions(keywords))

    def _assertions(self, keywords: _Keywords) -> Iterator[Formula]:
        if (atoms := self._atoms(keywords)) != ANYTHING:
            yield AnyOf(atoms)
        if keywords.const is not msgspec.UNSET:
            yield _enum([keywords.const])
        if keywords.enum is not None:
            yield _enum(keywords.enum)
        if keywords.ref is not None:
            yield self._document.target(self._schema)
        yield from map(self._child, keywords.all_of)
        if keywords.any_of is not None:
            yield AnyOf(tuple(map(self._child, keywords.any_of)))
        if keywords.property_names is not True:
            yield PropertyNames(self._child(keywords.property_names))

    def _conditions(self, keywords: _Keywords) -> Iterator[Formula]:
        """The keywords that negate. They come last, when the assertions have narrowed what is negated."""
        if keywords.one_of is not None:
            yield OneOf(tuple(map(self._child, keywords.one_of)))
        if keywords.not_ is not False:
            yield Not(self._child(keywords.not_))
        if keywords.if_ is not None:
            condition, then, otherwise = map(self._child, (keywords.if_, keywords.then, keywords.else_))
            yield AnyOf((conjoin(condition, then), conjoin(otherwise, Not(condition))))
        for group in (keywords.dependencies, keywords.dependent_required, keywords.dependent_schemas):
            for name, needed in group.items():
                listed = isinstance(needed, list) and all(isinstance(each, str) for each in needed)
                then = Object(required=tuple(needed)) if listed else self._child(needed)
                yield AnyOf((*NOT_OBJECTS, Object({name: FALSE}), conjoin(Object(required=(name,)), then)))

    def _atoms(self, keywords: _Keywords) -> tuple[Atom, ...]:
        number = tuple(_number_keywords(keywords))
        atoms: dict[str, Atom] = {
            "null": ANYTHING[0],
            "boolean": ANYTHING[1],
            "number": Scalar("number", None, number),
            "string": Scalar("string", None, tuple(_string_keywords(keywords))),
            "array": self._array(keywords),
            "object": self._object(keywords),
        }
        if keywords.type is None:
            return tuple(atoms.values())
        atoms["integer"] = Scalar("number", None, (("type", "integer"), *number))
        names = [keywords.type] if isinstance(keywords.type, str) else keywords.type
        try:
            return tuple(atoms[name] for name in names)
        except KeyError as error:
            raise Unenforceable(f"Invalid type: {error.args[0]}") from None

    def _array(self, keywords: _Keywords) -> Array:
        prefix, items = keywords.prefix_items, keywords.items
        if isinstance(items, list):
            prefix, items = items, keywords.additional_items
        counts = keywords.min_items, _upper_bound(keywords.max_items)
        return Array(tuple(map(self._child, prefix)), self._child(items), *counts, keywords.unique_items)

    def _object(self, keywords: _Keywords) -> Object:
        atom = Object(
            {name: self._child(schema) for name, schema in keywords.properties.items()},
            tuple(dict.fromkeys(keywords.required)),
            {pattern: self._child(schema) for pattern, schema in keywords.pattern_properties.items()},
            self._child(keywords.additional_properties),
            keywords.min_properties,
            _upper_bound(keywords.max_properties),
        )
        return ANY_OBJECT if vars(atom) == vars(ANY_OBJECT) else atom

    def _child(self, schema: _Json) -> Formula:
        return self._document.subschema(schema)


Formula = AllOf | AnyOf | OneOf | Not | PropertyNames | Subschema | Atom


def _upper_bound(count: int | None) -> float:
    return math.inf if count is None else count


def _number_keywords(keywords: _Keywords) -> Iterator[tuple[str, Any]]:
    for name, bound, exclusive in [
        ("Minimum", keywords.minimum, keywords.exclusive_minimum),
        ("Maximum", keywords.maximum, keywords.exclusive_maximum),
    ]:
        if bound is not None:
            yield f"exclusive{name}" if exclusive is True else name.lower(), bound
        if not isinstance(exclusive, bool):
            yield f"exclusive{name}", exclusive
    if keywords.multiple_of is not None:
        yield "multipleOf", keywords.multiple_of


def _string_keywords(keywords: _Keywords) -> Iterator[tuple[str, Any]]:
    if keywords.min_length:
        yield "minLength", keywords.min_length
    if keywords.max_length is not None:
        yield "maxLength", keywords.max_length
    if keywords.pattern is not None:
        yield "pattern", keywords.pattern
    if keywords.format in FORMATS:
        yield "format", keywords.format


def _enum(values: list[Any]) -> Formula:
    scalars: dict[str, dict[Any, None]] = {}
    atoms: list[Atom] = []
    for value in values:
        if isinstance(value, list):
            atoms.append(Array(tuple(_enum([item]) for item in value), FALSE, len(value), len(value)))
        elif isinstance(value, dict):
            properties = {name: _enum([item]) for name, item in value.items()}
            atoms.append(Object(properties, tuple(value), additional=FALSE))
        else:
            kind = {type(None): "null", bool: "boolean", str: "string"}.get(type(value), "number")
            scalars.setdefault(kind, {})[value] = None
    return AnyOf((*(Scalar(kind, tuple(listed)) for kind, listed in scalars.items()), *atoms))
