"""A decoder and a pool of adapters, with no engine."""

from dataclasses import replace

import numpy as np

from nybble.gpu.cpu.device import CpuDevice
from nybble.gpu.device import upload_batch, upload_tables
from nybble.gpu.spans import Span
from nybble.models.adapters.adapter import open_adapter
from nybble.models.adapters.pool import AdapterPool, lora_capacity
from nybble.models.checkpoint.reader import open_weights
from nybble.models.config import read_config
from nybble.models.decoder import Decoder, LoadedModel, capacity_of
from nybble.models.sharding import whole
from support import oracle

TOKENS = np.random.default_rng(0).integers(300, size=(3, 5))


class Served:
    """It has two slots."""

    def __init__(self, base, folders, make_device=CpuDevice):
        weights = open_weights(base, config := read_config(base))
        opened = [open_adapter(folder, config) for folder in folders]
        self.device = make_device(replace(capacity_of(config, 15, 3, 15), lora=lora_capacity(opened, 2)))
        loaded = LoadedModel(self.device, weights, whole(config))
        self.decoder, self.pool = Decoder(self.device, loaded), AdapterPool(self.device, loaded, opened)
        self.pool.read(weights)

    def logprobs(self, slots):
        device, spans = self.device, [Span(index, 0, 5, 5) for index in range(len(slots))]
        batch = upload_batch(device, spans, device.attention_work, 1)
        tables = upload_tables(device, TOKENS, np.arange(3)[:, None])
        used = self.pool.for_step(5 * len(slots)) if self.pool.begin_step([(n, 5) for n in slots]) else None
        self.decoder.forward(batch, tables, self.decoder.new_states(3, 64), adapters=used)
        self.decoder.logits(batch)
        logits = self.decoder.read_logits(5 * len(slots)).astype(np.float64)
        return oracle.log_softmax(logits).reshape(len(slots), 5, -1)
