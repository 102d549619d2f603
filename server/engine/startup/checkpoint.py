"""What the options' folder holds, as far as can be told without reading a weight."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from ....gpu.formats.int4 import Int4Format
from ....gpu.formats.w8a8 import W8A8
from ....models.checkpoint.json_file import JsonSettings
from ....models.checkpoint.metadata import WeightMetadata
from ....models.checkpoint.methods.compressed_tensors import NAME, read_compressed_tensors
from ....models.checkpoint.quantization import Quantization, check_model_format
from ....models.checkpoint.reader import open_weights
from ....models.checkpoint.tensor_files import has_weights
from ....models.config import ModelConfig, for_images, for_session, for_task, read_config
from ....models.weights import ModelWeights
from ..ipc.messages import EngineOptions
from .draft import about_the_draft, draft_source

if TYPE_CHECKING:
    from ....quant.weights.mixed.units import Allocation


def config_of(options: EngineOptions) -> ModelConfig:
    config = read_config(Path(options.folder), options.hf_overrides, base=options.is_adapted)
    config = for_session(config, options.session_len)
    check_model_format(options.model_format, config.quantization)
    config = for_task(config, Path(options.folder), options.task, options.pooling)
    return for_images(config, options.max_image_tokens)


def metadata_of(options: EngineOptions, config: ModelConfig) -> ModelWeights:
    """From the tensors' headers if they are at hand, which show any layer that was left unquantized."""
    folder = Path(options.folder)
    if options.random_weights or not has_weights(folder):
        return WeightMetadata(config, config.tied_embeddings)
    return open_weights(folder, config).metadata()


def draft_metadata_of(options: EngineOptions, config: ModelConfig) -> ModelWeights | None:
    """Of what drafts for the model with this config."""
    if not (source := draft_source(options, config)):
        return None
    with about_the_draft(options):
        return metadata_of(*source)


def as_mixed(
    config: ModelConfig, metadata: ModelWeights, allocation: Allocation
) -> tuple[ModelConfig, ModelWeights]:
    """A model as `nybble quantize --method mixed` would write it, with these choices."""
    from ....quant.weights.mixed.units import config_section

    rules = read_compressed_tensors(JsonSettings(config_section(config, allocation), ""))
    quantization = Quantization(NAME, rules)
    config = replace(config, quantization=quantization, group_size=quantization.served_group(config.hidden))
    return config, WeightMetadata(config, metadata.head() is None, encoder=metadata.encoder_tensors())


def as_quantized(
    options: EngineOptions, config: ModelConfig, metadata: ModelWeights, bits: int
) -> tuple[ModelConfig, ModelWeights]:
    """A model in 16 bits as `nybble quantize` would write it, in 4 bits or in 8."""
    from ....quant.weights import survey  # a server that starts imports nothing of the quantizer

    survey.refuse_quantized(Path(options.folder))
    group = survey.choose_group(config, None) if bits == 4 else None
    quantization = Quantization.of(Int4Format(group) if group else W8A8)
    config = replace(config, quantization=quantization, group_size=group)
    return config, WeightMetadata(config, tied=metadata.head() is None)
