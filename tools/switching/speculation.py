"""LMDeploy's and vLLM's flags for speculation. Several may describe one method, so they are read together."""

from __future__ import annotations

from functools import partial
from typing import Any

from ... import NybbleError
from ...server.pipeline.speculative_config import SpeculativeConfig
from .rules import CommandLine, FlagRule, json_object

TOKENS = "num_speculative_tokens"
# The key of vLLM's object that each flag gives. None is for the whole object.
LMDEPLOY_KEYS = {
    "--speculative-algorithm": "method",
    "--speculative-draft-model": "model",
    "--speculative-num-draft-tokens": TOKENS,
}
VLLM_KEYS = {
    **dict.fromkeys(("--speculative-config", "-sc")),
    "--spec-method": "method",
    **dict.fromkeys(("--spec-model", "--speculative-model"), "model"),
    **dict.fromkeys(("--spec-tokens", "--num-speculative-tokens"), TOKENS),
}
KEYS = VLLM_KEYS | LMDEPLOY_KEYS


def _speculation(flag: str, value: str, line: CommandLine) -> str | None:
    """The first of the flags acts for all."""
    given = [name for name in KEYS if name in line.given]
    if flag != given[0]:
        return None
    settings: dict[str, Any] = {}
    for name in given:
        text = line.given[name]
        own = int(text) if KEYS[name] == TOKENS and text.isdecimal() and len(text) < 10 else text
        settings |= {key: own} if (key := KEYS[name]) else json_object(text)
    if (rule := settings.get("rejection_sample_method")) in ("synthetic", "fly"):
        raise NybbleError(f"{rule} acceptance changes the answer, and nybble keeps that of plain decoding")
    method, model = settings.get("method"), settings.get("model")
    options = SpeculativeConfig(method, model, settings.get(TOKENS)).options((line.arguments or [""])[-1])
    if not (method or model):
        if not line.given.keys() & {"--speculate", "--draft-model"}:
            return "nothing says what drafts"
        del options["speculate"]
    if "draft_model" in options and settings.get("revision"):
        options["draft_model"] += f"@{settings['revision']}"
    line.options += [f"--{name.replace('_', '-')}={own}" for name, own in options.items()]
    return None


LMDEPLOY, VLLM = (
    {flag: FlagRule(partial(_speculation, flag)) for flag in keys} for keys in (LMDEPLOY_KEYS, VLLM_KEYS)
)
