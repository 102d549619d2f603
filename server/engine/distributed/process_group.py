"""How the ranks agree during start-up, which every one of them runs in full."""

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
    """The first thing that a rank is told."""

    options: EngineOptions  # with the folder and the cards as its own machine has them
    rank: int
    host: str  # where the other ranks can reach it


@dataclass(frozen=True, slots=True)
class Share:
    value: Any
    tries_link: bool = False  # whether all that follows, up to the next share, is a trial of the collective


@dataclass(frozen=True, slots=True)
class ProcessGroup:
    """The default is a rank on its own."""

    rank: int = 0
    size: int = 1
    meet: Callable[[Share], list[Any]] = lambda share: [share.value]
    host: str = LOOPBACK

    def share(self, value: T) -> list[T]:
        """Wait for the others, and return what each rank gave."""
        return self.meet(Share(value))

    def all(self, flag: bool) -> bool:
        return all(self.share(flag))

    def share_for_trial(self, value: T) -> list[T]:
        """As `share`, and a hang or a failure from here to the next share is put down to the link."""
        return self.meet(Share(value, tries_link=True))

    @contextmanager
    def link_trial(self) -> Iterator[None]:
        self.share_for_trial(None)
        yield
        self.share(None)
