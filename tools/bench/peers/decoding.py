"""Greedy decoding in transformers, with a static cache and, on a GPU, a CUDA graph of the whole step.

The weights are random and not quantized, since its 4-bit kernels are other packages'.
"""

from __future__ import annotations

import inspect
from functools import cache
from typing import Any

import torch
import transformers
from harness import Bench, Tensor, check, serve

PREFILL_TOKENS = 128  # of each request at a time


@cache
def _model(bench: Bench, folder: str) -> Any:
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
    vars(config).pop("quantization_config", None)
    with torch.device(bench.device):
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=bench.dtype, attn_implementation="sdpa", trust_remote_code=False
        )
    return model.eval()


def decode(bench: Bench, folder: str, batch: int, context: int, steps: int) -> float:
    model, device = _model(bench, folder), bench.device
    length = -(-(context + steps + 3) // 16) * 16  # fused attention would pad a mask of any other length
    tokens = torch.randint(model.config.vocab_size, (batch, length), device=device)
    columns = torch.arange(length, device=device)
    keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    kv_cache = {keyword: transformers.StaticCache(config=model.config, max_cache_len=length)}

    def last_logits(positions: Tensor) -> Tensor:
        """Given its mask and positions, the model never synchronizes, so it can be captured."""
        mask = (columns <= positions[:, None]).expand(batch, 1, -1, -1)
        ids = tokens.index_select(1, positions)
        output = model(ids, attention_mask=mask, position_ids=positions[None], logits_to_keep=1, **kv_cache)
        return output.logits[:, 0]

    for positions in columns[:context].split(PREFILL_TOKENS):
        last_logits(positions)
    position = columns[context : context + 1].clone()

    def step() -> Tensor:
        logits = last_logits(position)
        tokens.index_copy_(1, position.add_(1), logits.argmax(dim=-1, keepdim=True))
        return logits

    seconds, got = bench.rounds(step, steps)
    check(got[-1], model(tokens[-1:, : int(position)], use_cache=False, logits_to_keep=1).logits[0, 0], 0.05)
    return float(seconds)


if __name__ == "__main__":
    serve({"transformers": decode}, transformers)
