"""Speculation as LMDeploy and vLLM describe it, and the options of ours that this comes to."""

from __future__ import annotations

from dataclasses import dataclass
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from ... import NybbleError
from ...gpu.spans import MAX_DRAFTS

LOOKUPS = ("ngram", "[ngram]", "ngram_gpu", "suffix")
METHODS = "nybble speculates by mtp, by draft_model or by ngram"


@dataclass(slots=True)
class SpeculativeConfig:
    method: str | None = None
    model: str | PathLike[str] | None = None
    num_speculative_tokens: int | None = None  # the most: fewer are drafted as acceptance falls

    def options(self, target: str) -> dict[str, Any]:
        """Fields of `EngineOptions`, for serving the model of this name."""
        model, tokens = self.model or "", self.num_speculative_tokens
        if not isinstance(model, str | PathLike):
            raise NybbleError(f"the draft model is {model!r}, expected a folder or a hub id")
        if tokens is not None and (type(tokens) is not int or tokens < 1):
            raise NybbleError(f"num_speculative_tokens is {tokens!r}, expected a whole number above 0")
        model, most = fspath(model), {"draft_tokens": min(tokens, MAX_DRAFTS)} if tokens else {}
        is_own = not model or Path(model) == Path(target) or model == target.partition("@")[0]
        # With no method, vLLM goes by the model.
        method = str(
            self.method or (model if model in LOOKUPS else "mtp" if is_own else "draft_model")
        ).lower()
        if method in LOOKUPS:
            return {"speculate": "ngram", **most}
        if method == "mtp" or method.endswith("_mtp"):
            if not is_own:
                raise NybbleError(f"{method} runs the served checkpoint's own draft layer: leave {model} out")
            return {"speculate": "mtp", **most}
        if method not in ("draft", "draft_model"):
            raise NybbleError(f"{method} is not supported: {METHODS}")
        if not model:
            raise NybbleError(f"{method} needs a model: a small one with the same vocabulary")
        return {"speculate": "draft", "draft_model": model, **most}
