"""The requests that have a grammar: compiles it beside the steps, and then gives each step its masks."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakValueDictionary

from ...gpu.sampling import Masks
from ..round_robin import RoundRobin
from .ipc.messages import Generate, Output, Pieces, cache_scope
from .request import ScheduledStep

if TYPE_CHECKING:
    from .grammar import GrammarMatcher, Grammars

COMPILE_THREADS = 4
MASK_SECONDS = 0.05  # that a step's masks should take at most, since every stream waits for them


class _Source(NamedTuple):
    scope: bytes
    grammar: str
    stop_ids: frozenset[int]


class _Guided(NamedTuple):
    start: Future[GrammarMatcher]  # never moved: each choice takes a copy for its first mask
    matchers: dict[int, GrammarMatcher]  # by choice


class GrammarMatchers:
    """A grammar is compiled once for all the open requests of a scope, and callers take turns at that."""

    def __init__(self, pieces: Pieces | None, slots: int) -> None:
        self.max_masks = self._slots = slots  # for the next step
        self.compiling: dict[int, tuple[Generate, Future[GrammarMatcher]]] = {}
        self.active: dict[int, _Guided] = {}
        self._pieces = pieces
        self._compilers = ThreadPoolExecutor(COMPILE_THREADS, "grammar")
        self._starts = WeakValueDictionary[_Source, Future["GrammarMatcher"]]()
        self._waiting = RoundRobin[_Source]()
        self._waiting_lock = threading.Lock()
        self._grammars: Grammars | None = None  # made for the first grammar
        self._grammars_lock = threading.Lock()

    def add(self, request: Generate, grammar: str) -> None:
        source = _Source(
            cache_scope(request.caller, request.cache_salt), grammar, frozenset(request.stop_ids)
        )
        if (start := self._starts.get(source)) is None:
            start = self._starts[source] = Future()
            with self._waiting_lock:
                self._waiting.push(request.caller, source)
            self._compilers.submit(self._compile_next)
        self.compiling[request.id] = request, start

    def drop(self, id: int, choice: int | None = None) -> None:
        if choice is None:
            self.active.pop(id, None)
            self.compiling.pop(id, None)
        elif id in self.active:
            self.active[id].matchers.pop(choice, None)

    def compiled(self, seconds: float) -> Iterator[Generate | Output]:
        """Each request that can now be queued, or its last output. Waits so long for the first."""
        if seconds:
            wait([future for _, future in self.compiling.values()], seconds, FIRST_COMPLETED)
        for id in [id for id, (_, future) in self.compiling.items() if future.done()]:
            request, start = self.compiling.pop(id)
            if error := start.exception():
                yield Output(id, finish="error", error=f"the grammar cannot be compiled: {error}")
            elif fault := start.result().fault:
                yield Output(id, finish="error", error=fault)
            else:
                self.active[id] = _Guided(start, {})
                yield request

    def masks(self, step: ScheduledStep) -> Masks | None:
        """Every earlier step must have been committed, and its outputs followed."""
        samples: list[int] = []
        guided = []
        taken = 0
        for span, choice in zip(step.spans, step.choices, strict=True):
            taken += span.samples
            answers = span.samples and span.stop >= choice.prompt_len and choice.index in choice.request.open
            if answers and (own := self.active.get(choice.request.id)):
                if choice.index not in own.matchers:
                    own.matchers[choice.index] = own.start.result().fork()
                guided.append((own.matchers[choice.index], span.drafts))
                samples += range(taken - 1 - len(span.drafts), taken)
        if not (samples and self._grammars):
            return None
        wall, cpu = time.monotonic(), time.process_time()
        bits = self._grammars.masks(guided)
        seconds = min(time.monotonic() - wall, time.process_time() - cpu)  # a busy machine is not to blame
        affordable = int(len(guided) * MASK_SECONDS / max(seconds, 1e-9))
        self.max_masks = max(1, min(affordable, self.max_masks + 1, self._slots))  # it recovers slowly
        return Masks(samples, bits)

    def follow(self, output: Output) -> Output:
        own = self.active.get(output.id)
        return own.matchers[output.choice].follow(output) if own and output.choice in own.matchers else output

    def _compile_next(self) -> None:
        """On a thread. Once all the requests for a source are cancelled, it has no future."""
        with self._waiting_lock:
            start = self._starts.get(source := self._waiting.pop()) if self._waiting else None
            if start is None or start.running() or start.done():
                return
            start.set_running_or_notify_cancel()
        try:
            start.set_result(self._compile(source))
        except BaseException as error:  # a panic in llguidance is no `Exception`
            start.set_exception(error.with_traceback(None))

    def _compile(self, source: _Source) -> GrammarMatcher:
        from .grammar import (  # here, as llguidance would add a tenth of a second to start-up
            GrammarMatcher,
            Grammars,
        )

        if not self._pieces:
            raise ValueError("the engine was started without the tokens' pieces")
        with self._grammars_lock:
            self._grammars = self._grammars or Grammars(self._pieces)
        return GrammarMatcher(self._grammars.tokenizer, source.grammar, source.stop_ids)
