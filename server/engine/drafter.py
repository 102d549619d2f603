"""Drafting with a second model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ...gpu.kv_cache import KvFormat
from ...models.decoder import Decoder


class Draft(NamedTuple):
    """A draft model or a draft layer. Its KV cache has the model's pages, and never uses a window pool."""

    decoder: Decoder
    formats: Sequence[KvFormat]
    is_layer: bool
