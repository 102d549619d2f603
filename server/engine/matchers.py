"""The requests that have a grammar or token rules. It compiles in the background, and gives steps masks."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from ...gpu.sampling import Masks, mask_words
from ..round_robin import RoundRobin
from .ipc.messages import Generate, Output, TokenBytes, TokenRules, cache_scope
from .request import Choice, ScheduledStep
from .token_rules import RuleMasks

if TYPE_CHECKING:
    from .grammar import GrammarBackend, GrammarMatcher

COMPILE_THREADS = 4
MASK_SECONDS = 0.05  # the budget for a step's masks, since every stream waits for them

_Masked = tuple[Choice, tuple[int, ...], range]  # with its drafts, and its samples in the step


class _GrammarKey(NamedTuple):
    scope: bytes
    grammar: str
    stop_ids: frozenset[int]


class _RequestMatchers(NamedTuple):
    initial: Future[GrammarMatcher]  # never advanced: each choice forks it for its first mask
    matchers: dict[int, GrammarMatcher]  # by choice


class GrammarMatchers:
    """A grammar is compiled once for all the open requests of a cache scope, round-robin by caller."""

    def __init__(self, pieces: TokenBytes | None, slots: int) -> None:
        self.max_masks = self._slots = slots  # for the next step
        self.compiling: dict[int, tuple[Generate, Future[GrammarMatcher]]] = {}
        self.active: dict[int, _RequestMatchers] = {}
        self.rules: dict[int, RuleMasks] = {}
        self._pieces = pieces
        self._compilers = ThreadPoolExecutor(COMPILE_THREADS, "grammar")
        self._initial_matchers = WeakValueDictionary[_GrammarKey, Future["GrammarMatcher"]]()
        self._waiting = RoundRobin[_GrammarKey]()
        self._waiting_lock = threading.Lock()
        self._grammars: GrammarBackend | None = None  # made for the first grammar
        self._grammars_lock = threading.Lock()

    def add(self, request: Generate, grammar: str) -> None:
        scope = cache_scope(request.caller, request.cache_salt)
        key = _GrammarKey(scope, grammar, frozenset(request.stop_ids))
        if (initial := self._initial_matchers.get(key)) is None:
            initial = self._initial_matchers[key] = Future()
            with self._waiting_lock:
                self._waiting.push(request.caller, key)
            self._compilers.submit(self._compile_next)
        self.compiling[request.id] = request, initial

    def add_rules(self, id: int, rules: TokenRules) -> None:
        assert self._pieces
        self.rules[id] = RuleMasks(rules, self._pieces.pieces)

    def constrains(self, step: ScheduledStep) -> bool:
        active, rules = self.active, self.rules
        ids = (choice.request.id for choice in step.choices)
        return bool(active or rules) and any(id in active or id in rules for id in ids)

    def drop(self, id: int, choice: int | None = None) -> None:
        if choice is None:
            self.active.pop(id, None)
            self.compiling.pop(id, None)
            self.rules.pop(id, None)
        elif id in self.active:
            self.active[id].matchers.pop(choice, None)

    def compiled(self, seconds: float) -> Iterator[Generate | Output]:
        """Each request that can now be queued, or its last output. Waits up to `seconds` for the first."""
        if seconds:
            wait([future for _, future in self.compiling.values()], seconds, FIRST_COMPLETED)
        for id in [id for id, (_, future) in self.compiling.items() if future.done()]:
            request, initial = self.compiling.pop(id)
            if error := initial.exception():
                yield Output(id, finish="error", error=f"the grammar cannot be compiled: {error}")
            elif reason := initial.result().error:
                yield Output(id, finish="error", error=reason)
            else:
                self.active[id] = _RequestMatchers(initial, {})
                yield request

    def masks(self, step: ScheduledStep) -> Masks | None:
        """Every earlier step must have been committed, and its outputs passed to `advance`."""
        with_grammar: list[_Masked] = []
        without: list[_Masked] = []
        taken = 0
        for span, choice in zip(step.spans, step.choices, strict=True):
            taken += span.samples
            id, answers = choice.request.id, span.samples and span.stop >= choice.prompt_len
            if (
                answers
                and choice.index in choice.request.unfinished
                and (id in self.active or id in self.rules)
            ):
                samples = range(taken - 1 - len(span.drafts), taken)
                (with_grammar if id in self.active else without).append((choice, span.drafts, samples))
        if not ((masked := with_grammar + without) and self._pieces):
            return None
        parts = [self._grammar_masks(with_grammar)] if with_grammar else []
        if free := sum(len(samples) for _, _, samples in without):
            parts.append(np.full((free, mask_words(len(self._pieces.pieces))), -1, np.int32))
        bits, first = np.concatenate(parts) if len(parts) > 1 else parts[0], 0
        for choice, drafts, samples in masked if self.rules else ():
            if rules := self.rules.get(choice.request.id):
                rules.restrict(bits[first : first + len(samples)], choice.index, choice.answer, drafts)
            first += len(samples)
        return Masks([sample for _, _, samples in masked for sample in samples], bits)

    def _grammar_masks(self, masked: list[_Masked]) -> NDArray[np.int32]:
        assert self._grammars
        constrained = []
        for choice, drafts, _ in masked:
            own = self.active[choice.request.id]
            if choice.index not in own.matchers:
                own.matchers[choice.index] = own.initial.result().fork()
            constrained.append((own.matchers[choice.index], drafts))
        wall, cpu = time.monotonic(), time.process_time()
        bits = self._grammars.masks(constrained)
        seconds = min(time.monotonic() - wall, time.process_time() - cpu)  # a busy machine does not count
        affordable = int(len(constrained) * MASK_SECONDS / max(seconds, 1e-9))
        self.max_masks = max(1, min(affordable, self.max_masks + 1, self._slots))  # it recovers slowly
        return bits

    def advance(self, output: Output) -> Output:
        own = self.active.get(output.id)
        matcher = own.matchers.get(output.choice) if own else None
        return matcher.advance(output) if matcher else output

    def _compile_next(self) -> None:
        """On a thread. Once all the requests for a key are cancelled, its future is gone."""
        with self._waiting_lock:
            initial = self._initial_matchers.get(key := self._waiting.pop()) if self._waiting else None
            if initial is None or initial.running() or initial.done():
                return
            initial.set_running_or_notify_cancel()
        try:
            initial.set_result(self._compile(key))
        except BaseException as error:  # a panic in llguidance is no `Exception`
            initial.set_exception(error.with_traceback(None))

    def _compile(self, key: _GrammarKey) -> GrammarMatcher:
        # Imported here, as llguidance would add a tenth of a second to start-up.
        from .grammar import GrammarBackend, GrammarMatcher

        if not self._pieces:
            raise ValueError("the engine was started without the tokens' pieces")
        with self._grammars_lock:
            self._grammars = self._grammars or GrammarBackend(self._pieces)
        return GrammarMatcher(self._grammars.tokenizer, key.grammar, key.stop_ids)
