"""Merges the replicas' Prometheus metrics."""

from __future__ import annotations

from collections.abc import Mapping
from types import SimpleNamespace

from prometheus_client import Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families


def merged_metrics(expositions: Mapping[str, str], *own: Metric) -> bytes:
    """Samples are labelled with their replica, and not added up: a sum would fall when one was replaced."""
    merged: dict[str, Metric] = {}
    sources = {name: [*text_string_to_metric_families(text)] for name, text in expositions.items()}
    for replica, families in (sources | {"gateway": [*own]}).items():
        for family in families:
            into = merged.setdefault(family.name, Metric(family.name, family.documentation, family.type))
            for sample in family.samples:
                into.add_sample(sample.name, {**sample.labels, "replica": replica}, sample.value)
    return generate_latest(SimpleNamespace(collect=merged.values))
