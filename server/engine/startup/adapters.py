"""LoRA adapters at start-up: checked before anything loads, given slots by the plan, and then read."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from msgspec.structs import replace

from .... import NybbleError
from ....gpu.host import host_bytes
from ....gpu.spans import Limits
from ....models.adapters.adapter import Adapter, open_adapter
from ....models.adapters.pool import AdapterPool
from ....models.adapters.source import resolve_adapter
from ....models.config import ModelConfig
from ....models.decoder import Decoder
from ....models.weights import ModelWeights
from ...http.listener import allow_open_files
from ..adapters import ResidentAdapters
from ..ipc.messages import EngineOptions
from ..request import SlottedAdapter
from .checkpoint import config_of

HOST_SHARE = 0.9  # of the host's memory: the most that adapters may take


def with_adapters_fetched(options: EngineOptions, cache: str | None) -> EngineOptions:
    """With each one's absolute folder in place of its path or hub id."""
    folders = {}
    for name, source in (options.adapters or {}).items():
        with _blamed_on(name):
            folders[name] = str(resolve_adapter(source, cache=cache).absolute())
    return replace(options, adapters=folders or None)


def check_adapters(options: EngineOptions) -> None:
    """As the engine will, for a caller that has slow work to do first. It needs only the base's config."""
    if options.adapters:
        open_adapters(options, config_of(options))


def open_adapters(options: EngineOptions, config: ModelConfig) -> list[Adapter]:
    adapters = []
    if options.adapters:
        allow_open_files()  # each mapped file stays open
    for name, folder in (options.adapters or {}).items():
        with _blamed_on(name):
            adapters.append(open_adapter(Path(folder), config))
    return adapters


def require_host_memory(options: EngineOptions, nbytes: Sequence[int], rank: int) -> None:
    """`nbytes` is what each rank keeps. On a cluster, a rank does not know which others share its machine."""
    needed = nbytes[rank] if options.ray_address else sum(nbytes)
    if needed and needed > HOST_SHARE * (memory := host_bytes()):
        raise NybbleError(
            f"the adapters need {needed / 2**30:.2f} GiB of the host's memory, which is {memory / 2**30:.2f} "
            "GiB in all: give --adapters fewer, or the server more memory"
        )


def load_adapters(
    decoder: Decoder, weights: ModelWeights, adapters: Sequence[Adapter], limits: Limits
) -> ResidentAdapters | None:
    """With the slots filled as the scheduler first takes them to be, so that no request waits for that."""
    if not adapters:
        return None
    pool = AdapterPool(decoder.device, decoder.loaded, adapters)
    pool.read(weights)
    resident = ResidentAdapters(pool)
    for index in range(limits.adapter_slots):
        resident.load(SlottedAdapter(index, index))
    return resident


@contextmanager
def _blamed_on(name: str) -> Iterator[None]:
    try:
        yield
    except NybbleError as error:
        raise NybbleError(f"the adapter {name!r}: {error}" if name else str(error)) from None
