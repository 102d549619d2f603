"""The requests that have a grammar: compiles it beside the steps, and then gives each step its masks."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from functools import cached_property

import numpy as np
from llguidance import LLExecutor, LLTokenizer
from llguidance.numpy import fill_next_token_bitmask, fill_next_token_bitmask_par

from ...gpu.sampling import Masks, mask_words
from .grammar import Guide, grammar_tokenizer
from .messages import Generate, Output, Pieces
from .request import Step

COMPILE_THREADS, MASK_THREADS = 4, 8
PARALLEL_MASKS = 8  # fewer are not worth waking threads for


class Guides:
    def __init__(self, pieces: Pieces | None) -> None:
        self.compiling: dict[int, tuple[Generate, Future[Guide]]] = {}
        self.active: dict[int, Guide] = {}
        self._pieces = pieces
        self._compilers = ThreadPoolExecutor(COMPILE_THREADS, "grammar")
        self._tokenizer: LLTokenizer | None = None  # made for the first grammar
        self._tokenizer_lock = threading.Lock()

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
        guided = []  # each with its first mask and its drafts
        taken = 0
        for span, request in zip(step.spans, step.requests, strict=True):
            taken += span.picks
            if span.picks and span.stop >= request.prompt_len and (guide := self.active.get(request.id)):
                guided.append((guide, len(picks), span.drafts))
                picks += range(taken - 1 - len(span.drafts), taken)
        if not picks or not self._pieces:
            return None

        bits = np.zeros((len(picks), mask_words(len(self._pieces.pieces))), np.int32)
        if len(guided) < PARALLEL_MASKS:
            for guide, first, _ in guided:
                fill_next_token_bitmask(guide.matcher, bits, first)
        else:
            fill_next_token_bitmask_par(self._maskers, [(each[0].matcher, each[1]) for each in guided], bits)
        for guide, first, drafts in guided:
            guide.complete(bits[first : first + 1 + len(drafts)], drafts)
        return Masks(picks, bits)

    @cached_property
    def _maskers(self) -> LLExecutor:
        return LLExecutor(min(len(os.sched_getaffinity(0)), MASK_THREADS))

    def _compile(self, grammar: str, stop_ids: frozenset[int]) -> Guide:
        if not self._pieces:
            raise ValueError("the engine was started without the tokens' pieces")
        with self._tokenizer_lock:
            self._tokenizer = self._tokenizer or grammar_tokenizer(self._pieces)
        return Guide(self._tokenizer, grammar, stop_ids)
