"""Where a chunk of a prefill ends. Besides tokens and samples, a step has a budget for encoding images."""

from __future__ import annotations

from .ipc.messages import ImageTile, tiles_in
from .request import Choice, ScheduledStep

TILE_TOKENS = 256  # a step encodes one image tile for this much of its budget, so images cannot slow it
MAX_ENCODING_STEPS = 32  # a larger tile is spread over several steps, but a part is at least a layer


def tile_budget(tokens: int) -> int:
    return max(tokens // TILE_TOKENS, 1)


def chunk_stop(choice: Choice, step: ScheduledStep) -> int:
    """The position at which its prefill ends, or the step's tokens, samples or tiles run out."""
    stop = min(
        choice.prefill_stop, choice.num_computed + step.tokens_left, choice.next_sample + step.samples_left
    )
    left = step.tiles_left
    for tile in new_tiles(choice, stop):
        if (left := left - tile_cost(tile)) < 0 and tile.start > choice.num_computed:
            return tile.start
    return stop


def encode_ahead(choice: Choice, step: ScheduledStep) -> bool:
    """If it has come to a tile that costs more than a step may spend, it waits while part of that is done."""
    tiles = new_tiles(choice, choice.num_computed + 1)
    if not tiles or (cost := tile_cost(tiles[0])) <= choice.encoded_ahead + step.tiles_left:
        return False
    choice.encoded_ahead += max(step.tiles_left, cost // MAX_ENCODING_STEPS)
    step.encode_ahead, step.tiles_left = (choice.slot, choice.encoded_ahead / cost), 0
    return True


def tile_cost(tile: ImageTile) -> int:
    """Of encoding it, in tiles of TILE_TOKENS. At four times that, attention costs what the matmuls do."""
    size = (tile.stop - tile.start) / TILE_TOKENS
    return max(int(size * (1 + size / 4)), 1)


def new_tiles(choice: Choice, stop: int) -> list[ImageTile]:
    """The tiles that a span up to `stop` must encode. One that the last step split is already encoded."""
    start = choice.num_computed
    return [tile for tile in tiles_in(choice.prompt.tiles, start, stop) if tile.start >= start]
