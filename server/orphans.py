"""Keeps a child process from outliving its parent."""

from __future__ import annotations

import ctypes
import signal
import sys

_PR_SET_PDEATHSIG = 1


def die_with_parent() -> None:
    """When the thread that started this process ends.

    A closed socket tells a child too, but only this ends one that is stopped, or stuck in a library.
    """
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
