"""`nybble bench serve`: a load generator for any OpenAI-compatible server."""

from __future__ import annotations

import math
import random
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import click
import msgspec
import uvloop
from click.core import ParameterSource

from ...models.checkpoint.source import resolve_model
from ...models.config import read_config
from ...server.http.listener import allow_open_files
from ...server.text.tokenizer.tokenizer import Tokenizer
from .flags import counts, json_flag, plot_flag
from .load_report import format_table, summarize, sweep_panels, sweep_table
from .load_run import TRANSPORTS, run_load
from .load_traffic import Json, Traffic
from .plot import draw
from .sharegpt import estimate_tokens, sample_exchanges
from .tables import json_text

_CONCURRENCY = 16
_POSITIVE = click.FloatRange(min=0, min_open=True)


def _root_url(text: str) -> str:
    if not re.match(r"https?://[^/]", text):
        raise ValueError(f"{text!r} is not an address such as http://127.0.0.1:23333")
    return text.rstrip("/").removesuffix("/v1")


def _lengths(text: str) -> tuple[int, int]:
    if match := re.fullmatch(r"(\d+)(?::(\d+))?", text):
        low, high = int(match[1]), int(match[2] or match[1])
        if 0 < low <= high:
            return low, high
    raise ValueError(f"{text!r} is not a length such as 200, or a range such as 100:300")


def _rates(text: str) -> list[float]:
    with suppress(ValueError):
        rates = sorted(set(map(float, text.split(","))))
        if all(0 < rate < math.inf for rate in rates):
            return rates
    raise ValueError(f"{text!r} is not a rate such as 2.5, or a list such as 5,10,20")


def _json_object(text: str) -> Json:
    try:
        return msgspec.json.decode(text, type=Json)
    except msgspec.DecodeError as error:
        raise ValueError(f"{text!r} is not a JSON object: {error}") from error


@click.command(context_settings={"show_default": True})
@click.argument("url", type=_root_url, default="http://127.0.0.1:23333")
@click.option("--model", help="Default: the first that the server lists.")
@click.option("--api", type=click.Choice(["chat", "completions"]), default="chat")
@click.option("--transport", type=click.Choice(list(TRANSPORTS)), default="sse")
@click.option("--requests", type=click.IntRange(min=1), default=100)
@click.option(
    "--concurrency", type=counts, metavar="N[,N...]", help=f"Requests kept open. Default: {_CONCURRENCY}."
)
@click.option(
    "--rate",
    type=_rates,
    metavar="X[,X...]",
    help="Requests a second, as Poisson arrivals, in place of --concurrency.",
)
@click.option("--sharegpt", metavar="FILE", help="Take prompts and answer lengths from these conversations.")
@click.option("--tokenizer", metavar="MODEL", help="For counting --sharegpt's tokens. Default: an estimate.")
@click.option("--prompt-tokens", type=_lengths, default="200", metavar="N[:M]", help="A length or a range.")
@click.option("--output-tokens", type=_lengths, default="180", metavar="N[:M]", help="A length or a range.")
@click.option("--vocab-size", type=click.IntRange(1), help="Send token ids below this, for exact lengths.")
@click.option(
    "--extra-body", type=_json_object, default="{}", metavar="JSON", help="Fields for each request."
)
@click.option("--seed", type=int, help="Default: a new one, so that a second run misses the prefix cache.")
@click.option("--api-key", help="Sent as a bearer token.")
@click.option("--timeout", type=_POSITIVE, default=600, help="Seconds for each request.")
@plot_flag
@json_flag
def serve(
    url: str,
    model: str | None,
    transport: str,
    api_key: str | None,
    timeout: float,
    plot: Path | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Load the OpenAI-compatible server at URL, and report its throughput and latency.

    URL defaults to http://127.0.0.1:23333. A list for --rate or --concurrency makes a run for each.
    The exit status is 1 if any request fails.
    """
    allow_open_files()
    runs = []
    for traffic in _traffic(**options):
        model, timings = uvloop.run(
            run_load(traffic, url, transport=transport, model=model, api_key=api_key, timeout=timeout)
        )
        runs.append((traffic, summarize(timings)))

    first, report = runs[0]
    title = f"{model} at {url}: {first.api} over {transport}"
    if as_json:
        common = {"url": url, "model": model, "transport": transport, "sharegpt": options["sharegpt"]}
        results = [{"settings": common | _settings(each)} | msgspec.to_builtins(got) for each, got in runs]
        click.echo(json_text(results if len(runs) > 1 else results[0]))
    elif len(runs) > 1:
        click.echo(f"{title}, {first.requests} requests a run, seed {first.seed}\n\n{sweep_table(runs)}")
    else:
        pace = f"{first.rate:g} requests/s" if first.rate else f"concurrency {first.concurrency}"
        click.echo(f"{title}, {pace}, seed {first.seed}\n\n{format_table(report)}")
    if plot:
        draw(plot, [title], sweep_panels(runs))
    if any(report.failed for _, report in runs):
        raise SystemExit(1)


def _traffic(
    rate: list[float] | None,
    concurrency: list[int] | None,
    seed: int | None,
    sharegpt: str | None,
    tokenizer: str | None,
    **common: Any,
) -> list[Traffic]:
    """For each run. No two have the same prompts, or the later would find them in the prefix cache."""
    if rate and concurrency:
        raise click.UsageError("give --concurrency or --rate, not both")
    if common["vocab_size"] and common["api"] == "chat":
        raise click.UsageError("--vocab-size sends token ids, which only --api completions takes")
    if tokenizer and not sharegpt:
        raise click.UsageError("--tokenizer counts the tokens of --sharegpt, which is not given")
    source = click.get_current_context().get_parameter_source
    for name in ("prompt_tokens", "output_tokens", "vocab_size") if sharegpt else ():
        if source(name) is ParameterSource.COMMANDLINE:
            raise click.UsageError(
                f"--sharegpt sets prompts and lengths: leave out --{name.replace('_', '-')}"
            )

    seed = random.randrange(10**9) if seed is None else seed
    paces: list[Json] = [{"rate": each} for each in rate or ()]
    paces = paces or [{"concurrency": each} for each in concurrency or [_CONCURRENCY]]
    count, exchanges = common["requests"], []
    if sharegpt:
        exchanges = sample_exchanges(Path(sharegpt), count * len(paces), seed, _token_counter(tokenizer))
    return [
        Traffic(seed=seed + n, exchanges=exchanges[n * count : (n + 1) * count], **common, **pace)
        for n, pace in enumerate(paces)
    ]


def _token_counter(model: str | None) -> Callable[[str], int]:
    if model is None:
        return estimate_tokens
    folder = resolve_model(model, weights=False)
    tokenizer = Tokenizer(folder, vocab_size=read_config(folder).vocab_size, stop_ids=())
    return lambda text: len(tokenizer.encode(text))


def _settings(traffic: Traffic) -> Json:
    unused = ("prompt_tokens", "output_tokens") if traffic.exchanges else ()
    return {name: value for name, value in vars(traffic).items() if name not in ("exchanges", *unused)}
