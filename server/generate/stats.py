"""Counts and latencies of requests, for /metrics.

They are plain integers and lists, which only the event loop touches. prometheus-client's own instruments take
a lock, which costs too much for each token.
"""

from __future__ import annotations

import math
import time
from bisect import bisect_left
from collections import Counter

from ..engine.ipc.messages import Output
from .parts import FinishReason

_SECONDS = [round(digit * 10.0**power, 5) for power in range(-3, 3) for digit in (1, 1.5, 2, 3, 5, 7.5)]
_TOKENS = [digit * 10.0**power for power in range(6) for digit in (1, 2, 5)]
HISTOGRAMS = {
    "time_to_first_token_seconds": "From a request's arrival to its first token.",
    "inter_token_latency_seconds": "Between one delivery of tokens and the next.",
    "request_time_per_output_token_seconds": "A request's mean time for each token after its first.",
    "e2e_request_latency_seconds": "From a request's arrival to its last token.",
    "request_queue_time_seconds": "From reaching the engine to first running.",
    "request_prefill_time_seconds": "From first running to the first token.",
    "request_decode_time_seconds": "From the first token to the last.",
    "request_prompt_tokens": "Tokens in a prompt.",
    "request_generation_tokens": "Tokens in an answer.",
    "request_max_num_generation_tokens": "Tokens in an answer; each of n choices counts as a request.",
    "request_params_max_tokens": "The limit on an answer.",
}


class Histogram:
    def __init__(self, bounds: list[float]) -> None:
        self.bounds = [*bounds, math.inf]
        self.counts = [0] * len(self.bounds)
        self.total = 0.0

    def add(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.total += value


class RequestStats:
    """Each choice of a request counts as a request here."""

    def __init__(self) -> None:
        self.prompt_tokens = self.generation_tokens = 0
        self.finished = dict.fromkeys(["stop", "length", "abort", "error"], 0)
        # By adapter, as in `Generate`: those that have had no output yet, those that have, and all so far.
        self.waiting, self.running, self.begun = (Counter[int | None]() for _ in range(3))
        self.histograms = {
            name: Histogram(_SECONDS if name.endswith("seconds") else _TOKENS) for name in HISTOGRAMS
        }


class ChoiceTimer:
    """Follows one choice through the engine."""

    def __init__(self, stats: RequestStats, arrived: float, prompt_tokens: int, adapter: int | None) -> None:
        self._stats, self._prompt_tokens, self._adapter = stats, prompt_tokens, adapter
        stats.waiting[adapter] += 1
        stats.begun[adapter] += 1
        self._gaps = stats.histograms["inter_token_latency_seconds"]
        self._arrived, self._sent = arrived, time.monotonic()
        self._first = self._last = self._queued = 0.0
        self._tokens = 0
        self._failed = False

    def observe(self, output: Output) -> None:
        now, count = time.monotonic(), len(output.tokens)
        if self._tokens:
            self._gaps.add(now - self._last)
        else:
            self._before_tokens(output, now)
        self._last = now
        self._tokens += count
        self._stats.generation_tokens += count
        self._failed = output.finish == "error"

    def close(self, finish: FinishReason | None, max_tokens: int) -> None:
        (self._stats.running if self._last else self._stats.waiting)[self._adapter] -= 1
        if finish is None:
            self._stats.finished["error" if self._failed else "abort"] += 1
            return
        self._stats.finished["length" if finish == "length" else "stop"] += 1
        self._add("e2e_request_latency_seconds", self._last - self._arrived)
        self._add("request_queue_time_seconds", self._queued)
        self._add("request_prefill_time_seconds", max(0.0, self._first - self._sent - self._queued))
        self._add("request_decode_time_seconds", decoding := self._last - self._first)
        if self._tokens > 1:
            self._add("request_time_per_output_token_seconds", decoding / (self._tokens - 1))
        self._add("request_prompt_tokens", self._prompt_tokens)
        self._add("request_generation_tokens", self._tokens)
        self._add("request_max_num_generation_tokens", self._tokens)
        self._add("request_params_max_tokens", max_tokens)

    def _before_tokens(self, output: Output, now: float) -> None:
        """A prompt that is being scored gives outputs with no new token."""
        if not self._last:
            self._stats.prompt_tokens += self._prompt_tokens * (output.finish != "error")
            self._stats.waiting[self._adapter] -= 1
            self._stats.running[self._adapter] += 1
        self._queued = self._queued or output.queue_seconds
        self._first = now
        if output.tokens:
            self._add("time_to_first_token_seconds", now - self._arrived)

    def _add(self, name: str, value: float) -> None:
        self._stats.histograms[name].add(value)
