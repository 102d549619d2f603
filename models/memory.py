"""Whether the weights fit, and how large a KV pool they leave room for."""

from __future__ import annotations

import logging
from collections.abc import Sequence

from .. import NybbleError
from ..gpu.device import Device
from ..gpu.driver import Card
from ..gpu.kv_cache import PLAIN
from ..gpu.spans import PAGE_TOKENS, pages_for
from .config import ModelConfig
from .decoder import Decoder

log = logging.getLogger(__name__)

HOST_POOL_BYTES = 1 << 30  # off a GPU, memory is shared with everything else on the machine
MAX_PAGES = 1 << 18  # the host keeps account of each
SPARE_BYTES = 512 << 20  # of a GPU, for the driver's own needs
ALLOCATION_BYTES = 2 << 20  # the driver rounds each layer's cache up to this
GRAPH_LAUNCHES = 300  # for each layer, over all the graphs


def gib(nbytes: float) -> str:
    return f"{nbytes / 2**30:.2f} GiB"


def weight_bytes(device: Device, config: ModelConfig, *, tables: int) -> int:
    """The layers' matrices on this device, and `tables` of the size of the embedding."""
    layer = sum(device.matrix_bytes(*shape, config.group_size) for shape in config.linear_shapes.values())
    return config.layers * layer + tables * device.matrix_bytes(config.vocab_size, config.hidden, None)


def require_room_for_weights(device: Device, config: ModelConfig, gpu: Card | None) -> None:
    """From the config alone, so that a model which cannot fit is refused before it loads."""
    needed = weight_bytes(device, config, tables=1 if config.tied_embeddings else 2)
    if needed > (room := _room(device, config, gpu)):
        raise NybbleError(
            f"the weights take {gib(needed)} on {device.description}, which has {gib(room)} for them: "
            "serve a smaller or quantized model, or use a card with more free memory"
        )


def size_pool(
    decoder: Decoder,
    kv_bits: Sequence[int],
    slots: int,
    session_len: int | None,
    kv_tokens: int | None,
    gpu: Card | None,
) -> tuple[int, int]:
    """The pool's pages and the session length. A size that was asked for is met or refused, never changed."""
    config, page_bytes = decoder.config, decoder.page_bytes(kv_bits)
    wanted_len, room = session_len or config.context, _room(decoder.device, config, gpu)
    longest = min(wanted_len, room // page_bytes * PAGE_TOKENS)
    table_bytes = 4 * longest * (slots + config.head_size) + 4 * slots * pages_for(longest)
    centre_bytes = 2 * config.kv_heads * config.head_size * (1 + pages_for(longest))  # in a packed layer
    centre_bytes += ALLOCATION_BYTES if gpu else 0
    free = max(room - table_bytes - centre_bytes * sum(bits != PLAIN for bits in kv_bits), 0)

    if kv_tokens:
        pages = pages_for(kv_tokens)
    elif gpu:
        pages = min(free // page_bytes, MAX_PAGES)
    else:
        pages = min(min(free, HOST_POOL_BYTES) // page_bytes, slots * pages_for(wanted_len))
    pages = max(pages, 1)
    pool_tokens = pages * PAGE_TOKENS
    if pages * page_bytes > free:
        raise NybbleError(
            f"a KV pool of {pool_tokens} tokens takes {gib(pages * page_bytes)}, and {gib(free)} is left "
            f"beside the weights, enough for {free // page_bytes * PAGE_TOKENS}: "
            "lower --kv-tokens, --session-len or --max-batch-size, or pack the pool with --kv-cache"
        )
    if wanted_len > pool_tokens and session_len:
        raise NybbleError(
            f"--session-len is {session_len}, and the KV pool holds {pool_tokens} tokens: "
            "lower --session-len, or raise --kv-tokens"
        )
    if wanted_len > pool_tokens:
        log.info(
            "Sessions are limited to the KV pool's %d tokens; the model allows %d", pool_tokens, wanted_len
        )
    return pages, min(wanted_len, pool_tokens)


def _room(device: Device, config: ModelConfig, gpu: Card | None) -> int:
    """Free memory, less what a GPU will need once the pool is in place."""
    kept = (
        SPARE_BYTES + config.layers * (ALLOCATION_BYTES + GRAPH_LAUNCHES * gpu.graph_launch_bytes)
        if gpu
        else 0
    )
    return max(device.free_bytes() - kept, 0)
