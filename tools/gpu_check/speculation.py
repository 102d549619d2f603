"""Speculation with a draft model and with a draft layer, on small checkpoints."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ...gpu.sampling import Sampling
from ...gpu.spans import VERIFY_ROWS, DrafterCosts
from ...server.engine.ipc.messages import Generate, Token
from ...server.engine.loop import StepLoop
from ..dev.synthetic.decoder import write_checkpoint
from . import scoring
from .check import Target, require
from .whole_models import start_untuned

PROMPT_TOKENS, ANSWER_TOKENS = 56, 16  # so that drafts cross the end of a page
LEAST_ACCEPTANCE = 0.7  # of a model that drafts for itself, which only a near tie should make wrong


def drafts_against_cpu(target: Target, settings: dict[str, Any]) -> str:
    """By the checkpoint's draft layer, or if it has none, by a second copy of itself."""
    folder, is_layer = write_checkpoint(target.new_folder(), **settings), "draft_layer" in settings
    flags = {"speculate": "mtp"} if is_layer else {"speculate": "draft", "draft_model": str(folder)}
    runner = start_untuned(target, folder, draft_tokens=3, **flags)
    free = DrafterCosts(is_layer, pass_micros=(0,) * (VERIFY_ROWS + 1))  # so that it always drafts
    loop, tokens = StepLoop(runner, replace(runner.limits, drafter=free)), list[Token]()
    prompt = scoring.prompts_for(folder)[0][:PROMPT_TOKENS]
    loop.add(Generate(0, prompt, ANSWER_TOKENS, Sampling(temperature=0), score_prompt=True))
    while loop.busy:
        for output in loop.step():
            require(not output.error, f"a request failed: {output.error}")
            tokens += [*output.prompt_tokens, *output.tokens]
    text, stats = [prompt[0], *(token.id for token in tokens)], loop.stats
    found = scoring.compare(folder, [text], [token.logprob for token in tokens])
    found += f"; {stats.accepted} of {stats.drafted} drafts were accepted"
    require(stats.drafted > 0 and (is_layer or stats.accepted >= LEAST_ACCEPTANCE * stats.drafted), found)
    return found
