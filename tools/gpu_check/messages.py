"""What a worker tells the supervisor, a line of JSON at a time."""

from __future__ import annotations

from typing import Literal

import msgspec

Status = Literal["pass", "fail", "skip"]


class CheckList(msgspec.Struct, frozen=True, tag=True):
    """The first message, once the device is open."""

    machine: dict[str, str]  # the card, and the versions of all that drives it
    checks: list[str]


class Outcome(msgspec.Struct, frozen=True, tag=True):
    """Of the next check in the plan. In place of a plan, why there is none."""

    status: Status
    detail: str
    last: bool = False  # the device may be spoiled, so this worker runs no more
