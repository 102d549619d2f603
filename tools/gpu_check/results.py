"""Each result goes to the terminal and to the files at once, so that a run cut short has lost nothing."""

from __future__ import annotations

import textwrap
from collections import Counter
from pathlib import Path

import click
import msgspec

from ... import NybbleError
from .messages import Outcome, Status

LABELS: dict[Status, str] = {"pass": "pass", "fail": "FAIL", "skip": "skip"}
KEPT = ("batches.png", "kernels.png", "ptx-cuda.npz", "ptx-emulator.npz")  # what the stages add


class CheckResult(msgspec.Struct, frozen=True):
    stage: str
    check: str
    status: Status
    seconds: float
    detail: str


class Results:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.log = folder / "workers.log"
        self._text, self._json = folder / "report.txt", folder / "results.jsonl"
        self._machine: dict[str, str] = {}
        self._results: list[CheckResult] = []
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._refuse_to_overwrite()
            for path in (self.log, self._text, self._json):
                path.write_bytes(b"")
        except OSError as error:
            raise NybbleError(f"cannot write to {folder} ({error.strerror}): give another --out") from None

    def _refuse_to_overwrite(self) -> None:
        """Anything but an earlier run's files, of which these three are always there."""
        always = (self.log, self._text, self._json)
        ours = [path for path in (*always, *(self.folder / name for name in KEPT)) if path.exists()]
        if ours and not all(path.exists() for path in always):
            raise NybbleError(f"{ours[0]} is not an earlier check's, and would be lost: give another --out")

    @property
    def failed(self) -> bool:
        return any(result.status == "fail" for result in self._results)

    def describe(self, machine: dict[str, str]) -> None:
        if machine != self._machine:
            self._machine = machine
            _append(self._json, msgspec.json.encode({"machine": machine}).decode())
            self._say("".join(f"{name:<7} {value}\n" for name, value in machine.items()))

    def add(self, stage: str, check: str, outcome: Outcome, seconds: float) -> None:
        result = CheckResult(stage, check, outcome.status, round(seconds, 2), outcome.detail)
        self._results.append(result)
        _append(self._json, msgspec.json.encode(result).decode())
        heading = f"{LABELS[result.status]} {seconds:5.1f} s  {stage}: {check}"
        _append(self.log, f"---- end of {stage}: {check}")
        if "\n" in result.detail:
            self._say(f"{heading}\n{textwrap.indent(result.detail, ' ' * 14)}")
        else:
            self._say(f"{heading}: {result.detail}")

    def summarize(self, seconds: float) -> None:
        lines = [""]
        for stage in dict.fromkeys(result.stage for result in self._results):
            lines.append(f"{stage:<10} {_estimator([each for each in self._results if each.stage == stage])}")
        lines += [f"FAIL       {each.stage}: {each.check}" for each in self._results if each.status == "fail"]
        lines.append(f"\n{_estimator(self._results)}, in {seconds:.0f} s. The results are in {self.folder}")
        self._say("\n".join(lines))

    def _say(self, text: str) -> None:
        _append(self._text, text)
        click.echo(text)


def _estimator(results: list[CheckResult]) -> str:
    counts = Counter(result.status for result in results)
    return f"{counts['pass']} passed, {counts['fail']} failed, {counts['skip']} skipped"


def _append(path: Path, line: str) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write(f"{line}\n")
