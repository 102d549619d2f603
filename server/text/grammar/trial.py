"""Compiles clients' constraints, each time in a forked child that may die of it. See `check.py`.

For each line in, a JSON list of Lark expressions, one line goes out: a `CompileResult`. Until then an empty
line goes out now and then, since on a crowded machine a little CPU time takes long.
"""

from __future__ import annotations

import json
import os
import re
import resource
import select
import signal
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import msgspec
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from ...orphans import die_with_parent
from .check import CompileResult
from .formula import Unenforceable
from .lark import JSON_PREFIX, MATCHER_LIMITS, json_constraint
from .rewrite import MAX_OPTIONAL, TooWide, rewrite
from .scalars import Uncompiled

STACK_BYTES = 1 << 20  # less than any thread of the engine has, so what would overflow there does so here
HEARTBEAT_SECONDS = 0.25
STUCK_SECONDS = 300  # ends a child that neither finishes nor uses its CPU time
MAX_REWRITTEN_CHARACTERS = 1 << 20
# What llguidance says of a sound schema that it cannot take as it is written.
NEEDS_REWRITING = re.compile(
    "Unimplemented keys|Unknown format|oneOf constraints|min/maxProperties|circular ref"
)


class _Bytes:
    """A vocabulary of single bytes: whether a grammar is sound does not depend on the model's."""

    def __init__(self) -> None:
        self.tokens = [*(bytes([byte]) for byte in range(256)), b"<end>"]
        self.bos_token_id, self.eos_token_id, self.special_token_ids = None, 256, [256]

    def __call__(self, text: bytes) -> list[int]:
        return list(text)


class Trial:
    def __init__(self) -> None:
        self._tokenizer = LLTokenizer(TokenizerWrapper(_Bytes()), slices=[])
        self._limits = LLParserLimits(verbose_errors=False, **MATCHER_LIMITS)

    def verdict(self, expressions: list[str]) -> CompileResult:
        rewritten = {}
        for index, expression in enumerate(expressions):
            try:
                if (usable := self._usable(expression)) != expression:
                    rewritten[index] = usable
            except Unenforceable as error:
                reason = _reason(str(error)) if isinstance(error, Uncompiled) else str(error)
                return CompileResult(fault=reason[:400], culprit=index)
        if sum(map(len, rewritten.values())) > MAX_REWRITTEN_CHARACTERS:
            return CompileResult(fault="it is too complex: its conditions split it into too many cases")
        return CompileResult(rewritten)

    def _usable(self, expression: str) -> str:
        """The expression itself, if llguidance takes it. Or else, for a schema, one that says the same."""
        is_schema = expression.startswith(JSON_PREFIX)
        if is_schema and expression.count('":') > MAX_OPTIONAL:
            self._check_width(expression)
        error = self._error(expression)
        if is_schema and NEEDS_REWRITING.search(error.partition("\n")[0]):
            expression = self._rewritten(expression)
            error = self._error(expression)
        if error:
            raise Uncompiled(error)
        return expression

    def _check_width(self, expression: str) -> None:
        """llguidance would find an object too wide only in the middle of an answer."""
        try:
            self._rewritten(expression)
        except TooWide:
            raise
        except Unenforceable:
            pass  # as it is written, llguidance may still take it

    def _rewritten(self, expression: str) -> str:
        return json_constraint(
            rewrite(json.loads(expression.removeprefix(JSON_PREFIX)), self._matcher)
        ).expression

    def _error(self, expression: str) -> str:
        with ThreadPoolExecutor(1) as thread:  # for its small stack
            matcher = thread.submit(self._matcher, expression).result()
            thread.submit(matcher.compute_bitmask).result()  # some faults show only now
        return matcher.get_error()

    def _matcher(self, expression: str) -> LLMatcher:
        return LLMatcher(self._tokenizer, f"start: {expression}", log_level=0, limits=self._limits)


def main() -> None:
    die_with_parent()
    seconds = float(sys.argv[1])
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(STACK_BYTES)
    trial = Trial()
    trial.verdict(
        [json_constraint({"not": {"const": ""}}).expression]
    )  # so that no child pays for first uses
    for line in sys.stdin.buffer:
        sys.stdout.buffer.write(_in_child(trial, json.loads(line), seconds) + b"\n")
        sys.stdout.buffer.flush()


def _in_child(trial: Trial, expressions: list[str], seconds: float) -> bytes:
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            die_with_parent()
            signal.setitimer(signal.ITIMER_PROF, seconds)  # of CPU time; the signal ends the process
            signal.alarm(STUCK_SECONDS)
            with os.fdopen(writer, "wb") as pipe:
                pipe.write(msgspec.json.encode(trial.verdict(expressions)))
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    os.close(writer)
    with os.fdopen(reader, "rb") as pipe:
        while not select.select([pipe], [], [], HEARTBEAT_SECONDS)[0]:
            if not os.waitid(os.P_PID, child, os.WSTOPPED | os.WEXITED | os.WNOHANG | os.WNOWAIT):
                print(flush=True)
        verdict = pipe.read()
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return msgspec.json.encode(_verdict_on_death(status, seconds)) if status else verdict


def _verdict_on_death(status: int, seconds: float) -> CompileResult:
    if status == -signal.SIGPROF:
        return CompileResult(
            fault=f"it is too complex: it takes over {seconds:g} s to compile", needs_more_than=seconds
        )
    if status in (-signal.SIGSEGV, -signal.SIGBUS, -signal.SIGABRT):
        return CompileResult(
            fault="it is too complex: the compiler ran out of stack, as it does on references that are "
            "nested too deeply and on thousands of properties in one object"
        )
    sys.exit(1)  # killed from outside, which says nothing of the grammar


def _reason(error: str) -> str:
    """Without the quoted grammar and positions in it, which the client never saw."""
    if error.startswith("NoExtensionBias"):
        return "no text can match it"
    if regex_fault := re.search(r"^error: (.*)", error, re.MULTILINE):
        return f"bad regular expression: {regex_fault[1]}"
    line = error.partition("\n")[0]
    return re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?|\. Enable '.*", "", line)


if __name__ == "__main__":
    main()
