"""Finds out whether a grammar compiles, before the engine is given it.

llguidance overflows its stack on a long chain of `$ref`, and works for minutes on some short patterns.
A thread could survive neither, so the trial is made in a process of its own, started at the first need.

There are two queues, as in a multilevel feedback scheduler. Every grammar gets a short trial, and the few
that outlast it start again in the other queue. So a slow grammar costs a quick one only a short trial.
"""

from __future__ import annotations

import asyncio
import hashlib
import subprocess
import sys
import threading
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import msgspec

from ...limits import SILENCE_SECONDS
from ...turns import Turns
from .lark import Constraint, Grammar

MAX_GRAMMAR_CHARACTERS = 256 << 10
SHORT_TRIAL_SECONDS, TRIAL_SECONDS = 0.1, 2.0  # of CPU time
REMEMBERED_GRAMMARS = 4096
REMEMBERED_CHARACTERS = 16 << 20  # of rewritten schemas


class GrammarRefused(Exception):
    def __init__(self, reason: str, constraint: Constraint | None = None) -> None:
        super().__init__(reason)
        self.constraint = constraint  # the one at fault, if that is known


class CompileResult(msgspec.Struct, frozen=True):
    """Constraints are named by their index."""

    rewritten: dict[int, str] = {}  # the expressions to use in their place
    fault: str | None = None
    culprit: int | None = None
    needs_more_than: float | None = None  # the seconds that ran out, if that is the fault

    def stands_for(self, seconds: float) -> bool:
        """Whether a trial of so many seconds would end the same way."""
        return self.needs_more_than is None or self.needs_more_than >= seconds


class GrammarChecker:
    def __init__(self) -> None:
        self._queues = [_Queue(SHORT_TRIAL_SECONDS), _Queue(TRIAL_SECONDS)]
        self._verdicts = _Verdicts()

    async def check(self, grammar: Grammar, caller: bytes = b"", scope: bytes = b"") -> Grammar:
        """The grammar for the engine. Callers take turns, and a verdict is remembered within its scope."""
        if len(grammar.text) > MAX_GRAMMAR_CHARACTERS:
            raise GrammarRefused(
                f"it is too large: {len(grammar.text)} characters, and the limit is {MAX_GRAMMAR_CHARACTERS}"
            )
        digest = hashlib.sha256(hashlib.sha256(scope).digest() + grammar.text.encode()).digest()
        # Sizes take turns too, within a factor of 16, since clients that have no key are all one caller.
        turn = caller + bytes([len(grammar.text).bit_length() // 4])
        verdict = self._verdicts.get(digest)
        for queue in self._queues:
            if not (verdict and verdict.stands_for(queue.seconds)):
                async with queue.turns.take(turn):
                    verdict = await self._wait_for(queue, grammar, digest)
        if verdict and verdict.fault:
            culprit = None if verdict.culprit is None else grammar.constraints[verdict.culprit]
            raise GrammarRefused(verdict.fault, culprit)
        return grammar.with_expressions(verdict.rewritten) if verdict else grammar

    def close(self) -> None:
        """Call it once the engine has gone: grammars that wait are let through, to be told so."""
        for queue in self._queues:
            queue.close()

    async def _wait_for(self, queue: _Queue, grammar: Grammar, digest: bytes) -> CompileResult | None:
        def run() -> CompileResult | None:
            verdict = self._verdicts.get(digest)  # it may have waited behind its twin
            if not (verdict and verdict.stands_for(queue.seconds)) and (verdict := queue.trial(grammar)):
                self._verdicts.put(digest, verdict)  # here, so that it is kept even if the client has gone
            return verdict

        return None if queue.closed else await asyncio.get_running_loop().run_in_executor(queue.thread, run)


class _Verdicts:
    """The most recently used, refusals too: agents send the same tools every turn, and clients retry."""

    def __init__(self) -> None:
        self._kept: OrderedDict[bytes, CompileResult] = OrderedDict()
        self._characters = 0
        self._lock = threading.Lock()

    def get(self, digest: bytes) -> CompileResult | None:
        with self._lock:
            if digest in self._kept:
                self._kept.move_to_end(digest)
            return self._kept.get(digest)

    def put(self, digest: bytes, verdict: CompileResult) -> None:
        with self._lock:
            self._characters += _characters(verdict) - _characters(self._kept.pop(digest, CompileResult()))
            self._kept[digest] = verdict
            while len(self._kept) > REMEMBERED_GRAMMARS or self._characters > REMEMBERED_CHARACTERS:
                self._characters -= _characters(self._kept.popitem(last=False)[1])


def _characters(verdict: CompileResult) -> int:
    return sum(map(len, verdict.rewritten.values()))


class _Queue:
    """One trial at a time, of at most so many seconds, by a thread that talks to a process."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.turns = Turns(1)
        self.thread = ThreadPoolExecutor(1, "grammar")
        self.closed = False
        self._process: subprocess.Popen[bytes] | None = None

    def trial(self, grammar: Grammar) -> CompileResult | None:
        """None once it is closed."""
        question = msgspec.json.encode([each.expression for each in grammar.constraints])
        for _ in range(2):  # a process that was killed or frozen from outside says nothing of the grammar
            if self.closed:
                return None
            process = self._running_process()
            if (line := _ask(process, question)).endswith(b"\n"):
                return msgspec.json.decode(line, type=CompileResult)
            status = process.wait()
        raise RuntimeError(f"the process that tries grammars exited with status {status}")

    def close(self) -> None:
        self.closed = True
        if process := self._process:
            process.kill()
        self.thread.shutdown()
        self._end_process()

    def _running_process(self) -> subprocess.Popen[bytes]:
        if self._process is None or self._process.poll() is not None:
            self._end_process()
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.trial", str(self.seconds)],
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
    """A line in answer, or less if the process has ended. One that stays silent is killed."""
    assert process.stdin and process.stdout
    unsent, line = question + b"\n", b"\n"
    while line == b"\n":  # an empty one says that it is still at work
        deadline = threading.Timer(SILENCE_SECONDS, process.kill)
        deadline.start()
        try:
            process.stdin.write(unsent)
            process.stdin.flush()
            unsent, line = b"", process.stdout.readline()
        except BrokenPipeError:
            return b""
        finally:
            deadline.cancel()
    return line
