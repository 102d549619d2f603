"""The slots that hold adapters on a device, and each adapter on the host, ready to be copied into one."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...gpu.device import Array, Device, Matrix, upload
from ...gpu.formats.base import Cut, Floats
from ...gpu.lora import (
    BASE,
    COLUMN_STEP,
    FACTOR,
    RANK_STEP,
    Lora,
    LoraCapacity,
    SegmentWriter,
    first_columns,
    padded,
)
from ..blocks.step import StepAdapters
from ..checkpoint.folded import ChannelScales
from ..checkpoint.locations import MatrixLocation
from ..decoder import LoadedModel
from ..weights import ModelWeights
from .adapter import Adapter, Update, adaptable
from .rescaled import needs_scales

Part = tuple[MatrixLocation, Cut]  # of a matmul, and this rank's share of it


class _Packed(NamedTuple):
    """One adapter for one matmul, as a slot holds it, with only the rows that are read."""

    a: list[NDArray[Any]]
    b: NDArray[Any]
    factors: NDArray[Any]


def lora_capacity(adapters: Sequence[Adapter], slots: int) -> LoraCapacity:
    rank = max(len(update.a) for adapter in adapters for update in adapter.updates.values())
    shared = [each.module for each in adaptable(adapters[0].config) if each.role.startswith("shared_")]
    adapts_shared = any(module in adapter.updates for adapter in adapters for module in shared)
    return LoraCapacity(slots, padded(rank, RANK_STEP), adapts_shared)


class AdapterPool:
    """A matmul has room for the largest rank that any adapter gives it. One that none adapts has no room."""

    def __init__(self, device: Device, loaded: LoadedModel, adapters: Sequence[Adapter]) -> None:
        assert device.capacity.lora
        self._device, self._adapters, slots = device, adapters, device.capacity.lora.slots
        self._matmuls: list[tuple[Lora[Array], list[Part]]] = []
        self._loras: dict[int, Lora[Array]] = {}
        self._packed: list[list[_Packed]] = []
        self.slot_bytes = self.host_bytes = widest = 0
        for matrix, parts in _matmuls(loaded, adapters[0]):
            ranks = [[padded(_rank(adapter, part), RANK_STEP) for part, _ in parts] for adapter in adapters]
            if not (rank := max(map(max, ranks))):
                continue
            widths = tuple(len(cut.outputs) for _, cut in parts)
            inputs, columns = padded(len(parts[0][1].inputs), COLUMN_STEP), first_columns(widths)[-1]
            a = device.empty((slots, len(parts), rank, inputs), device.kv_dtype)
            b = device.empty((slots, rank, columns), device.kv_dtype)
            lora = Lora(a, b, upload(device, np.zeros((slots, len(parts)), FACTOR)), widths)
            self._matmuls.append((lora, parts))
            self._loras[id(matrix)], widest = lora, max(widest, columns)
            self.slot_bytes += (a.nbytes + b.nbytes + lora.factors.nbytes) // slots
            self.host_bytes += sum(sum(own) * inputs + max(own) * columns for own in ranks) * a.dtype.itemsize
        self._sums = device.empty((device.capacity.rows * widest,), np.float32)
        self._writer = SegmentWriter(device.capacity.rows, slots)
        self._segments = upload(device, self._writer.buffer)

    def read(self, weights: ModelWeights) -> None:
        """Copy this rank's part of every adapter out of its file, into `host_bytes` of memory."""
        bases = dict.fromkeys(adapter.base for adapter in self._adapters)
        rescaled = {base for base in bases if needs_scales(base, weights)}
        scales_of, self._packed = lru_cache(1)(weights.folded_scales), [[] for _ in self._adapters]
        for lora, parts in self._matmuls:
            scales = (rescaled and scales_of(parts[0][0].layer)) or {}
            for adapter, packed in zip(self._adapters, self._packed, strict=True):
                own = scales if adapter.base in rescaled else {}
                packed.append(_pack(lora, [_as_loaded(adapter, weights, own, *part) for part in parts]))

    def load(self, slot: int, index: int) -> None:
        """Enqueue the copy of an adapter into a slot. Steps that are already enqueued see the old one."""
        write = self._device.write
        for (lora, _), packed in zip(self._matmuls, self._packed[index], strict=True):
            write(lora.factors[slot], packed.factors)
            for part, a in enumerate(packed.a):
                write(lora.a[slot][part][: len(a)], a)
            write(lora.b[slot][: len(packed.b)], packed.b)

    def begin_step(self, runs: Sequence[tuple[int, int]]) -> bool:
        """From the slot, or BASE, and the number of rows of each span. False if none has an adapter."""
        if all(slot == BASE for slot, _ in runs):
            return False
        message = self._writer.write(runs)
        self._device.write(self._segments[: len(message)], message)
        return True

    def for_step(self, rows: int) -> StepAdapters:
        """It serves any step of up to so many rows, so a graph can keep it."""
        return StepAdapters(self._writer.views(self._segments, rows), self._loras, self._sums)


def _matmuls(loaded: LoadedModel, adapter: Adapter) -> Iterator[tuple[Matrix, list[Part]]]:
    whole = adapter.config
    for layer, blocks in enumerate(loaded.layers):
        for block, full, own in zip(
            blocks, whole.layers[layer], loaded.shard.config.layers[layer], strict=True
        ):
            for name, matrix in block.matrices.items():
                if all(role in own.matrices for role in own.roles(name)):  # not the experts' stacks
                    locations = (MatrixLocation(whole, layer, full, role) for role in own.roles(name))
                    yield matrix, [(each, own.matrices[each.role].cut) for each in locations]


def _rank(adapter: Adapter, location: MatrixLocation) -> int:
    return len(update.a) if (update := adapter.updates.get(location.module)) else 0


def _as_loaded(
    adapter: Adapter,
    weights: ModelWeights,
    scales: Mapping[str, ChannelScales],
    location: MatrixLocation,
    cut: Cut,
) -> Update | None:
    """A's inputs and B's outputs follow those of the base's matrix: rescaled, reordered and cut."""
    if not (update := adapter.updates.get(location.module)):
        return None
    a, b = update.a.astype(np.float32), update.b[location.rows()].astype(np.float32)
    if own := scales.get(location.role):
        a, b = a * own.inputs, b * own.outputs[:, None]
    if (order := weights.channel_order(location)) is not None:
        a, b = (a[:, order], b) if location.role == "down" else (a, b[order])
    return Update(
        a[:, cut.inputs.start : cut.inputs.stop], b[cut.outputs.start : cut.outputs.stop], update.scale
    )


def _pack(lora: Lora[Array], updates: list[Update | None]) -> _Packed:
    ranks = [padded(len(update.a), RANK_STEP) if update else 0 for update in updates]
    a = [np.zeros((rank, lora.a.shape[3]), lora.a.dtype) for rank in ranks]
    packed = _Packed(a, np.zeros((max(ranks), lora.b.shape[2]), lora.b.dtype), np.zeros(len(a), FACTOR))
    for part, update in enumerate(updates):
        if update:
            (rank, inputs), first = update.a.shape, lora.columns[part]
            a_unit, b_unit = _unit(update.a), _unit(update.b)
            a[part][:rank, :inputs] = update.a / a_unit
            packed.b[:rank, first : first + len(update.b)] = update.b.T / b_unit
            packed.factors[part] = rank, update.scale * a_unit * b_unit
    return packed


def _unit(values: Floats) -> float:
    """The power of two just above them all, so that dividing by it is exact."""
    return float(2.0 ** np.clip(np.frexp(np.abs(values).max())[1], -126, 127))
