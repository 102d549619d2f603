"""LMDeploy's two engine configs. There is one engine, so they differ only in their fields."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from os import PathLike
from typing import Any

from ... import NybbleError

KV_CACHES = {"0": "auto", "none": "auto", "8": "int8", "int8": "int8", "4": "int4", "int4": "int4"}


def _only(default: object, reason: str) -> Any:
    """A field that cannot be honoured at any other value."""
    return field(default=default, metadata={"refusal": reason})


@dataclass(kw_only=True, slots=True)
class EngineConfig:
    dtype: str = "auto"
    model_format: str | None = None
    tp: int | None = None  # as many as `devices` names, or one
    devices: Sequence[int] | None = None
    session_len: int | None = None
    max_batch_size: int | None = None
    cache_max_entry_count: float | None = None
    quant_policy: int | str = 0
    download_dir: str | None = None
    revision: str | None = None
    enable_prefix_caching: bool = True
    # These mean nothing here.
    max_prefill_token_num: int = 8192
    enable_metrics: bool = True
    model_name: str | None = None
    dp: int = _only(1, "a model is split by tp alone")
    empty_init: bool = _only(False, "weights cannot be loaded later")
    hf_overrides: Mapping[str, Any] | None = None
    adapters: Mapping[str, str | PathLike[str]] | None = None  # LoRA's, by name

    def options(self) -> dict[str, Any]:
        """As fields of `EngineOptions`."""
        for each in fields(self):
            value = getattr(self, each.name)
            if "refusal" in each.metadata and (value or each.default) != each.default:
                raise NybbleError(f"{each.name}={value!r} cannot be honoured: {each.metadata['refusal']}")
        same = ("dtype", "model_format", "tp", "devices", "session_len", "max_batch_size", "hf_overrides")
        options = {name: getattr(self, name) for name in (*same, "adapters")}
        options["prefix_cache"] = None if self.enable_prefix_caching else False
        options["kv_cache"] = kv_cache_of(self.quant_policy)
        if self.cache_max_entry_count is not None:
            block_tokens = getattr(self, "cache_block_seq_len", getattr(self, "block_size", 64))
            options.update([pool_of(self.cache_max_entry_count, block_tokens)])
        return {name: value for name, value in options.items() if value is not None}


@dataclass(kw_only=True, slots=True)
class TurbomindEngineConfig(EngineConfig):
    cache_block_seq_len: int = 64
    rope_scaling_factor: float = _only(0.0, "set rope_scaling in hf_overrides")
    use_logn_attn: bool = _only(False, "no family that is served has it")
    # These mean nothing here.
    cache_chunk_size: int = -1
    num_tokens_per_iter: int = 0
    max_prefill_iters: int = 1
    communicator: str = "nccl"


@dataclass(kw_only=True, slots=True)
class PytorchEngineConfig(EngineConfig):
    block_size: int = 64
    num_gpu_blocks: int = 0
    device_type: str = "auto"
    # These mean nothing here.
    eager_mode: bool = False
    num_cpu_blocks: int = 0
    prefill_interval: int = 16
    thread_safe: bool = True

    def options(self) -> dict[str, Any]:
        pool = {"kv_tokens": self.num_gpu_blocks * self.block_size} if self.num_gpu_blocks else {}
        return EngineConfig.options(self) | pool | {"device": self.device_type}


def kv_cache_of(quant_policy: int | str) -> str:
    if (name := str(quant_policy).lower()) not in KV_CACHES:
        raise NybbleError(f"the quant policy is 0 (16 bits), 8 (int8) or 4 (int4), not {name}")
    return KV_CACHES[name]


def pool_of(cache_max_entry_count: float | str, block_tokens: int | str) -> tuple[str, float]:
    """The option that it sets. Under 1 it is a share of the free memory, and from there a count of blocks."""
    try:
        count, tokens = float(cache_max_entry_count), int(block_tokens)
    except (TypeError, ValueError):
        count, tokens = math.nan, 0
    if 0 < count < 1:
        return "kv_share", count
    if count > 1 and count.is_integer() and tokens > 0:
        return "kv_tokens", int(count) * tokens
    raise NybbleError(
        "the cache's max entry count is a share of the free memory, above 0 and below 1, "
        "or a whole number of blocks from 2 up"
    )
