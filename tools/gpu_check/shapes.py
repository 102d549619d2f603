"""The models that the check makes for itself."""

from __future__ import annotations

import json
from pathlib import Path

import numpy as np

from ...gpu.cuda.kernel import BFLOAT16
from ...models.synthetic import write_checkpoint
from .check import Target

HALF_TYPES = (np.dtype(np.float16), BFLOAT16)

LLAMA_3_8B = {
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
    "rope_theta": 500000.0,
}
# Small enough to emulate, and large enough to split K and to sample in two slices.
STAND_IN = {"intermediate_size": 1024, "vocab_size": 4200}


def large_model(target: Target) -> Path:
    """The config and a tokenizer of Llama-3-8B AWQ, or of its stand-in on the emulator, with no weights."""
    folder, sizes = target.scratch / "large", LLAMA_3_8B if target.on_gpu else STAND_IN
    if not folder.exists():
        draft = write_checkpoint(
            target.scratch / "draft", group_size=128, vocab_size=int(sizes["vocab_size"])
        )
        config = draft / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | sizes))
        (draft / "model.safetensors").unlink()
        draft.rename(folder)
    return folder


def format_name(group: int) -> str:
    return f"groups of {group}" if group else "16-bit weights"
