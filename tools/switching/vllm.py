"""The flags of `vllm serve`. One that is the same here or in LMDeploy, such as --port, needs no rule."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from ... import NybbleError
from . import speculation
from .lmdeploy import FROM_TEMPLATE, ONE_COMMAND, PLANNED, REPLICAS, TP_ALONE
from .rules import CommandLine, FlagRule, Takes, json_object, needless, off, only, refused, renamed

PORT = 8000
NEUTRAL_SAMPLING = {
    "do_sample": True,
    "temperature": 1,
    "top_k": 0,
    "top_p": 1,
    "min_p": 0,
    "repetition_penalty": 1,
}
UNITS = {"": 1, "k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}

KERNELS = "nybble times its own kernels, and uses the fastest"
GRAPHS = "CUDA graphs are used only if they give the bits of eager steps"
LOG = "each request has one line in the log, without its text"
FORMATS = "formats are enforced by llguidance"
FILES = "the checkpoint is read as transformers reads it"


def _each(names: str, rule: FlagRule) -> dict[str, FlagRule]:
    return dict.fromkeys(names.split(), rule)


def _chosen(ours: str, values: Mapping[str, str]) -> FlagRule:
    """`values` maps each of vLLM's, as a regular expression, to ours."""

    def apply(value: str, line: CommandLine) -> None:
        matches = (own for theirs, own in values.items() if re.fullmatch(theirs, value, re.IGNORECASE))
        if (own := next(matches, None)) is None:
            raise NybbleError(f"{ours} takes {', '.join(dict.fromkeys(values.values()))}")
        line.options.append(f"{ours}={own}")

    return FlagRule(apply)


def _merged(ours: str, settings: Callable[[str], dict[str, Any]]) -> FlagRule:
    """It adds to a JSON flag of ours, whose own keys win."""

    def apply(value: str, line: CommandLine) -> None:
        line.given[ours] = json.dumps(settings(value) | json_object(line.given.get(ours, "{}")))
        line.options.append(f"{ours}={line.given[ours]}")

    return FlagRule(apply)


def _as_given(ours: str) -> FlagRule:
    """With whatever other flags have added to it."""
    return FlagRule(lambda value, line: line.options.append(f"{ours}={line.given[ours]}"))


def _sampling(value: str) -> dict[str, Any]:
    if value.lower() not in ("auto", "vllm"):
        raise NybbleError("expected auto or vllm; give other defaults in --override-generation-config")
    return NEUTRAL_SAMPLING if value.lower() == "vllm" else {}


def _length(value: str, line: CommandLine) -> str | None:
    if value.lower() in ("-1", "auto"):
        return "a session is as long as fits"
    if not (found := re.fullmatch(r"(\d{1,12}(?:\.\d+)?)([kKmM]?)", value)):
        raise NybbleError("expected a number of tokens, such as 32768 or 32K")
    line.options.append(f"--session-len={round(float(found[1]) * UNITS[found[2]])}")
    return None


def _kv_cache(value: str, line: CommandLine) -> None:
    kinds = {"auto|b?float16": "auto", "(fp8|int8).*": "int8", "(nvfp4|int4).*": "int4"}
    _chosen("--kv-cache", kinds).apply(value, line)
    if "fp" in value.lower():
        own = line.options[-1].removeprefix("--kv-cache=")
        line.notices.append(
            f"--kv-cache-dtype {value} gets {own.upper()}, of the same size (--kv-cache {own})"
        )


def _blocks(value: str, line: CommandLine) -> None:
    size = line.given.get("--block-size", "16")
    if not (value + size).isdecimal() or len(value + size) > 20:
        raise NybbleError("it and --block-size must be whole numbers")
    line.options.append(f"--kv-tokens={int(value) * int(size)}")


def _quantization(value: str, line: CommandLine) -> None:
    """vLLM's names also say which kernel to use. The weights must be stored in that format already."""
    name = re.sub(r"_(marlin|triton|bitblas|fp4|mixed)$", "", value.lower())
    if name not in ("none", "auto", "moe_wna16"):
        line.options.append(f"--model-format={name}")


def _load_format(value: str, line: CommandLine) -> str | None:
    if value.lower() in ("gguf", "bitsandbytes", "tensorizer", "sharded_state"):
        raise NybbleError("only safetensors and pytorch_model*.bin files are read")
    if value.lower() != "dummy":
        return FILES
    line.options.append("--random-weights")
    return None


def _names(value: str, line: CommandLine) -> None:
    line.options += [f"--model-name={name}" for name in value.split(",")]


def _origins(value: str, line: CommandLine) -> None:
    """A JSON list, whose brackets and quotes no origin has but around an IPv6 address."""
    origins = re.findall(r'"([^"]*)"', value) if value.lstrip().startswith("[") else [value]
    line.options += [f"--allow-origins={origin}" for origin in origins]


def _token(value: str, line: CommandLine) -> None:
    line.environment["HF_TOKEN"] = value


def _media_limits(value: str, line: CommandLine) -> str | None:
    if not re.search(r'image"?\s*[:=]\s*(\{\s*"count"\s*:\s*)?0\b', value):
        return "only the session's length limits the pictures in a prompt"
    line.options.append("--max-image-tokens=0")
    return None


def _pooler(value: str, line: CommandLine) -> None:
    for key, setting in json_object(value).items():
        if key in ("pooling_type", "seq_pooling_type"):
            _chosen("--pooling", {"last": "last", "mean": "mean"}).apply(str(setting), line)
        elif key not in ("normalize", "use_activation") or setting is not True:
            raise NybbleError("only pooling_type can be set, and embeddings are always normalised")


def _lora_modules(value: str, line: CommandLine) -> None:
    """Each is NAME=PATH or a JSON object, and commas have joined them."""
    if value.lstrip().startswith("["):
        raise NybbleError("give each adapter as a word of its own, and not in a JSON list")
    if value and not value.lstrip().startswith("{") and ",{" not in value:
        line.options.append(f"--adapters={value}")
        return
    while value := value.lstrip(", "):
        if value.startswith("{"):
            try:
                module, end = json.JSONDecoder().raw_decode(value)
            except (ValueError, RecursionError):
                module, end = {}, 0
            name, path = module.get("name"), module.get("path")
            if not (isinstance(name, str) and isinstance(path, str)) or set(name) & {*"=,"}:
                raise NybbleError('expected {"name": ..., "path": ...}, with no = or comma in the name')
            item, value = f"{name}={path}", value[end:]
        else:
            item, _, value = value.partition(",")
        line.options.append(f"--adapters={item}")


def _formats(value: str, line: CommandLine) -> str:
    changing = ("disable_any_whitespace", "disable_additional_properties", "enable_in_reasoning")
    if key := next(filter(json_object(value).get, changing), None):
        raise NybbleError(f"{key} cannot be set for the whole server; a request has `structured_outputs`")
    return FORMATS


def _no_effect(reason: str, one: str = "", switches: str = "", many: str = "") -> dict[str, FlagRule]:
    kinds: dict[Takes, str] = {"one": one, "switch": switches, "many": many}
    return {name: needless(reason, takes) for takes, names in kinds.items() for name in names.split()}


_MODEL = {
    "--config": FlagRule(lambda value, line: None),  # words.py has read it
    "--dtype": _chosen(
        "--dtype",
        {"auto": "auto", "half|float16": "float16", "bfloat16": "bfloat16", "float(32)?": "float32"},
    ),
    "--max-model-len": FlagRule(_length),
    **_each("--quantization -q", FlagRule(_quantization)),
    "--load-format": FlagRule(_load_format),
    "--hf-token": FlagRule(_token),
    "--hf-overrides": _as_given("--hf-overrides"),
    "--rope-scaling": _merged("--hf-overrides", lambda value: {"rope_scaling": json_object(value)}),
    "--rope-theta": _merged("--hf-overrides", lambda value: {"rope_theta": value}),
    "--override-generation-config": _as_given("--override-generation-config"),
    "--generation-config": _merged("--override-generation-config", _sampling),
    "--task": _chosen("--task", {"auto": "auto", "generate": "generate", "embed(ding)?": "embed"}),
    "--runner": _chosen("--task", {"auto": "auto", "generate": "generate", "pooling": "embed"}),
    "--convert": _chosen("--task", {"auto|none": "auto", "embed": "embed"}),
    **_each("--pooler-config --override-pooler-config", FlagRule(_pooler)),
    "--limit-mm-per-prompt": FlagRule(_media_limits),
    **speculation.VLLM,
    "--quantization-config": refused("quantize first, with `nybble quantize`"),
    **_no_effect(
        FILES, "--tokenizer-mode --config-format --model-impl --code-revision --safetensors-load-strategy"
    ),
    **_no_effect(FILES, "--model-loader-extra-config --max-parallel-loading-workers", "--use-tqdm-on-load"),
    **_no_effect("a request gives its own `seed`", "--seed"),
    "--max-logprobs": only(*map(str, range(21)), notice="the limit is 20", otherwise="the limit is 20"),
    **_each(
        "--tokenizer --tokenizer-revision --hf-config-path", refused("put those files in MODEL's folder")
    ),
    "--disable-sliding-window": off("a model's windows are always applied"),
    "--skip-tokenizer-init": off("the tokenizer is always loaded"),
    "--enable-prompt-embeds": off("a prompt is text, ids or pictures"),
    "--enable-sleep-mode": off("a server keeps its memory until it stops"),
    "--logits-processors": refused("no plug-ins are run", "many"),
    "--mm-processor-kwargs": only("{}", otherwise="--max-image-tokens limits a picture's size"),
    "--allowed-local-media-path": refused("the server reads no files for a client; send a data: URL"),
}
_LORA = {
    "--lora-modules": FlagRule(_lora_modules, "many"),
    "--max-loras": renamed("--adapter-slots"),
    "--enable-lora": needless("adapters are given at the start, by --lora-modules or --adapters", "switch"),
    "--max-cpu-loras": needless("the host keeps every adapter"),
    "--lora-dtype": needless("adapters have the activations' type, and their sums are in float32"),
    **_no_effect("slots are sized for the adapters that are given", "--max-lora-rank --max-expert-lora-rank"),
    "--max-lora-cls-labels": needless("there are no classification heads"),
    **_no_effect(KERNELS, "--lora-split-k-reduction", "--specialize-active-lora"),
    "--fully-sharded-loras": needless("an adapter is split as its matrix is", "switch"),
    "--lora-target-modules": refused("an adapter is applied to all its targets", "many"),
    "--default-mm-loras": refused("a request chooses its adapter by `model`"),
    **_each(
        "--enable-tower-connector-lora --enable-lora-embedding-modules --enable-mixed-moe-lora-format "
        "--enable-moe-shared-loras",
        off("encoders, embeddings and routed experts are not adapted"),
    ),
}
_MEMORY = {
    **_each("--gpu-memory-utilization --device-memory-utilization", renamed("--gpu-memory-share")),
    "--max-num-seqs": renamed("--max-batch-size"),
    "--kv-cache-dtype": FlagRule(_kv_cache),
    "--num-gpu-blocks-override": FlagRule(_blocks),
    "--kv-cache-memory-bytes": refused("give the pool's size as --kv-tokens"),
    **_each("--cpu-offload-gb --kv-offloading-size", only("0", "0.0", otherwise="nothing is offloaded")),
    **_no_effect("a page always holds 64 tokens", "--block-size --mamba-block-size"),
    **_no_effect("a preempted request is recomputed", "--swap-space"),
    **_no_effect("the KV cache is scaled as it is written", switches="--calculate-kv-scales"),
    **_no_effect("the prefix cache is keyed by SHA-256", "--prefix-caching-hash-algo"),
    **_no_effect(
        "recurrent states are float32, and have --snapshots",
        "--mamba-cache-mode --mamba-cache-dtype --mamba-ssm-cache-dtype",
    ),
    **_no_effect("windowed layers always free their pages", switches="--disable-hybrid-kv-cache-manager"),
    **_no_effect(
        PLANNED,
        "--max-num-batched-tokens --long-prefill-token-threshold --max-num-partial-prefills",
        "--enable-chunked-prefill --disable-chunked-mm-input --skip-mm-profiling",
    ),
    **_no_effect("the host always runs a step ahead", "--num-scheduler-steps", "--async-scheduling"),
    **_no_effect("callers take turns, and each orders its own requests by `priority`", "--scheduling-policy"),
    **_no_effect(
        "the encoder takes one tile at a time, and has a cache of its own",
        "--mm-encoder-tp-mode --mm-processor-cache-gb --mm-processor-cache-type --mm-encoder-attn-backend",
    ),
    **_no_effect("videos are not served", "--media-io-kwargs --video-pruning-rate"),
}
_KERNELS = {
    **_no_effect(
        KERNELS,
        "--attention-backend --attention-config -ac --moe-backend --linear-backend --mamba-backend "
        "--kernel-config --gdn-prefill-backend --compilation-config -cc --optimization-level -O "
        "--performance-mode",
        "--enable-flashinfer-autotune --disable-cascade-attn --kv-sharing-fast-prefill -O0 -O1 -O2 -O3",
    ),
    **_no_effect(
        GRAPHS,
        "--max-cudagraph-capture-size --max-seq-len-to-capture",
        "--enforce-eager",
        "--cudagraph-capture-sizes --cuda-graph-sizes",
    ),
    "--structured-outputs-config": FlagRule(_formats),
    "--guided-decoding-backend": needless(FORMATS),
    "--additional-config": needless("it is for the plug-ins of other hardware"),
}
_RANKS = {
    **_each("--tensor-parallel-size -tp", renamed("--tp")),
    "--device-ids": renamed("--devices", "many"),
    **_each("--pipeline-parallel-size -pp", only("1", otherwise=f"{TP_ALONE}, also across nodes")),
    **_each("--data-parallel-size -dp --data-parallel-size-local -dpl", only("1", otherwise=REPLICAS)),
    **_each(
        "--data-parallel-address -dpa --data-parallel-rpc-port -dpp --data-parallel-start-rank -dpr "
        "--data-parallel-rank -dpn --data-parallel-backend -dpb",
        refused(REPLICAS),
    ),
    **_each("--data-parallel-hybrid-lb -dph --data-parallel-external-lb -dpe", off(REPLICAS)),
    **_each("--master-addr --master-port", refused(ONE_COMMAND)),
    "--headless": off(ONE_COMMAND),
    **_each("--kv-transfer-config --kv-events-config", refused("prefill and decoding share one engine")),
    **_no_effect(
        TP_ALONE,
        "--decode-context-parallel-size -dcp --prefill-context-parallel-size -pcp --eplb-config "
        "--all2all-backend --expert-placement-strategy --distributed-timeout-seconds",
        "--enable-expert-parallel -ep --enable-dbo --disable-custom-all-reduce --enable-ep-weight-filter",
    ),
}
_FRONT = {
    "--served-model-name": FlagRule(_names, "many"),
    "--api-key": renamed("--api-keys", "many"),
    "--allowed-origins": FlagRule(_origins),
    "--max-num-queued-reqs": renamed("--max-queue"),
    "--shutdown-timeout": renamed("--grace-period"),
    **_each(
        "--allowed-methods --allowed-headers",
        only('["*"]', "*", otherwise="an allowed origin may use them all"),
    ),
    **_no_effect(
        FROM_TEMPLATE,
        "--chat-template-content-format --tool-parser-plugin --reasoning-parser-plugin --reasoning-config",
        "--enable-auto-tool-choice --enable-reasoning",
    ),
    **_no_effect(
        LOG,
        "--uvicorn-log-level --disable-access-log-for-endpoints",
        "--disable-log-requests --enable-log-requests --disable-log-stats --disable-uvicorn-access-log",
    ),
    **_no_effect(
        "replies always have that", switches="--enable-prompt-tokens-details --enable-request-id-headers"
    ),
    **_no_effect('`tool_choice: "none"` always does that', switches="--exclude-tools-when-tool-choice-none"),
    **_no_effect(
        "one front process streams each token as it comes", "--stream-interval --api-server-count -asc"
    ),
    "--response-role": only("assistant", otherwise="replies are the assistant's"),
    "--enable-force-include-usage": off("a request asks for it in `stream_options`"),
    "--return-tokens-as-token-ids": off("a request asks for `return_token_ids`"),
    "--trust-request-chat-template": off("only --chat-template gives one"),
    **_no_effect(
        "/metrics is always the same",
        switches="--enable-server-load-tracking --enable-mfu-metrics --kv-cache-metrics",
    ),
    "--enable-log-outputs": off(LOG),
    "--tool-server": refused("the client runs the tools"),
    **_each(
        "--uds --root-path --middleware --ssl-ca-certs", refused("put a reverse proxy in front for that")
    ),
    "--ssl-cert-reqs": only("0", otherwise="put a reverse proxy in front to check clients' certificates"),
    "--otlp-traces-endpoint": refused("there are no traces, only /metrics and the log"),
}
SERVE = _MODEL | _LORA | _MEMORY | _KERNELS | _RANKS | _FRONT
