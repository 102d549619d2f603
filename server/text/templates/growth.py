"""The filters, methods and operators that a chat template may use, and how large their results can be.

Most give a result of about the size of their arguments, which can be counted afterwards. For the rest, a
bound is worked out first. A few of Jinja's, for laying out HTML, are left out.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from jinja2.exceptions import SecurityError

from .allowance import MAX_INPUT, MAX_INTEGER_BITS, size_of

Bound = Callable[..., int]  # takes the arguments of what it bounds, by the same names

_PERCENT_FIELD = re.compile(r"%(?:\([^()]*\))?([-+ #\d.*(]*)")
_BRACE_FIELD = re.compile(r"\{[^{}:]*(?::([^}]*))?")


def _size(value: object) -> int:
    return size_of(value, MAX_INPUT)


def _width(text: object, width: object = 0, *_: object, **__: object) -> int:
    return width if isinstance(width, int) else 0


def _replaced(s: object, old: object, new: object, count: object = None) -> int:
    return str(s).count(str(old)) * len(str(new))


def _indented(s: object, width: object = 4, *_: object, **__: object) -> int:
    return (len(str(s).splitlines()) + 1) * (width if isinstance(width, int) else len(str(width)))


def _joined(value: Any, d: object = "", attribute: object = None) -> int:
    return len(value) * len(str(d)) if hasattr(value, "__len__") else 0


def _searched(value: object, chars: object = None, *_: object, **named: object) -> int:
    """These can compare each character of one text with each of another. 64 comparisons count as 1."""
    return len(str(value)) * len(str(chars or named.get("sep", ""))) // 64


def _summed(iterable: Any, attribute: object = None, start: object = 0) -> int:
    """A sum of lists copies all that it has so far for each item, which is counted like those comparisons."""
    return len(iterable) * _size(iterable) // 64 if isinstance(start, list | tuple) else 0


def _rounded(value: object, precision: object = 0, method: object = None) -> int:
    return _power(10, abs(precision) if isinstance(precision, int) else 0)


def _formatted(field: re.Pattern[str], text: str, values: object) -> int:
    """Each field may print all the values, and pad them."""
    layouts = field.findall(text)
    if any(mark in layout for layout in layouts for mark in "*{("):
        raise SecurityError("it formats with a width that is not written in the format")
    widths = (int(digits[:20]) for layout in layouts for digits in re.findall(r"(?!0)\d+", layout))
    return len(layouts) * _size(values) + sum(widths)


def _percent(text: object, values: object) -> int:
    return _formatted(_PERCENT_FIELD, text, values) if isinstance(text, str) else 0


def _product(left: object, right: object) -> int:
    for sequence, count in ((left, right), (right, left)):
        if isinstance(sequence, str | list | tuple) and isinstance(count, int):
            return count * (len(sequence) if isinstance(sequence, str) else _size(sequence))
    return 0


def _power(base: object, exponent: object) -> int:
    whole = isinstance(base, int) and isinstance(exponent, int)
    if whole and (base.bit_length() - 1) * exponent > MAX_INTEGER_BITS:  # type: ignore[attr-defined]
        raise SecurityError(f"it makes a number of over {MAX_INTEGER_BITS} bits")
    return 0


OPERATORS: dict[str, Bound | None] = {"+": None, "-": None, "*": _product, "**": _power, "%": _percent}
FILTERS: dict[str, Bound | None] = {
    **dict.fromkeys(("abs", "attr", "capitalize", "count", "d", "default", "dictsort", "e", "escape")),
    **dict.fromkeys(("first", "float", "forceescape", "groupby", "int", "items", "last", "length", "list")),
    **dict.fromkeys(("lower", "map", "max", "min", "random", "reject", "rejectattr", "reverse", "safe")),
    **dict.fromkeys(("select", "selectattr", "sort", "string", "title", "tojson", "truncate", "unique")),
    **dict.fromkeys(("upper", "urlencode", "wordcount")),
    "center": _width,
    "format": lambda text, /, *values, **named: _percent(str(text), (values, named)),
    "indent": _indented,
    "join": _joined,
    "replace": _replaced,
    "round": _rounded,
    "sum": _summed,
    "trim": _searched,
}
TESTS: dict[str, Bound] = {  # the ones that apply `%` to whatever they are given
    name: lambda value, num=2: _percent(value, num) for name in ("divisibleby", "even", "odd")
}
METHODS: dict[str, Bound | None] = {  # of texts, numbers, lists and dictionaries
    **dict.fromkeys(("capitalize", "casefold", "copy", "count", "endswith", "find", "get", "index", "items")),
    **dict.fromkeys(("keys", "lower", "partition", "removeprefix", "removesuffix", "split", "splitlines")),
    **dict.fromkeys(("startswith", "swapcase", "title", "upper", "values")),
    **dict.fromkeys(name for name in (*dir(str), *dir(float)) if name.startswith("is")),
    **dict.fromkeys(("center", "ljust", "rjust", "zfill"), _width),
    **dict.fromkeys(("lstrip", "rfind", "rindex", "rpartition", "rsplit", "rstrip", "strip"), _searched),
    **dict.fromkeys(
        ("format", "format_map"),
        lambda text, /, *values, **named: _formatted(_BRACE_FIELD, text, (values, named)),
    ),
    "join": lambda separator, items: _joined(items, separator),
    "replace": _replaced,
}
