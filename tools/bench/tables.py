"""Figures as text."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import msgspec


def figure(value: float) -> str:
    """At least three significant digits."""
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:#.3g}"


def columns(rows: Sequence[Mapping[str, str]], *, left: int = 1) -> str:
    """A table whose headings are the rows' keys. The first `left` columns are text, and the rest figures."""
    headings = dict.fromkeys(heading for row in rows for heading in row)
    cells = [[heading, *(row.get(heading, "-") for row in rows)] for heading in headings]
    padded = [
        [(cell.ljust if index < left else cell.rjust)(max(map(len, column))) for cell in column]
        for index, column in enumerate(cells)
    ]
    return "\n".join("  ".join(line).rstrip() for line in zip(*padded, strict=True))


def json_text(value: object) -> str:
    return msgspec.json.format(msgspec.json.encode(value).decode())
