"""`nybble plan`: whether a model fits, with no GPU and no weights."""

from __future__ import annotations

import math
import shlex
from dataclasses import asdict
from typing import Any, get_args

import click
import msgspec

from ..gpu.backend import DeviceInfo
from ..gpu.cuda.backend import GpuInfo
from ..gpu.cuda.detect import why_no_gpu
from ..gpu.driver import SHARED_BYTES, Card
from ..gpu.spans import PAGE_TOKENS, pages_for
from ..quant.weights.layerwise import Method
from ..quant.weights.mixed.units import list_units
from ..server.adapters import resolve_served
from ..server.engine.ipc.messages import EngineOptions
from ..server.engine.startup.checkpoint import as_quantized, config_of, metadata_of
from ..server.engine.startup.plan.advice import fits_in_4_bits, gib, plan_mixed, shortfall, suggestions
from ..server.engine.startup.plan.planner import MIN_TOKENS, MemoryPlan, Planner
from ..server.engine.startup.plan.reservation import device_info
from ..server.engine.startup.start import backend_for
from .bench.tables import json_text
from .options import engine_flags

# No card that we know needs more workspace than this one.
ASSUMED_CARD = Card("an H100", 90, 132, SHARED_BYTES[90], "", graph_launch_bytes=10 << 10)
ASSUMED_GIB = 79.1
COLUMNS = ("weights", "adapters", "workspace", "overhead", "states", "snapshots", "kv")
# Those that `quantize` takes too.
CARD_FLAGS = ("gpu_memory_gib", "session_len", "kv_tokens", "kv_cache", "max_batch_size", "tp")
USUAL_SESSION = 8192  # that `quantize` leaves room for on a card, unless it is told


@click.command()
@click.argument("model")
@click.option("--json", "as_json", is_flag=True, help="Print the plan as JSON, with sizes in bytes.")
@click.option(
    "--quantize",
    "method",
    type=click.Choice([each for each in get_args(Method) if each != "mixed"], case_sensitive=False),
    help="Plan a model in 16 bits as `nybble quantize` would write it, with this --method.",
)
@engine_flags
def plan(model: str, as_json: bool, method: Method | None, **flags: Any) -> None:
    """Show what `serve` would allocate, and whether that fits. It takes any flag that `serve` does.

    It plans for cards of --gpu-memory-gib; without that, for this machine's, or if it has none, for H100s.
    """
    options = resolve_served(EngineOptions(folder=model, **flags), weights=False, tokenizer=False)
    config = config_of(options)
    metadata = metadata_of(options, config)
    source = "ORIGINAL" if config.quantization else shlex.quote(model)
    if method:
        config, metadata = as_quantized(options, config, metadata, 8 if method == "smooth" else 4)
        model = f"{model}, as {config.quantization},"
    infos, where = planned_devices(options)
    planner = Planner(options, config, metadata, infos)
    planned = planner.plan()
    ways = [] if planned.fits else suggestions(planner, planned)
    card = None if planned.fits else _mixed_flags(planner)
    command = card and f"nybble quantize {source} --work-dir DIR --method mixed {card}"
    if not planned.fits and fits_in_4_bits(planner):
        ways.insert(0, "--quantize awq, which plans the 4-bit checkpoint that `nybble quantize` would write")
    if as_json:
        click.echo(json_text(_figures(planned, ways) | {"quantize_command": command}))
    else:
        click.echo("\n".join([f"{model} on {where}", "", *_table(planned), "", *_conclusion(planned, ways)]))
        if command:
            given = ", from the ORIGINAL in 16 bits" * (source == "ORIGINAL")
            click.echo(f"This writes the most accurate checkpoint that fits{given}:\n  {command}")


def _mixed_flags(planner: Planner) -> str | None:
    """Those with which `quantize` fits the model to these cards, if it can and it takes all the options."""
    options, usual = planner.options, EngineOptions(folder=planner.options.folder)
    flags = {name: value for name in CARD_FLAGS if (value := getattr(options, name)) != getattr(usual, name)}
    of_machine = {name: getattr(options, name) for name in ("device", "devices", "arch", "gpu_memory_share")}
    if not planner.infos[0].has_own_memory or options != msgspec.structs.replace(
        usual, **flags, **of_machine
    ):
        return None
    memory = min(info.memory_bytes for info in planner.infos)
    least = options.gpu_memory_gib or 0
    if int(least * 2**30) != memory:
        least = math.floor(memory / 2**30 * 100) / 100
    sessions = [{"session_len": min(planner.config.context, most)} for most in (USUAL_SESSION, MIN_TOKENS)]
    units = list_units(planner.config, tied=planner.metadata.head() is None)
    for session in [{}] if options.session_len or options.kv_tokens else sessions:
        own = msgspec.structs.replace(usual, **(asked := flags | {"gpu_memory_gib": least} | session))
        trial = Planner(own, planner.config, planner.metadata, planned_devices(own)[0])
        if least and plan_mixed(trial, {unit: unit.choices[0] for unit in units}).fits:
            return " ".join(f"--{name.replace('_', '-')} {value}" for name, value in asked.items())
    return None


def planned_devices(options: EngineOptions) -> tuple[list[DeviceInfo], str]:
    """And words for them. As in `serve`, the lower of --gpu-memory-gib and --gpu-memory-share holds."""
    ranks = f"{options.tp} rank{'s' * (options.tp > 1)}"
    if options.device in ("auto", "cuda") and (options.gpu_memory_gib or why_no_gpu()):
        card = ASSUMED_CARD.standing_in_for(options.arch or 90) if (options.arch or 0) <= 90 else ASSUMED_CARD
        size = options.gpu_memory_gib or ASSUMED_GIB
        assumed = "" if options.gpu_memory_gib else f", as {ASSUMED_CARD.name} has (see --gpu-memory-gib)"
        if share := options.gpu_memory_share:
            whole, whose = _whole_card(options)
            if share * whole < size:
                size, assumed = share * whole, f", that share of {whose} (see --gpu-memory-gib)"
        info = GpuInfo(card.name, int(size * 2**30), card)
        return [info] * options.tp, f"{ranks} of {size:g} GiB{assumed}"
    backends = {index: backend_for(options, index) for index in set(options.cards)}
    infos = [device_info(backends[index], options, rank) for rank, index in enumerate(options.cards)]
    return infos, f"{ranks} of {infos[0].name}"


def _whole_card(options: EngineOptions) -> tuple[float, str]:
    """The GiB that --gpu-memory-share is a share of, and whose they are."""
    if not why_no_gpu():
        return backend_for(options, options.cards[0]).total_bytes() / 2**30, "this machine's card"
    if (options.gpu_memory_gib or 0) > ASSUMED_GIB:
        return options.gpu_memory_gib or 0, "a card of that size"
    return ASSUMED_GIB, ASSUMED_CARD.name


def _figures(planned: MemoryPlan, ways: list[str]) -> dict[str, Any]:
    limits = planned.limits
    return {
        "fits": planned.fits,
        "kv_tokens": planned.kv_tokens,
        "window_tokens": limits.window_pages * PAGE_TOKENS,
        "session_len": limits.session_len,
        "max_batch_size": limits.slots,
        "snapshots": limits.snapshots,
        "adapter_slots": limits.adapter_slots,
        "step_tokens": limits.tokens_beside_decodes,
        "prefill_step_tokens": limits.step_tokens,
        "graph_tokens": limits.graph_rows,
        "embedding_on_host": planned.embedding_on_host,
        "ranks": [{f"{name}_bytes": size for name, size in asdict(rank).items()} for rank in planned.ranks],
        "remedies": ways,
    }


def _table(planned: MemoryPlan) -> list[str]:
    columns = [name for name in COLUMNS if planned.ranks[0].states or name not in ("states", "snapshots")]
    columns = [name for name in columns if planned.limits.adapters or name != "adapters"]
    rows = [["rank", *columns[:-1], "KV", "total", "of"]]
    for index, rank in enumerate(planned.ranks):
        sizes = [*(getattr(rank, name) for name in columns), rank.memory - rank.spare, rank.memory]
        rows.append([str(index), *map(gib, sizes)])
    return [row[0].rjust(4) + "".join(cell.rjust(12) for cell in row[1:]) for row in rows]


def _conclusion(planned: MemoryPlan, ways: list[str]) -> list[str]:
    limits = planned.limits
    lines = [f"fits: {'yes' if planned.fits else 'no'}", f"kv_tokens: {planned.kv_tokens}"]
    if not planned.fits:
        lines.append(f"Even with the smallest sizes, {shortfall(planned)}.")
        return [*lines, *(["It would fit with any one of:"] if ways else []), *(f"  {way}" for way in ways)]
    steps = f"{limits.mixed_tokens}, or with no decodes " * bool(limits.mixed_tokens) + str(
        limits.step_tokens
    )
    lines.append(f"Sessions of {limits.session_len} tokens, batches of {limits.slots}, steps of {steps}.")
    if limits.window:
        lines.append(_windows(planned))
    if states := planned.ranks[0].states:
        cache = (
            f"keeps {limits.snapshots} snapshots of them" if limits.snapshots else "is off: see --snapshots"
        )
        size = f"{gib(states / limits.slots)} of recurrent states{' on rank 0' * (len(planned.ranks) > 1)}"
        lines.append(f"Each request has {size}. The prefix cache {cache}.")
    if limits.adapters:
        copies = gib(sum(rank.adapters_on_host for rank in planned.ranks))
        held = f"{limits.adapter_slots} of {limits.adapters}"
        lines.append(f"Adapters: {held} on the device at once, and all on the host, in {copies}.")
    if encoder := planned.ranks[0].encoder:
        lines.append(f"Each rank's weights include the vision encoder, with its buffers: {gib(encoder)}.")
    if (first := planned.ranks[0]).draft:
        where = " on rank 0" * (len(planned.ranks) > 1)
        lines.append(
            f"Drafting takes {gib(first.draft)} of the weights and {gib(first.draft_kv)} of the KV{where}."
        )
    if planned.embedding_on_host:
        lines.append(f"The embedding stays on the host: {gib(planned.ranks[0].on_host)} for each rank.")
    elif on_host := planned.ranks[0].on_host:
        lines.append(f"The per-layer embeddings stay on the host: {gib(on_host)} for each rank.")
    return lines


def _windows(planned: MemoryPlan) -> str:
    limits, rank = planned.limits, planned.ranks[0]
    requests = limits.window_pages // min(limits.pages_behind + 1, pages_for(limits.session_len))
    enough = f"enough for {requests} long request{'s' * (requests > 1)} at once"
    if limits.all_windowed:
        return f"Every layer keeps only a request's last {limits.window} tokens, so the KV pool is {enough}."
    return (
        f"Sliding-window layers keep only a request's last {limits.window} tokens, in a pool of their own: "
        f"{limits.window_pages * PAGE_TOKENS} tokens, {enough}. It is {gib(rank.window_pool)} of the KV"
        f"{' on rank 0' * (len(planned.ranks) > 1)}, and kv_tokens is the other layers' pool."
    )
