"""From `--kv-cache` to each layer's bits, by way of statistics that are gathered once and then cached."""

from __future__ import annotations

import hashlib
import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors.numpy

from .... import __version__
from ....gpu.cache import cache_folder, find_sealed, remember
from ....gpu.kv_cache import PLAIN, KvFormat
from ....models.config import ModelConfig
from ....models.decoder import Decoder
from ....models.sharding import Shard
from ....quant.kv.statistics import KvStatistics, gather_statistics, join_statistics
from ....quant.kv.transform import choose_bits, make_formats
from ..distributed.process_group import ProcessGroup
from ..ipc.messages import EngineOptions, KvCacheName
from .plan.planner import ASKED_BITS

log = logging.getLogger(__name__)

PASSAGE = Path(__file__).with_name("passage.txt")  # prose, dialogue, sums, code and four other languages
PASSAGE_TOKENS, OPENERS = 512, 8


@dataclass(frozen=True, slots=True)
class KvChoice:
    config: ModelConfig
    bits: list[int]  # for each attention block
    statistics: list[KvStatistics] | None = None

    def formats(self, session_len: int) -> list[KvFormat]:
        if self.statistics is None:
            return [KvFormat() for _ in self.bits]
        return list(make_formats(self.statistics, self.config, self.bits, session_len))


def choose_kv(
    decoder: Decoder, options: EngineOptions, shards: Sequence[Shard], group: ProcessGroup
) -> KvChoice:
    """The bits follow from the whole model's heads, so they are the same however it is split."""
    config, asked = decoder.config, ASKED_BITS[options.kv_cache]
    if asked == PLAIN:
        return KvChoice(config, [PLAIN] * len(config.attention_blocks))
    statistics = _statistics(decoder, options, shards, group)
    bits = choose_bits(statistics, config, asked)
    layers = zip(statistics, config.attention_blocks, strict=True)
    return KvChoice(config, bits, [each.of_heads(block.kv_heads) for each, block in layers])


def describe(name: KvCacheName, kv: KvChoice, plain_type: str) -> str:
    """Such as "int4", or "int4 but for layers 0, 27 in int8, which int4 would ruin"."""
    wider = defaultdict(list)
    for layer, width in zip(kv.config.kv_layers, kv.bits, strict=True):
        if width != ASKED_BITS[name]:
            wider[plain_type if width == PLAIN else f"int{width}"].append(str(layer))
    if not wider:
        return plain_type if name == "auto" else name
    kept = (f"layer{'s' * (len(layers) > 1)} {', '.join(layers)} in {kind}" for kind, layers in wider.items())
    return f"{name} but for {' and '.join(kept)}, which {name} would ruin"


def _statistics(
    decoder: Decoder, options: EngineOptions, shards: Sequence[Shard], group: ProcessGroup
) -> list[KvStatistics]:
    """Any change to the checkpoint's files or overrides gathers them anew, and so does a damaged entry."""
    folder, device = Path(options.folder).resolve(), decoder.device
    paths = (path for path in sorted(folder.iterdir()) if path.is_file())
    files = [(path.name, path.stat().st_size, path.stat().st_ctime_ns) for path in paths]
    subject = (
        __version__,
        decoder.config.kv_layers,
        (PASSAGE.read_bytes(), PASSAGE_TOKENS, OPENERS),
        folder,
        files,
        options.hf_overrides,
        options.random_weights,
        options.batch_invariant,  # its bits must not depend on what ran here before
        device.description,
        device.dtype,
    )
    entry = cache_folder("kv") / hashlib.sha256(repr(subject).encode()).hexdigest()
    if cached := group.share(_read(entry))[0]:
        return cached

    log.info("Measuring the model's keys and values, once, for --kv-cache %s", options.kv_cache)
    own = gather_statistics(decoder, *_tokens(folder, decoder.config, options.random_weights))
    statistics = join_statistics(group.share(own), shards)
    arrays = {str(index): each.stacked() for index, each in enumerate(statistics)}
    remember(entry, safetensors.numpy.save(arrays))
    return statistics


def _read(entry: Path) -> list[KvStatistics] | None:
    found = find_sealed(entry)
    arrays = safetensors.numpy.load(found[1]) if found else {}
    return [KvStatistics(*arrays[str(index)]) for index in range(len(arrays))] or None


def _tokens(folder: Path, config: ModelConfig, random_weights: bool) -> tuple[list[int], list[int]]:
    """The passage, and what prompts begin with: BOS if the model has one, and otherwise any token."""
    if random_weights:
        opening, text = [], np.random.default_rng(0).integers(config.vocab_size, size=PASSAGE_TOKENS).tolist()
    else:
        from ...text.tokenizer.tokenizer import Tokenizer  # slow to import, and only a packed cache needs it

        tokenizer = Tokenizer(folder, vocab_size=config.vocab_size, stop_ids=())
        text = [token for token in tokenizer.encode(PASSAGE.read_text("utf-8")) if token < config.vocab_size]
        opening = tokenizer.missing_prefix(text)
    text = (opening + text)[: min(PASSAGE_TOKENS, config.context)]
    return text, opening[:1] or text[:: -(-len(text) // OPENERS)]
