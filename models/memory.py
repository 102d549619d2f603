"""The bytes that a step reads."""

from __future__ import annotations

from ..gpu.device import Device
from .config import ModelConfig


def weight_bytes(device: Device, config: ModelConfig, *, tables: int) -> int:
    """The layers' matrices on this device, and `tables` of the size of the embedding."""
    layer = sum(device.matrix_bytes(*shape, config.group_size) for shape in config.linear_shapes.values())
    return config.layers * layer + tables * device.matrix_bytes(config.vocab_size, config.hidden, None)
