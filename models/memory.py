"""Sizes the KV pool from the memory that the weights have left, or says why nothing fits."""

from __future__ import annotations

import logging

from .. import NybbleError
from ..gpu.spans import PAGE_TOKENS, pages_for
from .decoder import Decoder

log = logging.getLogger(__name__)

GPU_HEADROOM_BYTES = 512 << 20  # for graphs and the driver's own needs
HOST_POOL_BYTES = 1 << 30  # off a GPU, memory is shared with everything else on the machine
MAX_PAGES = 1 << 18  # the host keeps account of each


def gib(nbytes: float) -> str:
    return f"{nbytes / 2**30:.2f} GiB"


def size_pool(
    decoder: Decoder, slots: int, session_len: int | None, kv_tokens: int | None, *, on_gpu: bool
) -> tuple[int, int]:
    """The pool's pages and the session length. A size that was asked for is met or refused, never changed."""
    config, page_bytes = decoder.config, decoder.page_bytes()
    wanted_len = session_len or config.context
    table_bytes = 4 * wanted_len * (slots + config.head_size) + 4 * slots * pages_for(wanted_len)
    free = max(decoder.device.free_bytes() - table_bytes - (GPU_HEADROOM_BYTES if on_gpu else 0), 0)

    if kv_tokens:
        pages = pages_for(kv_tokens)
    elif on_gpu:
        pages = min(free // page_bytes, MAX_PAGES)
    else:
        pages = min(min(free, HOST_POOL_BYTES) // page_bytes, slots * pages_for(wanted_len))
    if not 0 < pages * page_bytes <= free:
        raise NybbleError(
            f"a KV pool of {max(pages, 1) * PAGE_TOKENS} tokens takes {gib(max(pages, 1) * page_bytes)}, and "
            f"{gib(free)} is left beside the weights, enough for {free // page_bytes * PAGE_TOKENS}: "
            "lower --kv-tokens, --session-len or --max-batch-size"
        )

    pool_tokens = pages * PAGE_TOKENS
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
