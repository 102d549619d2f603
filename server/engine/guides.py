"""The requests that have a grammar: compiles it beside the steps, and then gives each step its masks."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import TYPE_CHECKING

from ...gpu.sampling import Masks
from .messages import Generate, Output, Pieces
from .request import Step

if TYPE_CHECKING:
    from .grammar import Grammars, Guide

COMPILE_THREADS = 4


class Guides:
    def __init__(self, pieces: Pieces | None) -> None:
        self.compiling: dict[int, tuple[Generate, Future[Guide]]] = {}
        self.active: dict[int, Guide] = {}
        self._pieces = pieces
        self._compilers = ThreadPoolExecutor(COMPILE_THREADS, "grammar")
        self._grammars: Grammars | None = None  # made for the first grammar
        self._lock = threading.Lock()

    def add(self, request: Generate, grammar: str) -> None:
        self.compiling[request.id] = request, self._compilers.submit(self._compile, grammar, request.stop_ids)

    def drop(self, id: int) -> None:
        self.active.pop(id, None)
        if id in self.compiling:
            self.compiling.pop(id)[1].cancel()

    def compiled(self, seconds: float) -> Iterator[Generate | Output]:
        """Each request that can now be queued, or its last output. Waits so long for the first."""
        if seconds:
            wait([future for _, future in self.compiling.values()], seconds, FIRST_COMPLETED)
        for id in [id for id, (_, future) in self.compiling.items() if future.done()]:
            request, future = self.compiling.pop(id)
            if error := future.exception():
                yield Output(id, finish="error", error=f"the grammar cannot be compiled: {error}")
            elif (guide := future.result()).fault:
                yield Output(id, finish="error", error=guide.fault)
            else:
                self.active[id] = guide
                yield request

    def masks(self, step: Step) -> Masks | None:
        """Every earlier step must have been committed, and its outputs followed."""
        picks: list[int] = []
        guided = []
        taken = 0
        for span, request in zip(step.spans, step.requests, strict=True):
            taken += span.picks
            if span.picks and span.stop >= request.prompt_len and (guide := self.active.get(request.id)):
                guided.append((guide, span.drafts))
                picks += range(taken - 1 - len(span.drafts), taken)
        return Masks(picks, self._grammars.masks(guided)) if picks and self._grammars else None

    def _compile(self, grammar: str, stop_ids: frozenset[int]) -> Guide:
        from .grammar import Grammars, Guide  # here, as llguidance would add a tenth of a second to start-up

        if not self._pieces:
            raise ValueError("the engine was started without the tokens' pieces")
        with self._lock:
            self._grammars = self._grammars or Grammars(self._pieces)
        return Guide(self._grammars.tokenizer, grammar, stop_ids)
