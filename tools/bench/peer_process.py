"""Runs the scripts of peers/, which time other libraries, in a process of their own."""

from __future__ import annotations

import shutil
import subprocess
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import msgspec

from ... import NybbleError
from ...gpu.backend import Backend
from . import timing

SCRIPTS = Path(__file__).with_name("peers")
ABSENT = "No peers: this Python has no torch. --peer-python names one that has."

PeerCase = dict[str, Any]  # the name of the `peer`, and the arguments of its function in the script


class _Line(msgspec.Struct):
    """The first has the versions. Then there is one for each case, in order."""

    versions: str | None = None
    seconds: float | None = None
    error: str | None = None


def find_python(name: str) -> str:
    if found := shutil.which(Path(name).expanduser()):
        return str(found)
    raise NybbleError(f"--peer-python is {name!r}, which is not a program: try VENV/bin/python")


class Peers:
    """A peer that fails, or fails its own check, has no time. `notes` then says why."""

    def __init__(self, backend: Backend, *, wanted: bool, python: str | None) -> None:
        self.notes: list[str] = []
        self.on_gpu, self._cold_bytes = timing.is_gpu(backend), timing.cold_bytes(backend)
        self._python = None
        if wanted and python:
            self._python = find_python(python)
        elif wanted and find_spec("torch"):
            self._python = sys.executable
        elif wanted:
            self.notes.append(ABSENT)

    def titles(self) -> dict[str, str]:
        return {
            "dense": "cuBLAS fp16" if self.on_gpu else "torch fp32",
            "int4": "torch int4",
            "int8": "cuBLAS int8" if self.on_gpu else "torch int8",
            "attention": "torch fused",
            "transformers": "transformers",
        }

    def seconds(self, script: str, cases: Sequence[PeerCase]) -> list[float | None]:
        if self._python is None or not cases:
            return [None] * len(cases)
        lines, exit_reason = self._run(self._python, script, cases)
        if lines:
            self.notes.append(f"Peers: {lines[0].versions}, on the {'GPU' if self.on_gpu else 'CPU'}.")
        results = [*lines[1:], *[_Line(error=exit_reason)] * len(cases)][: len(cases)]
        for case, result in zip(cases, results, strict=True):
            if result.error:
                self.notes.append(f"{self.titles()[case['peer']]} has no time: {result.error}")
        self.notes[:] = dict.fromkeys(self.notes)  # many cases may fail alike
        return [result.seconds for result in results]

    def _run(self, python: str, script: str, cases: Sequence[PeerCase]) -> tuple[list[_Line], str]:
        """What the script reported, and why it would have reported no more."""
        job = {
            "device": "cuda" if self.on_gpu else "cpu",
            "replays": timing.REPLAYS,
            "graph_launches": timing.GRAPH_LAUNCHES,
            "cold_bytes": self._cold_bytes,
            "cases": cases,
        }
        # -E, because the packages on our PYTHONPATH need not suit the other Python.
        command = [python, "-E", str(SCRIPTS / script)]
        try:
            run = subprocess.run(command, input=msgspec.json.encode(job), capture_output=True, check=False)
            lines = msgspec.json.Decoder(_Line).decode_lines(run.stdout)
        except (OSError, msgspec.DecodeError) as error:
            raise NybbleError(
                f"{python} cannot run the peers ({error}): give another --peer-python"
            ) from None
        last_line = run.stderr.decode(errors="replace").strip().rpartition("\n")[2][:300]
        return lines, f"{python} ended with status {run.returncode}. {last_line}".strip()
