"""The runner's LoRA adapters. It copies each to the slot that it was given, and marks a step's rows."""

from __future__ import annotations

from collections.abc import Sequence

from ...gpu.lora import BASE
from ...gpu.spans import Span
from ...models.adapters.pool import AdapterPool
from .request import SlottedAdapter


class ResidentAdapters:
    def __init__(self, pool: AdapterPool) -> None:
        self.pool = pool
        self._held: dict[int, int] = {}  # the adapter in each adapter slot
        self._slot_for: dict[int, int] = {}  # the adapter slot of each choice's slot

    def load(self, wanted: SlottedAdapter) -> None:
        """In order with the steps, so those that are already enqueued read what the slot held."""
        if self._held.get(wanted.slot) != wanted.adapter:
            self.pool.load(wanted.slot, wanted.adapter)
            self._held[wanted.slot] = wanted.adapter

    def admit(self, slot: int, adapter: SlottedAdapter | None) -> None:
        if adapter:
            self.load(adapter)
        self._slot_for[slot] = adapter.slot if adapter else BASE

    def begin_step(self, spans: Sequence[Span]) -> bool:
        """Whether any of its rows has an adapter."""
        slot_for = self._slot_for
        return self.pool.begin_step(
            [(slot_for.get(each.slot, BASE), each.stop - each.start) for each in spans]
        )
