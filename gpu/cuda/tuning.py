"""Which candidate each problem takes: a matmul's plan, say, or attention's kernel.

A launcher lists the candidates, its own best guess first. The tuner times them, and names the winners.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

Problem = TypeVar("Problem", bound=Hashable)
Candidate = TypeVar("Candidate")


class Tuning:
    """Problems and candidates are stored by their `str`, so no stale or damaged name can cause a bad launch.

    NYBBLE_WGMMA=1 makes a candidate with "wgmma" in its name the default, so that checks can run it untimed.
    """

    def __init__(self) -> None:
        self.winners: dict[str, str] = {}
        self.candidates: dict[Any, Sequence[Any]] = {}  # of each problem listed since `forget`
        self._chosen: dict[Any, Any] = {}
        self._asked: dict[Any, Sequence[Any]] | None = None
        self._forces_wgmma = forces_wgmma()

    def choose(
        self,
        problem: Problem,
        find: Callable[[Problem], Sequence[Candidate]],
        carry_over: Callable[[Problem], Candidate | None] = lambda _: None,
    ) -> Candidate:
        """For a problem that has no winner, `carry_over` may make one from that of a problem like it.

        Its own candidates are then not listed, since a step of a new size would wait for that.
        """
        if problem not in self._chosen:
            name = self.winners.get(str(problem))
            carried = None if name else carry_over(problem)
            self._chosen[problem] = carried or self._named_or_default(name, self.listed(problem, find))
        if self._asked is not None:
            self._asked[problem] = self.listed(problem, find)
        chosen: Candidate = self._chosen[problem]
        return chosen

    def listed(self, problem: Problem, find: Callable[[Problem], Sequence[Candidate]]) -> Sequence[Candidate]:
        if problem not in self.candidates:
            self.candidates[problem] = find(problem)
        return self.candidates[problem]

    def _named_or_default(self, name: str | None, found: Sequence[Candidate]) -> Candidate:
        named = [each for each in found if str(each) == name]
        forced = [each for each in found if self._forces_wgmma and is_wgmma(each)]
        return [*named, *forced, *found][0]

    @contextmanager
    def listening(self) -> Iterator[dict[Any, Sequence[Any]]]:
        """The problems that are asked within the block, with their candidates."""
        self._asked = {}
        try:
            yield self._asked
        finally:
            self._asked = None

    def prefer(self, problem: Hashable, candidate: object) -> None:
        """Use this one of the problem's candidates from now on."""
        self.winners[str(problem)] = str(candidate)
        self._chosen.pop(problem, None)

    def use(self, winners: dict[str, str]) -> None:
        self.winners = winners
        self._chosen.clear()

    def forget(self) -> None:
        """List the candidates anew, after they have changed."""
        self.candidates.clear()
        self._chosen.clear()


def forces_wgmma() -> bool:
    return os.environ.get("NYBBLE_WGMMA") == "1"


def is_wgmma(candidate: object) -> bool:
    return "wgmma" in str(candidate)


def kernel_of(candidate: object) -> str:
    """A candidate's name begins with its kernel's. What follows a comma says how that is launched."""
    return str(candidate).partition(",")[0]
