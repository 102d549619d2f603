"""Compiles clients' constraints, each time in a forked child, which may crash. See `check.py`.

Each input line is a JSON list of Lark expressions, and is answered by a line with a `CompileResult`.
Meanwhile, empty lines are heartbeats, since on a busy machine a little CPU time can take long.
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
from llguidance.gbnf_to_lark import gbnf_to_lark

from ...orphans import die_with_parent
from .check import CompileResult
from .formula import Unenforceable
from .lark import MATCHER_LIMITS, json_constraint
from .rewrite import MAX_OPTIONAL, TooWide, rewrite
from .rules import GRAMMAR_PREFIX, JSON_PREFIX, OPTIONS_KEY, json_expression
from .scalars import LlguidanceError

STACK_BYTES = 1 << 20  # less than any thread of the engine has, so what would overflow there does so here
HEARTBEAT_SECONDS = 0.25
STUCK_SECONDS = 300  # ends a child that neither finishes nor uses its CPU time
MAX_REWRITTEN_CHARACTERS = 1 << 20
# llguidance's errors for a valid schema that it does not support as written.
NEEDS_REWRITING = re.compile(
    "Unimplemented keys|Unknown format|oneOf constraints|min/maxProperties|circular ref"
)
GBNF_RULE = re.compile(r"^[ \t]*[\w-]+\s*::=", re.MULTILINE)


class _ByteTokenizer:
    """A vocabulary of single bytes: whether a grammar compiles does not depend on the model's."""

    def __init__(self) -> None:
        self.tokens = [*(bytes([byte]) for byte in range(256)), b"<end>"]
        self.bos_token_id, self.eos_token_id, self.special_token_ids = None, 256, [256]

    def __call__(self, text: bytes) -> list[int]:
        return list(text)


class ConstraintCompiler:
    def __init__(self) -> None:
        self._tokenizer = LLTokenizer(TokenizerWrapper(_ByteTokenizer()), slices=[])
        self._limits = LLParserLimits(verbose_errors=False, **MATCHER_LIMITS)

    def compile(self, expressions: list[str]) -> CompileResult:
        rewritten = {}
        for index, expression in enumerate(expressions):
            try:
                if (supported := self._supported(expression)) != expression:
                    rewritten[index] = supported
            except Unenforceable as error:
                return CompileResult(error=str(error)[:400], failed_index=index)
        if sum(map(len, rewritten.values())) > MAX_REWRITTEN_CHARACTERS:
            return CompileResult(error="it is too complex: its conditions split it into too many cases")
        return CompileResult(rewritten)

    def _supported(self, expression: str) -> str:
        """The expression itself, if llguidance supports it, or else an equivalent schema."""
        if expression.startswith(GRAMMAR_PREFIX):
            expression = self._nested(json.loads(expression.removeprefix(GRAMMAR_PREFIX)))
        is_schema = expression.startswith(JSON_PREFIX)
        if is_schema and expression.count('":') > MAX_OPTIONAL:
            self._check_width(expression)
        error = self._error(expression)
        if is_schema and NEEDS_REWRITING.search(error.partition("\n")[0]):
            expression = self._rewritten(expression)
            error = self._error(expression)
        if error:
            raise LlguidanceError(error)
        return expression

    def _nested(self, grammar: str) -> str:
        """A client's grammar, with names of its own. It must parse alone, or a brace could get out."""
        try:
            lark = gbnf_to_lark(grammar) if GBNF_RULE.search(grammar) else grammar
        except Exception as error:  # the converter raises several kinds, and bare ones
            raise Unenforceable(f"it is not valid GBNF: {error}") from None
        alone = json.dumps(
            {"grammars": [{"lark_grammar": lark}]}
        )  # or text that opens with { is read as this
        failed, messages = LLMatcher.validate_grammar_with_warnings(
            alone, self._tokenizer, limits=self._limits
        )
        if failed:
            raise LlguidanceError(messages[0])
        return f"%lark {{\n{lark}\n}}"

    def _check_width(self, expression: str) -> None:
        """llguidance would find an object too wide only in the middle of an answer."""
        try:
            self._rewritten(expression)
        except TooWide:
            raise
        except Unenforceable:
            pass  # as it is written, llguidance may still take it

    def _rewritten(self, expression: str) -> str:
        schema = json.loads(expression.removeprefix(JSON_PREFIX))
        whitespace = schema[OPTIONS_KEY].get("whitespace_pattern", "")
        return json_expression(rewrite(schema, self._matcher), whitespace)

    def _error(self, expression: str) -> str:
        with ThreadPoolExecutor(1) as thread:  # for its small stack
            matcher = thread.submit(self._matcher, expression).result()
            thread.submit(matcher.compute_bitmask).result()  # some errors show only now
        return matcher.get_error()

    def _matcher(self, expression: str) -> LLMatcher:
        return LLMatcher(self._tokenizer, f"start: {expression}", log_level=0, limits=self._limits)


def main() -> None:
    die_with_parent()
    seconds = float(sys.argv[1])
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(STACK_BYTES)
    compiler = ConstraintCompiler()
    compiler.compile([json_constraint({"not": {"const": ""}}).expression])  # a warm-up for every child
    for line in sys.stdin.buffer:
        sys.stdout.buffer.write(_in_child(compiler, json.loads(line), seconds) + b"\n")
        sys.stdout.buffer.flush()


def _in_child(compiler: ConstraintCompiler, expressions: list[str], seconds: float) -> bytes:
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            die_with_parent()
            signal.setitimer(signal.ITIMER_PROF, seconds)  # of CPU time; the signal ends the process
            signal.alarm(STUCK_SECONDS)
            with os.fdopen(writer, "wb") as pipe:
                pipe.write(msgspec.json.encode(compiler.compile(expressions)))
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
        result = pipe.read()
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return msgspec.json.encode(_crash_result(status, seconds)) if status else result


def _crash_result(status: int, seconds: float) -> CompileResult:
    if status == -signal.SIGPROF:
        return CompileResult(
            error=f"it is too complex: it takes over {seconds:g} s to compile", timed_out_after=seconds
        )
    if status in (-signal.SIGSEGV, -signal.SIGBUS, -signal.SIGABRT):
        return CompileResult(
            error="it is too complex: the compiler ran out of stack, as it does on references that are "
            "nested too deeply and on thousands of properties in one object"
        )
    sys.exit(1)  # killed from outside, which says nothing of the grammar


if __name__ == "__main__":
    main()
