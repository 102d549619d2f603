"""Collectives on Python objects, by which the ranks agree during start-up. The engine relays them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from ....gpu.cpu.gate import LOOPBACK
from ..ipc.messages import EngineOptions

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class RankConfig:
    """The first message to a rank."""

    options: EngineOptions  # with the folder and the GPU numbers of its own machine
    rank: int
    host: str  # where the other ranks can reach it


@dataclass(frozen=True, slots=True)
class Contribution:
    """One rank's part of an all-gather."""

    value: Any
    tests_link: bool = False  # if so, a hang or a failure before the next all-gather is blamed on the link


@dataclass(frozen=True, slots=True)
class ProcessGroup:
    """The default is a single rank."""

    rank: int = 0
    size: int = 1
    all_gather: Callable[[Contribution], list[Any]] = lambda own: [own.value]
    host: str = LOOPBACK

    def share(self, value: T, *, tests_link: bool = False) -> list[T]:
        """All-gather: wait for the other ranks, and return each one's value."""
        return self.all_gather(Contribution(value, tests_link))

    def all(self, flag: bool) -> bool:
        return all(self.share(flag))

    @contextmanager
    def link_trial(self) -> Iterator[None]:
        self.share(None, tests_link=True)
        yield
        self.share(None)


ONE_RANK = ProcessGroup()
