"""`nybble eval`: what a setting costs in accuracy, through the serving path, on the user's own text."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal

import click
import msgspec
import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from .. import NybbleError
from ..gpu.choice import resolve_device
from ..gpu.sampling import NO_BIAS, NOT_FINITE, Sampling
from ..gpu.spans import Span, pages_for
from ..models.checkpoint.text_file import as_text
from ..models.config import read_config
from ..server.adapters import resolve_served
from ..server.engine.distributed.group import RankGroup
from ..server.engine.executor import start_model
from ..server.engine.ipc.messages import EngineOptions
from ..server.engine.request import NOT_FINITE_ERROR, SlottedAdapter
from ..server.engine.runner import Runner
from ..server.text.tokenizer.tokenizer import Tokenizer
from .options import engine_flags

DEFAULT_WINDOWS = 16
STEP_TOKENS = 256  # scored at once, which bounds the logits that are held
LONGEST_TOKEN = 128  # characters; it bounds how much of a large file is read


class EvalResult(msgspec.Struct, omit_defaults=True):
    model: str
    engine: str
    windows: int
    window_tokens: int
    scored_tokens: int
    perplexity: float
    reference: str | None = None
    reference_perplexity: float | None = None
    kl: float | None = None  # the mean of KL(reference || model), in nats
    top1_agreement: float | None = None

    def lines(self) -> Iterator[str]:
        yield f"{self.model} ({self.engine})"
        yield f"{self.scored_tokens} tokens scored, in {self.windows} windows of {self.window_tokens}\n"
        yield f"perplexity       {self.perplexity:.3f}"
        if self.reference:
            yield f"  of reference   {self.reference_perplexity:.3f}"
            yield f"kl               {self.kl:.3g} nats"
            yield f"top-1 agreement  {self.top1_agreement:.1%}"


@click.command("eval")
@click.argument("model")
@click.option(
    "--text",
    required=True,
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="In UTF-8 or UTF-16.",
)
@click.option(
    "--reference", metavar="MODEL", help="Compare with this model, with a plain cache; on a CPU, in float32."
)
@click.option(
    "--windows", type=click.IntRange(1), metavar="N", help="By default 16, or as many as the text has."
)
@click.option(
    "--window-tokens", type=click.IntRange(2), metavar="N", default=512, help="Each window runs alone."
)
@click.option("--json", "as_json", is_flag=True, help="Print the figures as JSON.")
@engine_flags
def evaluate(
    model: str,
    text: Path,
    reference: str | None,
    windows: int | None,
    window_tokens: int,
    as_json: bool,
    **flags: Any,
) -> None:
    """Measure a model's perplexity on a text, and its divergence from a reference."""
    adapters = flags.pop("adapters")
    if len(adapters or ()) > 1:
        raise NybbleError("eval scores one model at a time: give --adapters only one")
    named = [
        EngineOptions(folder=model, adapters=adapters),
        *([EngineOptions(folder=reference)] if reference else []),
    ]
    models = list(map(resolve_served, named))
    tokenizer = _shared_tokenizer(models, window_tokens)
    texts = _read_windows(text, tokenizer, windows, window_tokens)
    if (session_len := flags["session_len"] or window_tokens) < window_tokens:
        raise NybbleError(f"--window-tokens is {window_tokens}, and --session-len is only {session_len}")

    # The pool holds one window and no more, so that both models fit on one card.
    flags["session_len"], flags["kv_tokens"] = session_len, flags["kv_tokens"] or session_len
    flags |= {"speculate": "off", "draft_model": None, "draft_tokens": None}  # scoring drafts nothing
    options = EngineOptions(folder=models[0].folder, adapters=models[0].adapters, **flags)
    runner, ready = start_model(_for_scoring(options))
    runners = [runner]
    if reference:
        dtype: Literal["float32", "auto"] = "float32" if resolve_device(options.device) == "cpu" else "auto"
        plain = msgspec.structs.replace(
            options,
            folder=models[1].folder,
            adapters=models[1].adapters,
            dtype=dtype,
            kv_cache="auto",
            model_format=None,
        )
        runners.append(start_model(_for_scoring(plain))[0])

    shown, scored = click.format_filename(model), len(texts) * (window_tokens - 1)
    shown += "".join(f" with the adapter {name}" for name in adapters or ())
    perplexities, divergence, agreement = _compare(runners, texts)
    result = EvalResult(shown, ready.summary, len(texts), window_tokens, scored, perplexities[0])
    if reference:
        result.reference, result.reference_perplexity = click.format_filename(reference), perplexities[1]
        result.kl, result.top1_agreement = divergence, agreement
    click.echo(msgspec.json.encode(result).decode() if as_json else "\n".join(result.lines()))


def _for_scoring(options: EngineOptions) -> EngineOptions:
    """A step scores at least a token for each slot. But a recurrent model keeps a large state for each."""
    if read_config(Path(options.folder), base=options.is_adapted).is_recurrent:
        return msgspec.structs.replace(options, max_batch_size=options.max_batch_size or 1, snapshots=0)
    return msgspec.structs.replace(options, max_batch_size=options.max_batch_size or STEP_TOKENS)


def _shared_tokenizer(models: Sequence[EngineOptions], window_tokens: int) -> Tokenizer:
    """Refuse, before any weights load, models that cannot be compared or cannot take a window."""
    tokenizers = []
    for model in models:
        config = read_config(folder := Path(model.folder), base=model.is_adapted)
        if window_tokens > config.context:
            raise NybbleError(
                f"--window-tokens is {window_tokens}, and {folder} takes at most {config.context}"
            )
        tokenizers.append(Tokenizer(folder, vocab_size=config.vocab_size, stop_ids=()))
    ours, theirs = tokenizers[0].vocabulary.pieces, tokenizers[-1].vocabulary.pieces
    if ours != theirs:
        differing = sum(a != b for a, b in zip(ours, theirs, strict=False)) + abs(len(ours) - len(theirs))
        raise NybbleError(
            f"the model has {len(ours)} tokens and the reference {len(theirs)}, and {differing} of them "
            "differ: choose a reference with the same vocabulary"
        )
    return tokenizers[0]


def _read_windows(path: Path, tokenizer: Tokenizer, windows: int | None, size: int) -> list[list[int]]:
    """The text's first tokens, with no special tokens added, but for a BOS that the model needs."""
    most, opening = windows or DEFAULT_WINDOWS, tokenizer.missing_prefix([]) if tokenizer.needs_bos else []
    size -= len(opening)
    with path.open("rb") as stored, as_text(path, stored) as file:
        chunks = iter(partial(file.read, size * LONGEST_TOKEN), "")
        ids = tokenizer.encode("".join(chunk for _, chunk in zip(range(most), chunks, strict=False)))
    if len(ids) < (needed := (windows or 1) * size):
        raise NybbleError(
            f"{path} has {len(ids)} tokens, and {windows or 1} x {size} = {needed} are needed: "
            "give more text, or lower --windows or --window-tokens"
        )
    rows = len(tokenizer.vocabulary.pieces)
    if (highest := max(ids[: most * size])) >= rows:
        raise NybbleError(f"{path} holds token {highest}, and the model has only {rows}: remove that token")
    return [opening + ids[n * size : (n + 1) * size] for n in range(min(most, len(ids) // size))]


def _compare(
    runners: Sequence[Runner | RankGroup], texts: Sequence[list[int]]
) -> tuple[list[float], float, float]:
    """Each runner's perplexity; and between the last and the first, mean divergence and top-1 agreement."""
    losses, divergence, agreed = np.zeros(len(runners)), 0.0, 0
    total, step = sum(len(text) - 1 for text in texts), min(each.limits.step_samples for each in runners)
    with tqdm(total=total, desc="Scoring", unit="token", leave=False, disable=None) as progress:
        for text in texts:
            for chunks in zip(*(_predictions(runner, text, step) for runner in runners), strict=True):
                losses -= [scores.sum(dtype=np.float64) for scores, _ in chunks]
                ours, theirs = chunks[0][1], chunks[-1][1]
                divergence += float((np.exp(theirs) * (theirs - ours)).sum(dtype=np.float64))
                agreed += int((ours.argmax(axis=1) == theirs.argmax(axis=1)).sum())
                progress.update(len(ours))
    return np.exp(losses / total).tolist(), divergence / total, agreed / total


def _predictions(
    runner: Runner | RankGroup, text: list[int], step: int
) -> Iterator[tuple[NDArray[np.float32], NDArray[np.float32]]]:
    """A step at a time: log-probabilities of the text's next tokens, and of every token in their place."""
    adapters = runner.limits.adapters  # that of --adapters comes after MODEL's own
    adapter = SlottedAdapter(adapters - 1, 0) if adapters else None
    runner.admit(0, text, len(text), (), Sampling(), NO_BIAS, (), (), adapter)
    for start in range(0, len(text) - 1, step):
        stop = min(start + step, len(text) - 1)
        new_pages = tuple(range(pages_for(start), pages_for(stop)))
        samples = runner.submit([Span(0, start, stop, stop - start, new_pages)]).result()
        if (samples["token"] == NOT_FINITE).any():
            raise NybbleError(NOT_FINITE_ERROR)
        logits = runner.read_logits(stop - start)
        logits -= logits.max(axis=1, keepdims=True)
        logits -= np.log(np.exp(logits).sum(axis=1, keepdims=True, dtype=np.float64)).astype(np.float32)
        yield samples["logprob"], logits
