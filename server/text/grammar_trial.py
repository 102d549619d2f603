"""Compiles clients' constraints, in a process that may die of it. See `grammar_check.py`.

For each line in, a JSON list of Lark expressions, one line goes out: null, or [index, what is wrong with it].
"""

from __future__ import annotations

import json
import re
import resource
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from ..orphans import die_with_parent

STACK_BYTES = 1 << 20  # less than any thread of the engine has, so what would overflow there does so here


class _Bytes:
    """A vocabulary of single bytes: whether a grammar is sound does not depend on the model's."""

    def __init__(self) -> None:
        self.tokens = [*(bytes([byte]) for byte in range(256)), b"<end>"]
        self.bos_token_id, self.eos_token_id, self.special_token_ids = None, 256, [256]

    def __call__(self, text: bytes) -> list[int]:
        return list(text)


def main() -> None:
    die_with_parent()
    seconds = float(sys.argv[1])
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(STACK_BYTES)
    tokenizer = LLTokenizer(TokenizerWrapper(_Bytes()), slices=[])
    with ThreadPoolExecutor(1) as thread:
        for line in sys.stdin.buffer:
            signal.setitimer(signal.ITIMER_PROF, seconds)  # of CPU time; the signal ends the process
            print(json.dumps(thread.submit(_first_fault, tokenizer, json.loads(line)).result()), flush=True)


def _first_fault(tokenizer: LLTokenizer, expressions: list[str]) -> tuple[int, str] | None:
    limits = LLParserLimits(verbose_errors=False)
    for index, expression in enumerate(expressions):
        matcher = LLMatcher(tokenizer, f"start: {expression}", log_level=0, limits=limits)
        matcher.compute_bitmask()  # some faults show only now
        if error := matcher.get_error():
            return index, _reason(error)
    return None


def _reason(error: str) -> str:
    """Without the quoted grammar and positions in it, which the client never saw."""
    if error.startswith("NoExtensionBias"):
        return "no text can match it"
    if regex_fault := re.search(r"^error: (.*)", error, re.MULTILINE):
        return f"bad regular expression: {regex_fault[1]}"
    line = error.partition("\n")[0]
    return re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?|\. Enable '.*", "", line)[:400]


if __name__ == "__main__":
    main()
