"""The `models` stage: whole checkpoints, started as the server starts them, against the `cpu` device."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterator
from typing import Any
from unittest.mock import patch
from urllib.request import ProxyHandler, Request, build_opener

from ....server.engine.ipc.messages import KvCacheName
from ...bench.server_process import running_server
from ...dev.synthetic.decoder import write_checkpoint
from ...dev.synthetic.formats import FORMATS
from .. import scoring
from ..check import Check, Target, require, require_clean_exit
from ..encoders import ENCODERS, encoder_against_cpu
from ..scoring import ANSWER_TOKENS, KV_TOKENS, self_check_must_pass
from ..shapes import QUANTIZED_INPUT_FORMATS, older_archs
from ..speculation import drafts_against_cpu
from ..whole_models import batch_invariance, batching, model_against_cpu, quantized_kv

_WIDE: dict[str, Any] = {"hidden_size": 256, "head_dim": 128}
_QWEN: dict[str, Any] = {"model_type": "qwen2", "vocab_size": 333}
MODELS: dict[str, dict[str, Any]] = {
    "llama, float16": {},
    "llama, AWQ 128, bfloat16": {"group_size": 128, "dtype": "bfloat16", **_WIDE},
    "llama, AWQ 64, float16": {"group_size": 64, "intermediate_size": 1088, "shards": 2},
    "qwen2, bfloat16": {"dtype": "bfloat16", "tie_word_embeddings": True, **_QWEN},
    "qwen2, AWQ 32, float16": {"group_size": 32, "intermediate_size": 224, **_QWEN, **_WIDE},
    # Top-k selects every expert, so that no near tie in the router can make it differ from the CPU.
    "mixtral, AWQ 64, float16": {"model_type": "mixtral", "group_size": 64, "num_experts_per_tok": 4},
    "qwen3_moe, AWQ 64, float16": {"model_type": "qwen3_moe", "group_size": 64, "num_experts_per_tok": 4},
    "mistral, a window, heads of 80, act-order": {
        "model_type": "mistral",
        "sliding_window": 40,
        "head_dim": 80,
        "num_attention_heads": 8,
        "quantization_config": FORMATS["gptq-act-order"],
    },
    **{
        f"llama, {format}, float16": {"quantization_config": FORMATS[format.name]}
        for format in QUANTIZED_INPUT_FORMATS
    },
}
# One prompt is over the trained length and two are under it, so a step's slots read both RoPE tables.
DYNAMIC_ROPE = {"max_position_embeddings": 100, "rope_scaling": {"type": "dynamic", "factor": 4}}
WITH_DRAFT_LAYER = {"model_type": "glm4_moe", "num_experts_per_tok": 6, "topk_group": 3, "draft_layer": True}
WITH_WGMMA = ("llama, AWQ 128, bfloat16", "qwen3_moe, AWQ 64, float16")
INVARIANT: dict[str, KvCacheName] = {"llama, AWQ 64, float16": "auto", "mixtral, AWQ 64, float16": "int4"}


def checks(target: Target) -> Iterator[Check]:
    for name, settings in MODELS.items():
        yield Check(name, model_against_cpu, target, settings)
    for arch in older_archs(target.driver.card) if target.on_gpu else ():  # tests run these on the emulator
        yield Check(
            f"--arch sm_{arch}", model_against_cpu, target, MODELS["qwen2, AWQ 32, float16"], arch=arch
        )
    for name in WITH_WGMMA if target.driver.card.has_wgmma else ():
        yield Check(f"wgmma on {name}", _with_wgmma, target, MODELS[name])
    yield Check("dynamic RoPE", model_against_cpu, target, DYNAMIC_ROPE, session_len=256)
    for name in ENCODERS:
        yield Check(f"the encoder of {name}", encoder_against_cpu, target, name)
    for kv_cache in ("int8", "int4"):
        yield Check(
            f"--kv-cache {kv_cache}", quantized_kv, target, MODELS["qwen2, AWQ 32, float16"], kv_cache
        )
    yield Check("--draft-model", drafts_against_cpu, target, {})
    yield Check("--speculate mtp", drafts_against_cpu, target, WITH_DRAFT_LAYER)
    yield Check("nybble serve", _served, target, "llama, AWQ 64, float16")
    for name in ("llama, AWQ 64, float16", "qwen2, bfloat16"):
        yield Check(f"batching of {name}", batching, target, MODELS[name])
    for name, kv_cache in INVARIANT.items():
        yield Check(f"--batch-invariant on {name}", batch_invariance, target, MODELS[name], kv_cache)


def _with_wgmma(target: Target, settings: dict[str, Any]) -> str:
    with patch.dict(os.environ, NYBBLE_WGMMA="1"):
        return model_against_cpu(target, settings)


def _served(target: Target, name: str) -> str:
    folder = write_checkpoint(target.new_folder(), **MODELS[name])
    prompt = scoring.prompts_for(folder)[1]
    body = {"prompt": prompt, "max_tokens": ANSWER_TOKENS, "seed": 0, "logprobs": 0}
    body |= dict.fromkeys(("echo", "ignore_eos", "return_token_ids"), True)
    arguments = [str(folder), f"--device={target.device}", f"--kv-tokens={KV_TOKENS}"]
    with self_check_must_pass(target):
        with running_server(arguments, {}) as server:
            headers = {"Content-Type": "application/json"}
            request = Request(f"{server.url}/v1/completions", json.dumps(body).encode(), headers)
            try:
                with build_opener(ProxyHandler({})).open(request) as response:
                    (choice,) = json.load(response)["choices"]
            finally:
                print(server.log, file=sys.stderr)
        require_clean_exit(server.status, server.log)
    require(len(choice["token_ids"]) == ANSWER_TOKENS, f"the answer is {choice['token_ids']}")
    return scoring.compare(folder, [prompt + choice["token_ids"]], choice["logprobs"]["token_logprobs"][1:])
