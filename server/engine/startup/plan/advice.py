"""Why a plan does not fit, and which flags would make it. Each is tried before it is offered."""

from __future__ import annotations

import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import msgspec

from ..... import NybbleError
from .....models.config import for_images
from ..checkpoint import as_mixed, as_quantized
from .planner import ASKED_BITS, MemoryPlan, Planner

if TYPE_CHECKING:
    from .....quant.weights.mixed.units import Allocation

RANK_COUNTS = (2, 3, 4, 6, 8, 16)


def gib(nbytes: float) -> str:
    """A size in GiB, or in MiB if it is small."""
    return f"{nbytes / 2**30:.2f} GiB" if nbytes >= 2**30 / 10 else f"{nbytes / 2**20:.1f} MiB"


def shortfall(plan: MemoryPlan) -> str:
    worst = min(plan.ranks, key=lambda rank: rank.spare)
    who = f"rank {plan.ranks.index(worst)}" if len(plan.ranks) > 1 else "the model"
    windows = 0 if plan.limits.all_windowed else worst.window_pool
    parts = [
        f"{gib(worst.weights)} of weights",
        *([f"{gib(worst.adapters)} of adapter slots"] if worst.adapters else []),
        f"{gib(worst.workspace)} of workspace",
        *([f"{gib(worst.overhead)} of overhead"] if worst.overhead else []),
        f"{gib(worst.kv - windows)} for {plan.limits.pool_tokens} tokens of KV",
        *([f"{gib(windows)} for its sliding windows"] if windows else []),
    ]
    if worst.draft:
        parts[0] += f" ({gib(worst.draft)} of them to draft with)"
    if worst.states:
        parts.append(f"{gib(worst.states)} for the recurrent states of a batch of {plan.limits.slots}")
    if worst.snapshots:
        parts.append(f"{gib(worst.snapshots)} for {plan.limits.snapshots} snapshots")
    return f"{who} needs {gib(worst.memory - worst.spare)} and has {gib(worst.memory)}: {', '.join(parts)}"


def suggestions(planner: Planner, plan: MemoryPlan) -> list[str]:
    """Flags, any one line of which is enough."""
    options, info = planner.options, planner.infos[0]
    packed = [name for name, bits in ASKED_BITS.items() if bits < ASKED_BITS[options.kv_cache]]
    kinds: list[list[dict[str, Any]]] = [[{"kv_cache": name} for name in packed]]
    if plan.kv_tokens:
        most = {"session_len": options.session_len or planner.config.context, "kv_tokens": plan.kv_tokens}
        asked = [name for name in most if getattr(options, name)] or ["session_len"]
        kinds.append([{name: min(most[name], plan.kv_tokens) for name in asked}])
    if options.kv_share:
        kinds.append([{"kv_share": share} for share in (0.8, 1) if share > options.kv_share])
    excess = _excess_states(plan)
    if asked_slots := options.max_batch_size:
        sizes = sorted({asked_slots - excess, 64, 8, 1}, reverse=True)
        kinds.append([{"max_batch_size": size} for size in sizes if 0 < size < asked_slots])
    if options.adapter_slots and (held := plan.limits.adapter_slots) > 1:
        kinds.append([{"adapter_slots": held >> halvings} for halvings in range(1, held.bit_length())])
    if options.snapshots:
        kinds.append([{"snapshots": max(options.snapshots - excess, 0)}])
    if (vision := planner.config.vision) and vision.dynamic:
        kinds.append([{"max_image_tokens": count} for count in (2048, 512, 0) if count < vision.tokens])
    if info.has_own_memory:
        kinds.append([{"tp": count} for count in RANK_COUNTS if count > options.tp])
    found = [flags for changes in kinds if (flags := _first_that_fits(planner, changes))]
    if planner.draft and _first_that_fits(planner, [{"speculate": "ngram", "draft_model": None}]):
        flag = "--draft-model" if options.draft_model else "--speculate mtp"
        found.append(f"--speculate ngram, which needs no weights, in place of {flag}")
    if asked_slots and excess and 0 < (usual := _usual_slots(planner)) < asked_slots - excess:
        found.append(f"--max-batch-size {usual}, which leaves more for sessions and the prefix cache")
    if info.has_own_memory:
        withheld = 1 / (options.kv_share or 1) - 1  # for each byte of the pool
        max_bytes = max(rank.memory - rank.spare + withheld * rank.pools for rank in plan.ranks)
        needed = math.ceil(max_bytes / 2**30 * 100) / 100
        found.append(f"--gpu-memory-gib {needed:g}, on a card that has so much free")
    return found


def fits_in_4_bits(planner: Planner) -> bool:
    """Whether the model is yet to be quantized, and would then fit."""
    if not planner.config.quantization:
        with suppress(NybbleError):  # such as widths that no group divides
            config, metadata = as_quantized(planner.options, planner.config, planner.metadata, bits=4)
            return (
                Planner(planner.options, config, metadata, planner.infos, adapters=planner.adapters)
                .plan()
                .fits
            )
    return False


def plan_mixed(planner: Planner, allocation: Allocation) -> MemoryPlan:
    """The same plan, for the checkpoint that `--method mixed` writes with these choices."""
    config, metadata = as_mixed(planner.config, planner.metadata, allocation)
    return Planner(planner.options, config, metadata, planner.infos, planner.draft, planner.adapters).plan()


def require_fit(planner: Planner, plan: MemoryPlan) -> None:
    if not plan.fits:
        smaller = ["a 4-bit checkpoint, which `nybble quantize` writes"] if fits_in_4_bits(planner) else []
        found = [*smaller, *suggestions(planner, plan)] or ["a smaller model"]
        raise NybbleError(f"{shortfall(plan)}. It would fit with " + "; or with ".join(found))


def _excess_states(plan: MemoryPlan) -> int:
    """How many recurrent states too many it has. 0 for a model with none."""
    return max(-(rank.spare * plan.limits.slots // rank.states) if rank.states else 0 for rank in plan.ranks)


def _usual_slots(planner: Planner) -> int:
    """The batch size if none were asked for, or 0 if that does not fit either."""
    options = msgspec.structs.replace(planner.options, max_batch_size=None)
    plan = planner.changed(options).plan()
    return plan.limits.slots if plan.fits else 0


def _first_that_fits(planner: Planner, changes: Iterable[dict[str, Any]]) -> str | None:
    least = replace(planner.infos[0], memory_bytes=min(info.memory_bytes for info in planner.infos))
    for change in changes:
        options = msgspec.structs.replace(planner.options, **change)
        with suppress(NybbleError):  # such as more ranks than heads
            config = for_images(planner.config, change.get("max_image_tokens"))
            if planner.changed(options, config, [least] * options.tp).plan().fits:
                return " ".join(f"--{name.replace('_', '-')} {value}" for name, value in change.items())
    return None
