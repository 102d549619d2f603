"""LMDeploy's flags, by command. One that is the same here, such as --tp, needs no rule."""

from __future__ import annotations

import json
import logging
import os
from pathlib import Path

from ... import NybbleError
from ...server.pipeline.engine_config import kv_cache_of, pool_of
from . import speculation
from .rules import CommandLine, FlagRule, needless, off, only, refused, renamed

TP_ALONE = "nybble splits a model by --tp alone"
ONE_COMMAND = "run one command for all the nodes, with --tp N --executor ray --ray-address HOST:PORT"
REPLICAS = "`nybble replicas MODEL --replicas N` starts N servers behind one endpoint (docs/deploy.md)"
PLANNED = "the memory plan sizes each step"
FROM_TEMPLATE = "the format is found from the chat template"


def _model(value: str, line: CommandLine) -> None:
    line.arguments.append(value)


def _revision(value: str, line: CommandLine) -> str | None:
    if not line.arguments or Path(line.arguments[-1]).expanduser().is_dir():
        return "MODEL is not on the hub"
    line.arguments[-1] += f"@{value}"
    return None


def _download_dir(value: str, line: CommandLine) -> None:
    line.environment["HF_HUB_CACHE"] = value


def _quant_policy(value: str, line: CommandLine) -> None:
    line.options.append(f"--kv-cache={kv_cache_of(value)}")


def _pool(value: str, line: CommandLine) -> None:
    name, size = pool_of(value, line.given.get("--cache-block-seq-len", "64"))
    line.options.append(f"--{name.replace('_', '-')}={size}")


def _prefix_cache(value: str, line: CommandLine) -> str | None:
    line.options.append("--prefix-cache" if value == "true" else "--no-prefix-cache")
    return "it is on by default" if value == "true" else None


def _text_only(value: str, line: CommandLine) -> None:
    if value == "true":
        line.options.append("--max-image-tokens=0")


def _executor(value: str, line: CommandLine) -> None:
    if value.lower() not in ("uni", "mp", "ray"):
        raise NybbleError("expected uni, mp or ray")
    line.options.append(f"--executor={'ray' if value.lower() == 'ray' else 'local'}")


def _log_level(value: str, line: CommandLine) -> None:
    line.log_level = logging.getLevelNamesMapping().get(value.upper())
    if line.log_level is None:
        raise NybbleError("expected DEBUG, INFO, WARNING, ERROR or CRITICAL")


def _ssl(value: str, line: CommandLine) -> None:
    for name in ("SSL_CERTFILE", "SSL_KEYFILE") if value == "true" else ():
        if not os.environ.get(name):
            raise NybbleError(f"{name} is not set. Set it, or use --ssl-certfile and --ssl-keyfile")
        line.options.append(f"--{name.lower().replace('_', '-')}={os.environ[name]}")


def _meta_instruction(value: str, line: CommandLine) -> None:
    if "--chat-template" in line.given:
        raise NybbleError("put it in the JSON of --chat-template, as meta_instruction")
    line.options.append(f"--chat-template={json.dumps({'meta_instruction': value})}")


def _calib_samples(value: str, line: CommandLine) -> None:
    """With no samples, LMDeploy's AWQ is plain rounding."""
    rounds = value == "0" and "--method=awq" in line.options
    line.options.append("--method=rtn" if rounds else f"--calib-samples={value}")


def _group_size(value: str, line: CommandLine) -> None:
    if value != "0":  # which stands for the checkpoint's own
        line.options.append(f"--group-size={value}")


def _device(value: str, line: CommandLine) -> None:
    name, _, index = value.partition(":")
    line.options.append(f"--device={name}")
    if index.isdecimal():
        shown = os.environ.get("CUDA_VISIBLE_DEVICES")
        cards = [index] if shown is None else shown.split(",")[int(index) :]
        if not cards:
            raise NybbleError(f"CUDA_VISIBLE_DEVICES is {shown!r}, which has no card {index}")
        line.environment["CUDA_VISIBLE_DEVICES"] = cards[0]
    elif index:
        raise NybbleError("expected cuda, cuda:N or cpu")


MODEL = {
    **dict.fromkeys(["--model", "--model-path"], FlagRule(_model)),
    "--revision": FlagRule(_revision),
    "--download-dir": FlagRule(_download_dir),
    "--trust-remote-code": needless("no code from a checkpoint is ever run", "switch"),
}
ENGINE = MODEL | {
    "--backend": only(
        "turbomind", "pytorch", notice="there is one engine", otherwise="expected turbomind or pytorch"
    ),
    "--quant-policy": FlagRule(_quant_policy),
    "--cache-max-entry-count": FlagRule(_pool),
    "--cache-block-seq-len": needless("a page always holds 64 tokens"),
    "--kernel-block-size": needless("a page always holds 64 tokens"),
    "--enable-prefix-caching": FlagRule(_prefix_cache, "switch"),
    "--instance-num": renamed("--max-batch-size"),
    **dict.fromkeys(
        ["--max-prefill-token-num", "--num-tokens-per-iter", "--max-prefill-iters"], needless(PLANNED)
    ),
    "--eager-mode": needless("CUDA graphs are used only if they give the bits of eager steps", "switch"),
    "--cudagraph-capture-batch-sizes": needless("the memory plan chooses the graphs", "many"),
    "--async": needless("the host always runs a step ahead"),
    "--communicator": needless("ranks always talk through NCCL"),
    "--distributed-executor-backend": FlagRule(_executor),
    "--logprobs-mode": only("raw_logprobs", otherwise="log-probabilities are reported, and never logits"),
    "--rope-scaling-factor": only("0", "0.0", otherwise="set rope_scaling with --hf-overrides"),
    "--adapters": renamed("--adapters", "many"),
    **speculation.LMDEPLOY,
    "--dp": only("1", otherwise=REPLICAS),
    **dict.fromkeys(["--ep", "--cp"], only("1", otherwise=TP_ALONE)),
    "--nnodes": only("1", otherwise=ONE_COMMAND),
    "--node-rank": only("0", otherwise=ONE_COMMAND),
    "--role": only("hybrid", otherwise="prefill and decoding share one engine"),
    "--dist-init-addr": refused(ONE_COMMAND),
    "--migration-backend": needless("prefill and decoding share one engine"),
    **dict.fromkeys(["--enable-microbatch", "--enable-eplb"], needless(TP_ALONE, "switch")),
    "--vision-max-batch-size": needless("the encoder takes one tile at a time"),
    "--language-model-only": FlagRule(_text_only, "switch"),
    "--allowed-media-domains": renamed("--allowed-media-domains", "many"),
    "--cap": only("chat", otherwise="set capability in the JSON of --chat-template"),
    "--log-level": FlagRule(_log_level),
}
ADDRESS = {
    "--server-name": renamed("--host"),
    "--server-port": renamed("--port"),
    "--share": off("no tunnel is opened; --server-name 0.0.0.0 opens the page to your network"),
    "--restful-api": needless("a URL is told from a model by its http://", "switch"),
}
SERVE = ENGINE | ADDRESS | {
    "--api-keys": renamed("--api-keys", "many"),
    "--allow-origins": renamed("--allow-origins", "many"),
    **dict.fromkeys(
        ["--allow-methods", "--allow-headers"],
        only("*", otherwise="an origin that --allow-origins names may use them all", takes="many"),
    ),
    "--allow-credentials": needless("keys come in a header, and there are no cookies", "switch"),
    "--ssl": FlagRule(_ssl, "switch"),
    "--meta-instruction": FlagRule(_meta_instruction),
    "--tool-call-parser": needless(FROM_TEMPLATE),
    "--reasoning-parser": needless(FROM_TEMPLATE),
    "--max-concurrent-requests": needless("requests beyond --max-batch-size wait their turn"),
    "--max-log-len": needless("prompts are never logged"),
    "--enable-metrics": needless("/metrics is always on", "switch"),
    "--disable-metrics": off("/metrics is always on; --api-keys closes it to strangers"),
    "--disable-fastapi-docs": needless("there is no Swagger page", "switch"),
    "--enable-abort-handling": off("a client stops its request by closing the connection"),
    "--allow-terminate-by-client": off("only a signal stops the server"),
    "--proxy-url": refused(f"servers do not register with a proxy: {REPLICAS}"),
}  # fmt: skip
CHAT = ENGINE | {
    **dict.fromkeys(["--meta-instruction", "--sys-instruct"], renamed("--system")),
    "--session-id": needless("the history is kept here, and not by the server"),
    "--stream-output": needless("replies are always streamed", "switch"),
}
CONVERT = MODEL | {
    "--group-size": FlagRule(_group_size),
    "--tp": needless("the result serves at any --tp"),
    "--dtype": needless("weights are kept as they are; give it to `serve`"),
    "--quant-path": refused("give the quantized checkpoint's folder as MODEL"),
}
LITE = MODEL | {
    "--calib-samples": FlagRule(_calib_samples),
    "--device": FlagRule(_device),
    "--search-scale": needless("scales are always searched for", "switch"),
    "--dtype": needless("calibration sums in float32, and the result keeps the checkpoint's type"),
}
FOUR_BITS = LITE | {
    "--w-bits": only("4", otherwise="weights have 4 bits, or 8 with `lite smooth_quant`"),
    "--w-group-size": renamed("--group-size"),
    "--w-sym": off("AWQ's format has a zero point, which is the more accurate"),
}
EIGHT_BITS = LITE | {"--quant-dtype": only("int8", otherwise="only int8 is written")}
