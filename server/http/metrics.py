"""/metrics, under the names that vLLM's dashboards and Kubernetes inference gateways read.

prometheus-client only formats the numbers, and is imported at the first scrape.
"""

from __future__ import annotations

import asyncio
import time
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate
from typing import TYPE_CHECKING

from aiohttp import hdrs

from ...gpu.spans import PAGE_TOKENS
from ..generate.llm import AsyncLLM
from ..generate.stats import HISTOGRAMS

if TYPE_CHECKING:
    from prometheus_client import Metric

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


class RequestCounts:
    """By method, route and status. No label is a client's own text, so there are few."""

    def __init__(self) -> None:
        self._counts = Counter[tuple[str, str, int]]()

    def add(self, method: str, route: str | None, status: int) -> None:
        self._counts[method if method in hdrs.METH_ALL else "other", route or "none", status] += 1

    def metric(self) -> Metric:
        from prometheus_client import Metric

        metric = Metric("http_requests", "HTTP requests, by route and status.", "counter")
        for (method, route, code), count in self._counts.items():
            labels = {"method": method, "handler": route, "status": f"{code // 100}xx", "code": str(code)}
            metric.add_sample("http_requests_total", labels, count)
        return metric


class PrometheusCollector:
    def __init__(self, llm: AsyncLLM, answered: RequestCounts) -> None:
        self._answered = answered
        self._labels = {"model_name": llm.names[0], "engine": "0"}
        self._engine, self._requests = llm.engine, llm.stats
        self._adapters = llm.models.adapters.values()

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
        yield self._answered.metric()
        if self._adapters:
            yield from self._adapter_metrics()
        metric = Metric("nybble:asyncio_tasks", "Tasks on the front's event loop.", "gauge")
        metric.add_sample(metric.name, {}, len(asyncio.all_tasks()))
        yield metric
        metric = Metric("vllm:request_success", "Requests that have ended.", "counter")
        for reason, count in self._requests.finished.items():
            metric.add_sample(f"{metric.name}_total", self._labels | {"finished_reason": reason}, count)
        yield metric
        for name, histogram in self._requests.histograms.items():
            metric = Metric(f"vllm:{name}", HISTOGRAMS[name], "histogram")
            for bound, count in zip(histogram.bounds, accumulate(histogram.counts), strict=True):
                labels = self._labels | {"le": str(bound).replace("inf", "+Inf")}
                metric.add_sample(f"{metric.name}_bucket", labels, count)
            metric.add_sample(f"{metric.name}_count", self._labels, sum(histogram.counts))
            metric.add_sample(f"{metric.name}_sum", self._labels, histogram.total)
            yield metric

    def _values(self) -> Iterator[tuple[str, str, str, float, dict[str, str]]]:
        stats = self._engine.stats
        for name, meaning, value in (
            ("num_requests_running", "Requests in the engine's batch.", stats.running),
            ("num_requests_waiting", "Requests that wait for room.", stats.waiting),
            (
                "kv_cache_usage_perc",
                "Share of the KV pool (of two, the fuller) that requests hold.",
                stats.kv_usage,
            ),
            ("gpu_cache_usage_perc", "The older name of kv_cache_usage_perc.", stats.kv_usage),
        ):
            yield "gauge", name, meaning, value, {}
        pool = {"block_size": str(PAGE_TOKENS), "num_gpu_blocks": str(self._engine.ready.pages)}
        yield "gauge", "cache_config_info", "The KV pool's shape, in the labels.", 1, pool
        for name, meaning, value in (
            ("prompt_tokens", "Tokens of prompts.", self._requests.prompt_tokens),
            ("generation_tokens", "Tokens of answers.", self._requests.generation_tokens),
            ("prefix_cache_queries", "Tokens looked up in the prefix cache.", stats.cache_queries),
            ("prefix_cache_hits", "Tokens found there.", stats.cache_hits),
            ("num_preemptions", "Times that a request gave up its pages.", stats.preemptions),
            ("spec_decode_num_draft_tokens", "Tokens drafted.", stats.drafted),
            ("spec_decode_num_accepted_tokens", "Drafted tokens that were accepted.", stats.accepted),
        ):
            yield "counter", name, meaning, value, {}

    def _adapter_metrics(self) -> Iterator[Metric]:
        """A gateway routes by the first one's labels, and takes its value for their time."""
        from prometheus_client import Metric

        requests, labels = self._requests, {"max_lora": str(self._engine.ready.adapter_slots)}
        for state, counts in (("running", requests.running), ("waiting", requests.waiting)):
            labels[f"{state}_lora_adapters"] = ",".join(
                name for name, index in self._adapters if counts[index]
            )
        metric = Metric("vllm:lora_requests_info", "The adapters in use, in the labels.", "gauge")
        metric.add_sample(metric.name, labels, time.time())
        yield metric
        metric = Metric("nybble:adapter_requests", "Requests that have come for each adapter.", "counter")
        for name, index in self._adapters:
            metric.add_sample(f"{metric.name}_total", self._labels | {"adapter": name}, requests.begun[index])
        yield metric
        metric = Metric("nybble:adapter_swaps", "Times that an adapter has replaced another.", "counter")
        metric.add_sample(f"{metric.name}_total", self._labels, self._engine.stats.adapter_swaps)
        yield metric
