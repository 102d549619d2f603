"""Checks that a grammar compiles, before the engine is given it.

llguidance overflows its stack on a long chain of `$ref`, and runs for minutes on some short patterns.
A thread could survive neither, so a worker process compiles the grammar. It is started on first use.

There are two queues, as in a multilevel feedback scheduler. Every grammar gets a short time limit, and the
few that exceed it start again in the other queue. So a slow grammar delays a fast one only briefly.
"""

from __future__ import annotations

import asyncio
import hashlib
import math
import subprocess
import sys
import threading
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import msgspec

from ...fair_semaphore import FairSemaphore
from ...limits import SILENCE_SECONDS
from ...orphans import kill_group
from .lark import Constraint, Grammar

MAX_GRAMMAR_CHARACTERS = 256 << 10
SHORT_COMPILE_SECONDS, COMPILE_SECONDS = 0.1, 2.0  # of CPU time
MAX_CACHED_GRAMMARS = 4096
MAX_CACHED_CHARACTERS = 16 << 20  # of rewritten schemas


class GrammarRefused(Exception):
    def __init__(self, reason: str, constraint: Constraint | None = None) -> None:
        super().__init__(reason)
        self.constraint = constraint  # the one that failed, if that is known


class CompileResult(msgspec.Struct, frozen=True, omit_defaults=True):
    """Constraints are named by their index."""

    rewritten: dict[int, str] = {}  # the expressions to use in their place
    error: str | None = None
    failed_index: int | None = None
    timed_out_after: float = math.inf  # seconds. JSON has no infinity, so defaults are omitted.

    @property
    def characters(self) -> int:
        return sum(map(len, self.rewritten.values()))


class GrammarChecker:
    def __init__(self) -> None:
        self._queues = [_Queue(SHORT_COMPILE_SECONDS), _Queue(COMPILE_SECONDS)]
        self._cache = _ResultCache()

    async def check(self, grammar: Grammar, caller: bytes = b"", scope: bytes = b"") -> Grammar:
        """The grammar for the engine. Callers are served round-robin, and results are cached per scope."""
        if len(grammar.text) > MAX_GRAMMAR_CHARACTERS:
            raise GrammarRefused(
                f"it is too large: {len(grammar.text)} characters, and the limit is {MAX_GRAMMAR_CHARACTERS}"
            )
        digest = hashlib.sha256(hashlib.sha256(scope).digest() + grammar.text.encode()).digest()
        # So are size classes, a factor of 16 apart, since clients that have no key are all one caller.
        flow = caller + bytes([len(grammar.text).bit_length() // 4])
        for queue in self._queues:
            if not (result := self._cache.get(digest, queue.seconds)):
                async with queue.turns.acquire(flow):
                    result = await self._compile(queue, grammar, digest)
        if result and result.error:
            failed = None if result.failed_index is None else grammar.constraints[result.failed_index]
            raise GrammarRefused(result.error, failed)
        return grammar.with_expressions(result.rewritten) if result else grammar

    def close(self) -> None:
        """Call it once the engine has stopped: waiting grammars pass unchecked, and their requests fail."""
        for queue in self._queues:
            queue.close()

    async def _compile(self, queue: _Queue, grammar: Grammar, digest: bytes) -> CompileResult | None:
        def run() -> CompileResult | None:
            result = self._cache.get(digest, queue.seconds)  # the same grammar may have been ahead of it
            if not result and (result := queue.compile(grammar)):
                self._cache.put(digest, result)  # here, so that it is cached even if the client has gone
            return result

        return None if queue.closed else await asyncio.get_running_loop().run_in_executor(queue.thread, run)


class _ResultCache:
    """An LRU cache, of failures too: agents send the same tools every turn, and clients retry."""

    def __init__(self) -> None:
        self._results: OrderedDict[bytes, CompileResult] = OrderedDict()
        self._characters = 0
        self._lock = threading.Lock()

    def get(self, digest: bytes, seconds: float) -> CompileResult | None:
        """A timeout counts as a miss if the limit is now longer."""
        with self._lock:
            if result := self._results.get(digest):
                self._results.move_to_end(digest)
        return result if result and result.timed_out_after >= seconds else None

    def put(self, digest: bytes, result: CompileResult) -> None:
        with self._lock:
            self._characters += result.characters - self._results.pop(digest, CompileResult()).characters
            self._results[digest] = result
            while len(self._results) > MAX_CACHED_GRAMMARS or self._characters > MAX_CACHED_CHARACTERS:
                self._characters -= self._results.popitem(last=False)[1].characters


class _Queue:
    """Compiles one grammar at a time, within `seconds`, on a thread that talks to a worker process."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.turns = FairSemaphore(1)
        self.thread = ThreadPoolExecutor(1, "grammar")
        self.closed = False
        self._process: subprocess.Popen[bytes] | None = None

    def compile(self, grammar: Grammar) -> CompileResult | None:
        """None once it is closed."""
        request = msgspec.json.encode([each.expression for each in grammar.constraints])
        for _ in range(2):  # a process that was killed or frozen from outside says nothing of the grammar
            if self.closed:
                return None
            process = self._running_process()
            if (line := _ask(process, request)).endswith(b"\n"):
                return msgspec.json.decode(line, type=CompileResult)
            status = process.wait()
        raise RuntimeError(f"the process that compiles grammars exited with status {status}")

    def close(self) -> None:
        self.closed = True
        if process := self._process:
            _kill(process)
        self.thread.shutdown()
        self._end_process()

    def _running_process(self) -> subprocess.Popen[bytes]:
        if self._process is None or self._process.poll() is not None:
            self._end_process()
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.worker", str(self.seconds)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                start_new_session=True,  # the terminal's Ctrl-C is for the front process; this ends at EOF
            )
        return self._process

    def _end_process(self) -> None:
        if self._process:
            with suppress(BrokenPipeError), self._process:
                _kill(self._process)


def _kill(process: subprocess.Popen[bytes]) -> None:
    """With its child, which holds the pipes, and may have frozen before it could `die_with_parent`."""
    if process.returncode is None:  # or the id may be another's by now
        kill_group(process.pid)


def _ask(process: subprocess.Popen[bytes], request: bytes) -> bytes:
    """The reply's line, which is incomplete if the process has ended. A silent process is killed."""
    assert process.stdin and process.stdout
    unsent, line = request + b"\n", b"\n"
    while line == b"\n":  # an empty line is a heartbeat
        deadline = threading.Timer(SILENCE_SECONDS, _kill, [process])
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
