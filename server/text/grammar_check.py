"""Finds out whether a grammar compiles, before the engine is given it.

llguidance overflows its stack on a long chain of `$ref`, and works for minutes on some short patterns.
A thread could survive neither, so the trial is made in a process of its own, started at the first need.
"""

from __future__ import annotations

import asyncio
import hashlib
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import msgspec

from ..limits import SILENCE_SECONDS
from .grammar import Constraint, Grammar

MAX_GRAMMAR_CHARACTERS = 256 << 10
TRIAL_SECONDS = 1.0
REMEMBERED_GRAMMARS = 4096


class GrammarRefused(Exception):
    def __init__(self, reason: str, constraint: Constraint | None = None) -> None:
        super().__init__(reason)
        self.constraint = constraint  # the one at fault, if that is known


class GrammarChecker:
    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1)  # one trial at a time, each seen through even if its client goes
        self._process: subprocess.Popen[bytes] | None = None
        self._closed = False
        self._sound: dict[bytes, None] = {}  # digests, oldest first: agents send the same tools every turn

    async def check(self, grammar: Grammar) -> None:
        if len(grammar.text) > MAX_GRAMMAR_CHARACTERS:
            raise GrammarRefused(
                f"it is too large: {len(grammar.text)} characters, and the limit is {MAX_GRAMMAR_CHARACTERS}"
            )
        digest = hashlib.sha256(grammar.text.encode()).digest()
        if digest not in self._sound and not self._closed:
            await asyncio.get_running_loop().run_in_executor(self._thread, self._try, grammar, digest)

    def close(self) -> None:
        """Call it once the engine has gone: grammars that wait are let through, to be told so."""
        self._closed = True
        if process := self._process:
            process.kill()
        self._thread.shutdown()
        self._end_process()

    def _try(self, grammar: Grammar, digest: bytes) -> None:
        for _ in range(2):  # a process that was killed or frozen from outside says nothing of the grammar
            if digest in self._sound or self._closed:  # it may have waited behind its twin
                return
            process = self._running_process()
            if line := _ask(process, msgspec.json.encode([each.expression for each in grammar.constraints])):
                break
            if (status := process.wait()) == -signal.SIGPROF:
                raise GrammarRefused(f"it is too complex: it takes over {TRIAL_SECONDS:g} s to compile")
            if status in (-signal.SIGSEGV, -signal.SIGBUS, -signal.SIGABRT):
                raise GrammarRefused("it is too complex: its references are nested too deeply")
        else:
            raise RuntimeError(f"the process that tries grammars exited with status {status}")
        if fault := msgspec.json.decode(line):
            raise GrammarRefused(fault[1], grammar.constraints[fault[0]])
        self._sound[digest] = None
        if len(self._sound) > REMEMBERED_GRAMMARS:
            del self._sound[next(iter(self._sound))]

    def _running_process(self) -> subprocess.Popen[bytes]:
        if self._process is None or self._process.poll() is not None:
            self._end_process()
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.grammar_trial", str(TRIAL_SECONDS)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                start_new_session=True,  # the terminal's Ctrl-C is for the front; this ends with its input
            )
        return self._process

    def _end_process(self) -> None:
        if self._process:
            with suppress(BrokenPipeError), self._process:
                self._process.kill()


def _ask(process: subprocess.Popen[bytes], question: bytes) -> bytes:
    """A line in answer, or nothing if the process has ended. One that stays silent is killed."""
    assert process.stdin and process.stdout
    deadline = threading.Timer(SILENCE_SECONDS, process.kill)
    deadline.start()
    try:
        process.stdin.write(question + b"\n")
        process.stdin.flush()
        return process.stdout.readline()
    except BrokenPipeError:
        return b""
    finally:
        deadline.cancel()
