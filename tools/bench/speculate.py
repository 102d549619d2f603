"""`nybble bench speculate`: the same greedy requests, with and without speculation."""

from __future__ import annotations

import time
from dataclasses import replace
from statistics import median
from typing import Any

import click
import msgspec
import numpy as np

from ...gpu.sampling import Sampling
from ...models.checkpoint.source import resolve_model
from ...models.config import read_config
from ...server.engine.ipc.messages import EngineOptions, Generate, TokenBytes, TokenRules
from ...server.engine.loop import StepLoop
from ...server.engine.runner import Runner
from ...server.engine.startup.draft import with_draft_fetched
from ...server.engine.startup.start import start_runner
from ...server.text.tokenizer.tokenizer import Tokenizer
from ..options import (
    device_flag,
    draft_model_flag,
    draft_tokens_flag,
    dtype_flag,
    random_weights_flag,
    speculate_flag,
)
from .flags import json_flag
from .tables import columns, figure, json_text

PASSAGE = (
    "The ferry leaves the north pier at seven every morning, weather permitting. Tickets is sold at the "
    "green kiosk beside the fish market, and children under five travels free. The crossing takes about "
    "forty minutes. On the island, a bus meet each boat and runs to the lighthouse, stopping at the village "
    "and the old quarry on the way. Visitors who wants to see the seals should bring binoculars and keep to "
    "the marked path. The last ferry back leave at six, and there is no hotel on the island."
)
CODE = """def total_price(items, tax):
    total = 0
    for item in items:
        if item.quantity > 0:
            total += item.price * item.quantity
    if total > 100:
        total -= total * 0.05
    return round(total * (1 + tax), 2)"""
TASKS = {
    "edit a passage": f"Correct the grammar of this passage, and change nothing else.\n\n{PASSAGE}",
    "edit code": f"Rename the variable total to amount in this function.\n\n```python\n{CODE}\n```",
    "open chat": "Tell me about the history of lighthouses.",
}
# Open chat again, in a random few of the tokens, with no repeats. A draft model or layer does not know which.
POOR_DRAFTS, ONE_TOKEN_IN = "poor drafts", 100


class SpeculateRow(msgspec.Struct):
    task: str
    tokens: int
    steps: int  # that gave a token, with speculation
    drafted: int
    accepted: int
    same_text: bool
    speedup: float  # the median of the rounds' ratios, from the first token to the last
    text: str

    def cells(self) -> dict[str, str]:
        return {
            "task": self.task,
            "tokens": str(self.tokens),
            "tokens a step": figure(self.tokens / self.steps),
            "drafts accepted": f"{self.accepted} of {self.drafted}",
            "same text": "yes" if self.same_text else "NO",
            "times as fast": figure(self.speedup),
        }


def _answer(runner: Runner, loop: StepLoop, request: Generate) -> tuple[list[int], int, float]:
    """The tokens, the steps that gave them, and the seconds. Those include a drafter's work on the prompt."""
    loop.add(request)
    loop.step()
    runner.read_logits(1)  # waits for that step, which is the prefill
    tokens, steps, start = list[int](), 0, time.perf_counter()
    while loop.busy:
        for output in loop.step():
            if output.error:
                raise click.ClickException(output.error)
            tokens += (token.id for token in output.tokens)
            steps += 1
    return tokens, steps, time.perf_counter() - start


def _compare(task: str, runner: Runner, pieces: TokenBytes, request: Generate, rounds: int) -> SpeculateRow:
    """The counts are of the last round. Each has new loops, so it learns nothing from those before."""
    speedups, same = [], True
    for _ in range(rounds):
        plain_loop = StepLoop(runner, replace(runner.limits, drafts=0), pieces)
        plain, _, plain_seconds = _answer(runner, plain_loop, request)
        tokens, steps, seconds = _answer(runner, loop := StepLoop(runner, pieces=pieces), request)
        speedups.append(plain_seconds / seconds)
        same &= tokens == plain
    text = b"".join(pieces.pieces[id] for id in tokens).decode(errors="replace")
    drafts = loop.stats.drafted, loop.stats.accepted
    return SpeculateRow(task, len(tokens), steps, *drafts, same, median(speedups), text)


@click.command()
@click.argument("model")
@device_flag
@dtype_flag
@speculate_flag
@draft_model_flag
@draft_tokens_flag
@random_weights_flag
@click.option("--max-tokens", type=click.IntRange(2, 4096), default=128, metavar="N", help="In each answer.")
@click.option(
    "--task",
    "tasks",
    type=click.Choice([*TASKS, POOR_DRAFTS]),
    multiple=True,
    help="Only this one. It may be repeated.",
)
@click.option("--rounds", type=click.IntRange(1, 100), metavar="N", default=3, help="Of each, in turn.")
@json_flag
def speculate(
    model: str, max_tokens: int, tasks: tuple[str, ...], rounds: int, as_json: bool, **flags: Any
) -> None:
    """Count the tokens a step that speculation gets from MODEL, and check that its text is the same.

    MODEL is a folder or a Hugging Face id, of a model that follows instructions. --speculate is ngram, unless
    it or --draft-model is given.
    """
    weights = not flags["random_weights"]
    folder = resolve_model(model, weights=weights)
    config = read_config(folder)
    tokenizer = Tokenizer(folder, vocab_size=config.vocab_size, stop_ids=config.stop_ids)
    if flags["speculate"] == "off" and not flags["draft_model"]:
        flags["speculate"] = "ngram"
    options = EngineOptions(
        folder=str(folder),
        known_tokens=tokenizer.vocabulary.known_tokens,
        session_len=min(1024 + max_tokens, config.context),
        max_batch_size=1,
        **flags,
    )
    runner, _ = start_runner(with_draft_fetched(options, weights=weights))
    rows, vocabulary = [], tokenizer.vocabulary
    pieces = TokenBytes(vocabulary.pieces, vocabulary.special_ids, vocabulary.known_tokens)
    few = np.random.default_rng(0).permutation(vocabulary.known_tokens)[::ONE_TOKEN_IN].astype(np.int32)
    for task in tasks or [*TASKS, *([POOR_DRAFTS] if runner.draft else [])]:
        text = TASKS.get(task, TASKS["open chat"])
        if tokenizer.template:
            text = tokenizer.template.render([{"role": "user", "content": text}])
        request = Generate(0, tokenizer.encode(text), max_tokens, Sampling(temperature=0), tokenizer.stop_ids)
        if task == POOR_DRAFTS:
            no_repeats = Sampling(frequency_penalty=100, temperature=0)
            request = Generate(0, request.prompt, max_tokens, no_repeats, rules=TokenRules(few.tobytes()))
        rows.append(_compare(task, runner, pieces, request, rounds))
    click.echo(json_text(rows) if as_json else columns([row.cells() for row in rows]))
    if (
        (costs := runner.limits.drafter) and not as_json and options.device != "emulator"
    ):  # where none is timed
        drafts_step = costs.step_micros[1 + runner.limits.drafts]
        click.echo(
            f"\nAt start-up a step took {costs.step_micros[1]} µs, one with {runner.limits.drafts} drafts "
            f"{drafts_step} µs, and a draft pass {costs.pass_micros[1]} µs."
        )
