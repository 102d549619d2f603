"""`nybble bench kernels`: each operation of a step on its own, at a model's shapes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, product
from pathlib import Path
from typing import Any

import click
import msgspec

from ... import NybbleError
from ...gpu.backend import GPU, Backend
from ...gpu.cuda import tuned
from ...gpu.device import Capacity, Device, KernelNeeds, MatmulUse
from ...gpu.formats.base import WeightFormat
from ...gpu.formats.dense import DENSE, common_format
from ...gpu.formats.int4 import Int4Format
from ...gpu.kv_cache import PLAIN
from ...gpu.sampling import Sampling
from ...gpu.spans import PAGE_TOKENS
from ...models.blocks.latent_attention import LatentAttentionConfig
from ...models.checkpoint.random_weights import RandomWeights
from ...models.checkpoint.reader import open_weights
from ...models.config import ModelConfig, read_config
from ...models.decoder import Decoder, LoadedModel, capacity_of
from ...models.matmul_uses import HEAD, matmul_uses
from ...models.sharding import whole
from ...models.weights import ModelWeights
from ...server.engine.ipc.messages import DtypeName
from ...server.engine.startup.plan.planner import needs_range
from . import workloads
from .ceilings import Ceilings, measure_ceilings
from .flags import counts
from .formats import SCALED, format_names, in_format
from .kernel_rows import KernelRow, kernel_panels, layer_rows
from .peer_process import PeerCase, Peers
from .plot import draw
from .report import BenchSetup, model_flags
from .step_parts import matrix_bytes
from .tables import json_text
from .timing import cold_copies, is_gpu, seconds_each
from .workloads import Copies, Workload

KV_FORMATS = {PLAIN: "", 8: " int8", 4: " int4"}
SAMPLINGS = {"sample greedy": Sampling(temperature=0), "sample top-p": Sampling(top_p=0.9)}
MAX_INT4_TOKENS = 256  # torch's kernel is for small batches, and far beyond them it takes seconds
SMALL_VOCAB = 512  # unless the LM head is under test, since a real one takes seconds to load
SQUARE_SIDE = 8192  # of the product at which cuBLAS does its best
SQUARE = {"peer": "dense", "tokens": SQUARE_SIDE, "outputs": SQUARE_SIDE, "inputs": SQUARE_SIDE}


@dataclass(frozen=True, slots=True)
class KernelCase:
    name: str
    tokens: int
    prepare: Callable[[], Workload]
    for_peers: Sequence[PeerCase] = ()


@click.command()
@model_flags
@click.option(
    "--tokens",
    type=counts,
    metavar="N,N,...",
    help="Tokens in a step. Default: 1,8,16,64,256,2048 on a GPU, and 1,16 elsewhere.",
)
@click.option("--only", default="", metavar="TEXT", help="Time only the rows with this in their name.")
@click.option(
    "--formats",
    type=format_names,
    metavar="NAME,...",
    help=f"Also time a layer's matmuls with random weights in these formats: all, or of {', '.join(SCALED)}.",
)
def kernels(
    tokens: list[int] | None,
    only: str,
    formats: list[str] | None,
    plot: Path | None,
    as_json: bool,
    **flags: Any,
) -> None:
    """Time each operation of a step on its own, at the shapes of MODEL.

    MODEL is a folder or a Hugging Face id. With --random-weights it may be just a config.json.
    """
    setup = BenchSetup.of(**flags)
    backend, options = setup.backend, setup.options
    tokens = tokens or ([1, 8, 16, 64, 256, 2048] if is_gpu(backend) else [1, 16])
    config = read_config(folder := Path(options.folder))
    weights = RandomWeights(config) if options.random_weights else open_weights(folder, config)
    others = [SCALED[name] for name in formats or ()]
    device = open_device(
        backend, config, weights, options.dtype, max(tokens), others, tuned_winners=options.tune
    )
    device.set_overlap(options.pdl)

    rows, asked = list[KernelRow](), list[tuple[KernelRow, PeerCase]]()
    copies, layer = partial(cold_copies, backend), _first_layer_projections(config)
    cases = chain(
        _matmul_cases(device, first_layer_uses(device, config, weights), layer, tokens, only, copies),
        _kv_b_cases(device, config, tokens, only, copies),
        *(_format_cases(device, config, name, tokens, only, copies) for name in formats or ()),
        (case for case in _other_cases(device, tokens, setup.context, copies) if only in case.name),
    )
    for case in cases:
        with device.scratch():
            work = case.prepare()
            seconds = seconds_each(backend, work.launches)
        rows.append(KernelRow(case.name, case.tokens, work.nbytes, work.flops, seconds * 1e6))
        asked += [(rows[-1], each) for each in case.for_peers]
    if not rows:
        raise NybbleError(f"no kernel has {only!r} in its name: try layer, attention, sample or gate_up")

    ceilings = _ask_peers(setup.peers, asked, measure_ceilings(backend).of(device, config))
    for suffix in ("", *(f" {name}" for name in formats or ())):
        rows += layer_rows(rows, layer, suffix)
    for row in rows:
        row.floor_microseconds = ceilings.floor(row.bytes, row.flops) * 1e6
    report = setup.report(device, ceilings, rows)
    click.echo(json_text(report) if as_json else report.table())
    if plot:
        draw(plot, [report.title, report.warning], kernel_panels(report))


def _ask_peers(peers: Peers, asked: list[tuple[KernelRow, PeerCase]], ceilings: Ceilings) -> Ceilings:
    """Enter their times in the rows. cuBLAS may raise the matrix rate: it has instructions that we lack."""
    square = [SQUARE] if peers.on_gpu else []
    times = peers.seconds("operations.py", [*(case for _, case in asked), *square])
    for (row, case), seconds in zip(asked, times, strict=False):
        if seconds:
            row.peers[case["peer"]] = seconds * 1e6
    if square and times[-1]:
        return msgspec.structs.replace(
            ceilings, tflops=max(ceilings.tflops, 2e-12 * SQUARE_SIDE**3 / times[-1])
        )
    return ceilings


def open_device(
    backend: Backend,
    config: ModelConfig,
    weights: ModelWeights,
    asked: DtypeName,
    rows: int,
    other_formats: Sequence[WeightFormat] = (),
    *,
    tuned_winners: bool = False,
) -> Device:
    """It tunes nothing, but may use the winners that a server or `bench tune` has stored."""
    dtype = backend.describe().dtype(asked, needs_range(config, weights))
    formats = {DENSE, config.weight_format.on_cuda, *other_formats}
    device = backend.open_device(
        needs := KernelNeeds(dtype, capacity_for(config, rows), formats, list(KV_FORMATS))
    )
    if tuned_winners and (tuner := backend.tuner(needs)):
        tuner.finish(tuned.read(tuner.name))
    return device


def capacity_for(config: ModelConfig, rows: int, *, any_format: bool = False) -> Capacity:
    slots = min(rows, GPU.slots)
    return capacity_of(config, rows, slots, slots, any_format=any_format)


def first_layer_uses(device: Device, config: ModelConfig, weights: ModelWeights) -> dict[str, MatmulUse]:
    """Load the head and the first layer. Of a hybrid, load up to the first layer of its other kind."""
    mixers = [type(layer[0]) for layer in config.layers]
    layers = config.layers[: 1 + max(map(mixers.index, mixers))]
    loaded = LoadedModel(device, weights, whole(replace(config, layers=layers)))
    return {use.name: use for use in matmul_uses(Decoder(device, loaded), weights) if use.name != "router"}


def _first_layer_projections(config: ModelConfig) -> list[str]:
    blocks = (each for block in config.layers[0] for each in (block, *block.experts[:1]))
    return [name for block in blocks for name in block.projections if name != "router"]


def _format_cases(
    device: Device, config: ModelConfig, name: str, tokens: Sequence[int], only: str, copies: Copies
) -> Iterator[KernelCase]:
    small = replace(in_format(config, SCALED[name]), vocab_size=SMALL_VOCAB)
    layer = [f"{each} {name}" for each in _first_layer_projections(config)]
    with device.scratch():
        uses = first_layer_uses(device, small, RandomWeights(small))
        named = {f"{each} {name}": use for each, use in uses.items() if each != HEAD}
        yield from _matmul_cases(device, named, layer, tokens, only, copies)


def _matmul_cases(
    device: Device,
    uses: dict[str, MatmulUse],
    layer: Sequence[str],
    tokens: Sequence[int],
    only: str,
    copies: Copies,
) -> Iterator[KernelCase]:
    """A matrix's copies are freed once its last case has been taken."""
    for name, use in uses.items():
        if only in name or (only == "layer" and name in layer):
            with device.scratch():
                yield from _cases_of_matrix(device, name, use, tokens, copies)


def _kv_b_cases(
    device: Device, config: ModelConfig, tokens: Sequence[int], only: str, copies: Copies
) -> Iterator[KernelCase]:
    if isinstance(block := config.layers[0][0], LatentAttentionConfig) and (
        only in "kv_b" or only == "layer"
    ):
        yield from (KernelCase("kv_b", n, partial(workloads.kv_b, device, block, n, copies)) for n in tokens)


def _cases_of_matrix(
    device: Device, name: str, use: MatmulUse, tokens: Sequence[int], copies: Copies
) -> Iterator[KernelCase]:
    format, gated = common_format(use.parts), use.epilogues[0].gated
    nbytes = matrix_bytes(use.matrix)
    matrices = [use.matrix, *(device.load_matrix(use.parts, gated=gated) for _ in range(copies(nbytes) - 1))]
    for count in (count for count in tokens if count <= use.max_rows):
        sizes = {"tokens": count, "outputs": use.matrix.outputs, "inputs": use.matrix.inputs}
        for_peers = [{"peer": "dense", **sizes}]
        if isinstance(format, Int4Format) and count <= MAX_INT4_TOKENS:
            for_peers.append({"peer": "int4", **sizes, "group": format.group_size})
        if format.quantizes_input:
            for_peers.append({"peer": "int8", **sizes})
        yield KernelCase(
            name, count, partial(workloads.matmul, device, use, matrices, nbytes, count), for_peers
        )


def _other_cases(device: Device, tokens: Sequence[int], context: int, copies: Copies) -> Iterator[KernelCase]:
    """Decoding and sampling take a token from each of many requests, and prefill takes the last of one."""
    capacity = device.capacity

    def attention(phase: str, shape: int, bits: int, requests: int, start: int, stop: int) -> KernelCase:
        own = capacity.attention[shape]
        prepare = partial(workloads.attention, device, bits, requests, start, stop, copies, shape)
        fused = {"peer": "attention", "requests": requests, "start": start, "stop": stop}
        fused |= {"heads": own.heads, "kv_heads": own.kv_heads, "head_size": own.head_size}
        which = f", {own}{f', window {own.window}' * bool(own.window)}" * (len(capacity.attention) > 1)
        name, comparable = f"attention {phase}{KV_FORMATS[bits]}{which}", bits == PLAIN and not own.latent
        return KernelCase(name, requests * (stop - start), prepare, [fused] if comparable else [])

    batches = [count for count in tokens if count <= capacity.slots]
    for count in tokens:
        yield KernelCase("add_norm", count, partial(workloads.add_norm, device, capacity.hidden, count))
    for shape, bits in product(range(len(capacity.attention)), KV_FORMATS):
        for count in batches:
            yield attention("decode", shape, bits, count, context - 1, context)
        for count in (count for count in tokens if count > 1):
            yield attention("prefill", shape, bits, 1, max(context - count, 0), max(context, count))
    if capacity.delta_value_heads:
        steps = [("decode", count, 1) for count in batches] + [("prefill", 1, n) for n in tokens if n > 1]
        for phase, requests, length in steps:
            prepare = partial(
                workloads.delta_net, device, requests, PAGE_TOKENS, PAGE_TOKENS + length, copies
            )
            yield KernelCase(f"delta net {phase}", requests * length, prepare)
    for name, sampling in SAMPLINGS.items():
        for count in batches:
            prepare = partial(workloads.sample, device, capacity.vocab_size, sampling, count)
            yield KernelCase(name, count, prepare)
