"""Marks in a server's start-up, which `nybble bench start` asks for and times."""

from __future__ import annotations

import os

SWITCH = "NYBBLE_MILESTONES"
PREFIX = "start-up: "


def finished(phase: str) -> None:
    """One write, so that the lines of several processes do not mix."""
    if os.environ.get(SWITCH):
        os.write(2, f"{PREFIX}{phase}\n".encode())
