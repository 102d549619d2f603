"""Each result goes to the terminal and to the files at once, so an interrupted run loses nothing."""

from __future__ import annotations

import textwrap
from collections import Counter, defaultdict
from pathlib import Path
from typing import Literal

import click
import msgspec

from ... import NybbleError

Status = Literal["pass", "fail", "skip"]
KEPT = ("batches.png", "kernels.png", "ptx-cuda.npz", "ptx-emulator.npz")  # written by the stages


class CheckList(msgspec.Struct, frozen=True):
    """A worker's first message, once the device is open."""

    machine: dict[str, str]  # the GPU, and the versions of its software
    checks: list[str]


class Outcome(msgspec.Struct, frozen=True):
    """A worker's message after each check. In place of a `CheckList`, it says why there is none."""

    status: Status
    detail: str
    last: bool = False  # the device may be unusable, so this worker runs no more checks


class Results:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.log = folder / "workers.log"
        self._text, self._json = folder / "report.txt", folder / "results.jsonl"
        self._machine: dict[str, str] = {}
        self._counts: defaultdict[str, Counter[Status]] = defaultdict(Counter)  # by stage
        self.failed: list[str] = []  # the checks, by name
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._refuse_to_overwrite()
            for path in (self.log, self._text, self._json):
                path.write_bytes(b"")
        except OSError as error:
            raise NybbleError(f"cannot write to {folder} ({error.strerror}): give another --out") from None

    def _refuse_to_overwrite(self) -> None:
        """Only an earlier run's files may be overwritten. Every run leaves these three."""
        always = (self.log, self._text, self._json)
        ours = [path for path in (*always, *(self.folder / name for name in KEPT)) if path.exists()]
        if ours and not all(path.exists() for path in always):
            raise NybbleError(f"{ours[0]} is not an earlier check's, and would be lost: give another --out")

    def describe(self, machine: dict[str, str]) -> None:
        if machine != self._machine:
            self._machine = machine
            _append(self._json, msgspec.json.encode({"machine": machine}).decode())
            self._print("".join(f"{name:<7} {value}\n" for name, value in machine.items()))

    def add(self, stage: str, check: str, outcome: Outcome, seconds: float) -> None:
        status, detail, name = outcome.status, outcome.detail, f"{stage}: {check}"
        self._counts[stage][status] += 1
        if status == "fail":
            self.failed.append(name)
        row = {"stage": stage, "check": check, "status": status, "seconds": round(seconds, 2)}
        _append(self._json, msgspec.json.encode(row | {"detail": detail}).decode())
        _append(self.log, f"---- end of {name}")
        shown = "\n" + textwrap.indent(detail, " " * 14) if "\n" in detail else f": {detail}"
        self._print(f"{status.replace('fail', 'FAIL')} {seconds:5.1f} s  {name}{shown}")

    def summarize(self, seconds: float) -> None:
        lines = [f"{stage:<10} {_totals(counts)}" for stage, counts in self._counts.items()]
        lines += [f"FAIL       {name}" for name in self.failed]
        totals = _totals(sum(self._counts.values(), Counter()))
        self._print(
            "\n".join(["", *lines, f"\n{totals}, in {seconds:.0f} s. The results are in {self.folder}"])
        )

    def _print(self, text: str) -> None:
        _append(self._text, text)
        click.echo(text)


def _totals(counts: Counter[Status]) -> str:
    return f"{counts['pass']} passed, {counts['fail']} failed, {counts['skip']} skipped"


def _append(path: Path, line: str) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write(f"{line}\n")
