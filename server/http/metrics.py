"""/metrics, under the names that vLLM's dashboards and Kubernetes inference gateways read.

The numbers are kept as plain integers and lists, which only the event loop touches: prometheus-client's own
instruments take a lock, which is dear for each token. It formats them, and is imported at the first scrape.
"""

from __future__ import annotations

import asyncio
import math
import time
from bisect import bisect_left
from collections.abc import Iterator
from itertools import accumulate
from typing import TYPE_CHECKING

from ...gpu.spans import PAGE_TOKENS
from ..engine.ipc.client import Engine
from ..engine.ipc.messages import Output
from ..generate.parts import FinishReason

if TYPE_CHECKING:
    from prometheus_client import Metric

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_SECONDS = [round(digit * 10.0**power, 5) for power in range(-3, 3) for digit in (1, 1.5, 2, 3, 5, 7.5)]
_TOKENS = [digit * 10.0**power for power in range(6) for digit in (1, 2, 5)]
_HISTOGRAMS = {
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


class Metrics:
    """Each choice of a request is a request here, as it is to the engine."""

    def __init__(self, model_name: str, engine: Engine) -> None:
        self.prompt_tokens = 0
        self.generation_tokens = 0
        self.endings = dict.fromkeys(["stop", "length", "abort", "error"], 0)
        self.histograms = {
            name: Histogram(_SECONDS if name.endswith("seconds") else _TOKENS) for name in _HISTOGRAMS
        }
        self._labels = {"model_name": model_name, "engine": "0"}
        self._engine = engine

    def text(self) -> bytes:
        from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest

        registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(self)
        return generate_latest(registry)

    def collect(self) -> Iterator[Metric]:
        from prometheus_client import Metric

        for kind, name, meaning, value, labels in self._values():
            metric = Metric(f"vllm:{name}", meaning, kind)
            metric.add_sample(metric.name + "_total" * (kind == "counter"), self._labels | labels, value)
            yield metric
        metric = Metric("nybble:asyncio_tasks", "Tasks on the front's event loop.", "gauge")
        metric.add_sample(metric.name, {}, len(asyncio.all_tasks()))
        yield metric
        metric = Metric("vllm:request_success", "Requests that have ended.", "counter")
        for reason, count in self.endings.items():
            metric.add_sample(f"{metric.name}_total", self._labels | {"finished_reason": reason}, count)
        yield metric
        for name, histogram in self.histograms.items():
            metric = Metric(f"vllm:{name}", _HISTOGRAMS[name], "histogram")
            for bound, count in zip(histogram.bounds, accumulate(histogram.counts), strict=True):
                metric.add_sample(
                    f"{metric.name}_bucket", self._labels | {"le": str(bound).replace("inf", "+Inf")}, count
                )
            metric.add_sample(f"{metric.name}_count", self._labels, sum(histogram.counts))
            metric.add_sample(f"{metric.name}_sum", self._labels, histogram.total)
            yield metric

    def _values(self) -> Iterator[tuple[str, str, str, float, dict[str, str]]]:
        stats = self._engine.stats
        for name, meaning, value in (
            ("num_requests_running", "Requests in the engine's batch.", stats.running),
            ("num_requests_waiting", "Requests that wait for room.", stats.waiting),
            ("kv_cache_usage_perc", "Share of the KV pool that requests hold, from 0 to 1.", stats.kv_usage),
            ("gpu_cache_usage_perc", "The older name of kv_cache_usage_perc.", stats.kv_usage),
        ):
            yield "gauge", name, meaning, value, {}
        pool = {"block_size": str(PAGE_TOKENS), "num_gpu_blocks": str(self._engine.ready.pages)}
        yield "gauge", "cache_config_info", "The KV pool's shape, in the labels.", 1, pool
        for name, meaning, value in (
            ("prompt_tokens", "Tokens of prompts.", self.prompt_tokens),
            ("generation_tokens", "Tokens of answers.", self.generation_tokens),
            ("prefix_cache_queries", "Tokens looked up in the prefix cache.", stats.cache_queries),
            ("prefix_cache_hits", "Tokens found there.", stats.cache_hits),
            ("num_preemptions", "Times that a request gave up its pages.", stats.preemptions),
            ("spec_decode_num_draft_tokens", "Tokens drafted.", stats.drafted),
            ("spec_decode_num_accepted_tokens", "Drafted tokens that were accepted.", stats.accepted),
        ):
            yield "counter", name, meaning, value, {}


class Meter:
    """Follows one request through the engine."""

    def __init__(self, metrics: Metrics, arrived: float, prompt_tokens: int) -> None:
        self._metrics = metrics
        self._gaps = metrics.histograms["inter_token_latency_seconds"]
        self._arrived = arrived
        self._sent = time.monotonic()
        self._prompt_tokens = prompt_tokens
        self._first = self._last = self._queued = 0.0
        self._tokens = 0
        self._failed = False

    def saw(self, output: Output) -> None:
        now, count = time.monotonic(), len(output.tokens)
        if self._tokens:
            self._gaps.add(now - self._last)
        else:
            self._before_tokens(output, now)
        self._last = now
        self._tokens += count
        self._metrics.generation_tokens += count
        self._failed = output.finish == "error"

    def close(self, finish: FinishReason | None, max_tokens: int) -> None:
        if finish is None:
            self._metrics.endings["error" if self._failed else "abort"] += 1
            return
        self._metrics.endings["length" if finish == "length" else "stop"] += 1
        self._add("e2e_request_latency_seconds", self._last - self._arrived)
        self._add("request_queue_time_seconds", self._queued)
        self._add("request_prefill_time_seconds", max(0.0, self._first - self._sent - self._queued))
        self._add("request_decode_time_seconds", self._last - self._first)
        if self._tokens > 1:
            self._add(
                "request_time_per_output_token_seconds", (self._last - self._first) / (self._tokens - 1)
            )
        self._add("request_prompt_tokens", self._prompt_tokens)
        self._add("request_generation_tokens", self._tokens)
        self._add("request_max_num_generation_tokens", self._tokens)
        self._add("request_params_max_tokens", max_tokens)

    def _before_tokens(self, output: Output, now: float) -> None:
        """A prompt that is being scored gives outputs with no new token."""
        if not self._last and output.finish != "error":
            self._metrics.prompt_tokens += self._prompt_tokens
        self._queued = self._queued or output.queue_seconds
        self._first = now
        if output.tokens:
            self._add("time_to_first_token_seconds", now - self._arrived)

    def _add(self, name: str, value: float) -> None:
        self._metrics.histograms[name].add(value)
