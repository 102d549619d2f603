"""Which matmul kernel suits a shape, and how it is spread over the card. Pure, so tests need no card."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest

from ..driver import BFLOAT16_ARCH, OVERLAP_ARCH, Card
from ..formats.base import STRIP
from ..spans import MAX_GRAPH_ROWS
from .records import MatrixShape
from .variants import GEMV_TOKENS, GEMV_WARPS, CublasGemm, Gemm, Gemv, Variant, WgmmaGemm, share_of_sm
from .variants import variants as variants

CROSSOVER = 768  # the tokens from which cuBLAS should make up for its dequantizing and its launches
MIN_WGMMA_TOKENS = 32  # with fewer, memory is the limit for either instruction
MAX_GEMM_PLANS, MAX_WGMMA_PLANS = 6, 5  # for one problem: the tuner has time for no more
DECODE_TOKENS = 64  # about where the tensor cores take over from memory as the limit
MAX_GEMV_STRIPS = 64  # for one block, which bounds its sums in shared memory
MIN_PART_RECORDS = 2  # a block with less would spend longer on the fix-up than on its part

# Estimates of an H100's SM, in its clocks. They rank plans, and the tuner replaces them by timing.
MEMORY_BYTES, FILL_BYTES, FIX_UP_BYTES = 13, 128, 48  # in one clock: from DRAM, into a stage, of partial sums
MMA_CLOCKS, DEQUANTIZE_CLOCKS = 1.4, 2.5  # for 16 x 16 weights: to multiply by 8 tokens, and to dequantize
WGMMA_CLOCKS, L2_BYTES = 1.0, 36  # the same with wgmma, which dequantizes meanwhile and can outrun L2
START_CLOCKS = 1500  # of waiting for a block's first bytes
FIX_UP_CLOCKS = 1500  # of waiting for a fence and a counter
FEW_WARPS = 1.3  # how much slower an SM is with under two warps for each of its four schedulers


@dataclass(frozen=True, slots=True)
class MatmulProblem:
    tokens: int
    shape: MatrixShape
    normed: bool  # whether the input is still to be normed, which costs all but the GEMV a launch
    expert_tiles: int = 0  # for a stack of experts: the most that may be in use, each of up to `tokens`

    @staticmethod
    def of(tokens: int, shape: MatrixShape, normed: bool = False, expert_tiles: int = 0) -> MatmulProblem:
        """Counts of tokens that need the same tiles are one problem."""
        if tokens <= GEMV_TOKENS:
            return MatmulProblem(tokens, shape, normed and not shape.format.quantizes_input, expert_tiles)
        return MatmulProblem(-(-tokens // 16) * 16, shape, False, expert_tiles)

    @property
    def size(self) -> int:
        """What grows with the step."""
        return self.expert_tiles or self.tokens

    def resized(self, size: int) -> MatmulProblem:
        return replace(self, expert_tiles=size) if self.expert_tiles else replace(self, tokens=size)

    def __str__(self) -> str:
        """The size comes first, where untimed.py reads it."""
        shape, normed = self.shape, ", normed" * self.normed
        rows = f"{self.expert_tiles} expert tiles of {self.tokens}" if self.expert_tiles else self.tokens
        encoder = ", of an encoder" * shape.of_encoder
        return f"{rows} x {shape.inputs} x {shape.outputs}, {shape.format}{normed}{encoder}"


@dataclass(frozen=True, slots=True)
class MatmulPlan:
    """How one problem is launched. cuBLAS needs only the variant."""

    variant: Variant
    blocks: int = 0
    shared_bytes: int = 0
    stages: int = 0
    whole: int = 0  # the data-parallel blocks, which have a tile each. The others are Stream-K.
    parts: int = 1  # the most blocks that share one tile

    def __str__(self) -> str:
        if isinstance(self.variant, CublasGemm):
            return "cuBLAS"
        if isinstance(self.variant, Gemv):
            return f"GEMV, {self.blocks} blocks, {self.stages} stages"
        stream_k = f", {self.blocks - self.whole} Stream-K" if self.whole < self.blocks else ""
        return f"{self.variant.tile_name}, {self.blocks} blocks{stream_k}"


def candidates(problem: MatmulProblem, card: Card, allowed: Collection[Variant]) -> list[MatmulPlan]:
    """Every plan worth timing, the likeliest to win first. With a tile allowed, there is always one."""
    tiles = [tile for tile in allowed if isinstance(tile, Gemm)]
    gemms = gemm_plans(problem, card, tiles, MAX_GEMM_PLANS)
    # For an encoder, cuBLAS would double the launches, and copy every weight again for each image tile.
    library = [
        MatmulPlan(each) for each in allowed if isinstance(each, CublasGemm) and not problem.shape.of_encoder
    ]
    # It is timed below the crossover too, but a graph has room for only one launch for each matmul.
    first, last = library * (problem.tokens >= CROSSOVER), library * (problem.tokens > MAX_GRAPH_ROWS)
    gemvs = [
        plan
        for gemv in allowed
        if isinstance(gemv, Gemv) and problem.tokens <= GEMV_TOKENS
        for stages in (4, 3, 2)
        if (plan := _gemv_plan(gemv, stages, problem, card)).shared_bytes <= card.shared_bytes
    ]
    # A GEMV must keep memory busy, and should leave half of the SM to the kernel that overlaps it.
    deep = [plan for plan in gemvs if weights_in_flight(plan, card) >= _enough_in_flight(card)]
    room = share_of_sm(card.shared_bytes, 2) if card.arch >= OVERLAP_ARCH else card.shared_bytes
    best = [plan for plan in deep if plan.shared_bytes <= room]
    if card.arch < BFLOAT16_ARCH:  # only warps hide latency there, and the GEMV has the most
        best = gemvs[::-1]
    elif problem.normed:
        best += deep[::-1] + gemvs
    return list(dict.fromkeys([*first, *best, *gemms, *gemvs, *last]))


def wgmma_candidates(problem: MatmulProblem, card: Card, tiles: Sequence[WgmmaGemm]) -> list[MatmulPlan]:
    return gemm_plans(problem, card, tiles, MAX_WGMMA_PLANS) if problem.tokens >= MIN_WGMMA_TOKENS else []


def gemm_plans(problem: MatmulProblem, card: Card, tiles: Sequence[Gemm], most: int) -> list[MatmulPlan]:
    """The likeliest few. The estimates may be wrong, so the largest tiles are there both whole and shared."""
    if problem.expert_tiles:
        return ranked(problem, card, tiles, _grouped_plans)[:most]
    plans = ranked(problem, card, tiles, _tile_plans)
    if len(plans) <= most:
        return plans
    limit = 2 * _clocks(plans[0], problem, card)
    near = [plan for plan in plans if _clocks(plan, problem, card) <= limit]
    tokens = max(_tile_of(plan).tokens for plan in near)
    # Reversed, so that each key ends up with its likeliest plan.
    ways = {(it.variant, it.parts > 1): it for it in reversed(near) if _tile_of(it).tokens == tokens}
    kept = list(dict.fromkeys([plans[0], *ways.values(), *plans]))[:most]
    return [plan for plan in plans if plan in kept]


def ranked(
    problem: MatmulProblem,
    card: Card,
    tiles: Sequence[Gemm],
    plans_of: Callable[[Gemm, MatmulProblem, Card], Iterable[MatmulPlan]],
) -> list[MatmulPlan]:
    """The plans of the least tile that holds the tokens, and with no experts, of the smaller ones."""
    sizes = [tile.tokens for tile in tiles]
    enough = min((size for size in sizes if size >= problem.tokens), default=problem.tokens)
    useful = sorted((tile for tile in tiles if tile.tokens <= enough), key=lambda tile: tile.tokens)

    def rank(plan: MatmulPlan) -> tuple[bool, bool, float]:
        """Reading weights twice wins only if L2 catches it, and a shallow ring only if latency is low."""
        rereads = problem.tokens <= DECODE_TOKENS and _tile_of(plan).tokens < enough
        starves = weights_in_flight(plan, card) < _enough_in_flight(card)
        return rereads, starves and problem.tokens <= DECODE_TOKENS // 2, _clocks(plan, problem, card)

    if problem.expert_tiles:  # how many are in use is not known here, so there is no estimate
        largest = [tile for tile in useful if tile.tokens == useful[-1].tokens]
        in_turn = zip_longest(*(plans_of(tile, problem, card) for tile in largest))
        return [plan for plans in in_turn for plan in plans if plan]
    return sorted((plan for tile in useful for plan in plans_of(tile, problem, card)), key=rank)


def _enough_in_flight(card: Card) -> int:
    """The bytes that each SM must have in flight, to keep such a card's memory busy."""
    return (32 if card.shared_bytes > 100 << 10 else 16) << 10


def _gemv_plan(gemv: Gemv, stages: int, problem: MatmulProblem, card: Card) -> MatmulPlan:
    """A block for each SM, or several waves of them for a very tall matrix.

    Fewer blocks would often end as soon, but an idle SM would draw two blocks of the next kernel.
    """
    shape, tokens, matmuls = problem.shape, problem.tokens, problem.expert_tiles or 1
    least = matmuls * -(-shape.strips // MAX_GEMV_STRIPS)
    blocks = min(matmuls * shape.strips, card.sms * -(-least // card.sms))
    rings = GEMV_WARPS * stages * shape.format.record_bytes
    inputs = tokens * shape.records * shape.format.input_bytes
    sums = (-(-shape.strips // (blocks // matmuls)) + GEMV_WARPS) * tokens * STRIP * 4
    return MatmulPlan(gemv, blocks, rings + inputs + sums, stages)


def _tile_plans(tile: Gemm, problem: MatmulProblem, card: Card) -> Iterator[MatmulPlan]:
    """A tile for each block, and then Stream-K over what would be the last wave or two."""
    tiles, records, wave = tile_count(tile, problem), problem.shape.records, tile.blocks * card.sms
    yield MatmulPlan(tile, tiles, tile.shared_bytes, tile.stages, whole=tiles)
    whole = max(tiles // wave - 1, 0) * wave
    rest = tiles - whole
    most = min(wave, rest * records // MIN_PART_RECORDS)
    # With a multiple of `rest` blocks, none runs through the end of a tile, so each has only one fix-up.
    even = [rest * (limit // rest) for limit in (most, min(most, card.sms), most // 4)]
    for stream_k in dict.fromkeys([*even, most, min(most, card.sms)]):
        if stream_k and rest % stream_k:  # or no tile would be shared
            parts = stream_k // rest if stream_k % rest == 0 else -(-stream_k // rest) + 1
            yield MatmulPlan(tile, whole + stream_k, tile.shared_bytes, tile.stages, whole, parts)


def _grouped_plans(tile: Gemm, problem: MatmulProblem, card: Card) -> Iterator[MatmulPlan]:
    """For the most expert tiles: the kernel scales it down to those in use.

    Small ones are many short GEMM tiles, which one ring should run through without a pause. Large ones often
    share an expert, whose weights L2 can serve to all of them if they run side by side.
    """
    tiles, wave = tile_count(tile, problem), tile.blocks * card.sms
    waves = max(tiles // wave - 1, 0) * wave
    wholes = (waves, 0) if problem.tokens > DECODE_TOKENS else (0, waves)
    # The last way shares no tile: its one Stream-K block gets the last in use.
    for whole, stream_k in dict.fromkeys([*((each, wave) for each in wholes), (0, card.sms), (tiles - 1, 1)]):
        if (tiles - whole) * problem.shape.records * (stream_k + 1) < 2**32:  # the kernel's arithmetic
            yield MatmulPlan(tile, whole + stream_k, tile.shared_bytes, tile.stages, whole, parts=stream_k)


def _tile_of(plan: MatmulPlan) -> Gemm:
    assert isinstance(plan.variant, Gemm)
    return plan.variant


def tile_count(tile: Gemm, problem: MatmulProblem) -> int:
    across = (problem.expert_tiles or 1) * -(-problem.tokens // tile.tokens)
    return across * -(-problem.shape.strips // tile.strips)


def _busiest_records(plan: MatmulPlan, tile: Gemm, problem: MatmulProblem, card: Card) -> int:
    """The records of a tile that the busiest SM takes, if blocks are spread evenly."""
    records, stream_k = problem.shape.records, plan.blocks - plan.whole
    own = -(-plan.whole // card.sms) * records
    if stream_k:
        own += -(-stream_k // card.sms) * -(-(tile_count(tile, problem) - plan.whole) * records // stream_k)
    return own


def busy_share(plan: MatmulPlan, problem: MatmulProblem, card: Card) -> float:
    """The work of the average SM as a share of the busiest one's."""
    if isinstance(plan.variant, Gemm):
        work = tile_count(plan.variant, problem) * problem.shape.records
        return work / card.sms / _busiest_records(plan, plan.variant, problem, card)
    strips, matmuls = problem.shape.strips, problem.expert_tiles or 1
    busiest = -(-plan.blocks // card.sms) * -(-strips // (plan.blocks // matmuls))
    return matmuls * strips / card.sms / busiest


def weights_in_flight(plan: MatmulPlan, card: Card) -> int:
    """The bytes that a busy SM has in flight while it multiplies."""
    variant, strips, in_use = plan.variant, GEMV_WARPS, 1
    if isinstance(variant, Gemm):
        strips = variant.strips * min(variant.blocks, -(-plan.blocks // card.sms))
        in_use = variant.stages_in_use
    return (plan.stages - in_use) * strips * variant.format.record_bytes


def _clocks(plan: MatmulPlan, problem: MatmulProblem, card: Card) -> float:
    """The busiest SM's time. A record takes the longer of its reading and its arithmetic."""
    tile, format = _tile_of(plan), problem.shape.format
    fragments = tile.strips * format.input_bytes // 32
    dequantize = DEQUANTIZE_CLOCKS * tile.token_warps * format.dequantizes
    multiply = fragments * (MMA_CLOCKS * tile.tokens / 8 + dequantize)
    if tile.warps < 8 and plan.blocks <= card.sms:
        multiply *= FEW_WARPS
    rate = min(MEMORY_BYTES, weights_in_flight(plan, card) / START_CLOCKS)
    read = tile.strips * format.record_bytes / rate / -(-problem.tokens // tile.tokens)
    record = max(read, multiply + tile.stage_bytes / FILL_BYTES)
    if isinstance(tile, WgmmaGemm):
        multiply = fragments * max(WGMMA_CLOCKS * tile.tokens / 8, dequantize)
        record = max(read, multiply, tile.stage_bytes / L2_BYTES)
    fix_up = FIX_UP_CLOCKS + (1 + plan.parts) * tile.sum_bytes / FIX_UP_BYTES if plan.parts > 1 else 0
    starts = -(-plan.blocks // (tile.blocks * card.sms)) * START_CLOCKS
    return _busiest_records(plan, tile, problem, card) * record + starts + fix_up
