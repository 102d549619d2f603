"""`nybble bench serve`: a load generator for any OpenAI-compatible server."""

from __future__ import annotations

import random
import re
import resource
from contextlib import suppress
from typing import Any

import click
import msgspec
import uvloop

from .load_report import format_table, summarize
from .load_run import TRANSPORTS, run_load
from .load_traffic import Json, Traffic

_DEFAULT_CONCURRENCY = 16
_POSITIVE = click.FloatRange(min=0, min_open=True)


def _root_url(text: str) -> str:
    if not re.match(r"https?://[^/]", text):
        raise ValueError(f"{text!r} is not an address such as http://127.0.0.1:23333")
    return text.rstrip("/").removesuffix("/v1")


def _lengths(text: str) -> tuple[int, int]:
    if match := re.fullmatch(r"(\d+)(?::(\d+))?", text):
        least, most = int(match[1]), int(match[2] or match[1])
        if 0 < least <= most:
            return least, most
    raise ValueError(f"{text!r} is not a length such as 200, or a range such as 100:300")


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
    "--concurrency", type=click.IntRange(min=1), help=f"Requests kept open. Default: {_DEFAULT_CONCURRENCY}."
)
@click.option(
    "--rate", type=_POSITIVE, help="Requests a second, as Poisson arrivals, in place of --concurrency."
)
@click.option("--prompt-tokens", type=_lengths, default="200", metavar="N[:M]", help="A length or a range.")
@click.option("--output-tokens", type=_lengths, default="180", metavar="N[:M]", help="A length or a range.")
@click.option(
    "--vocab-size", type=click.IntRange(min=1), help="Send token ids below this, for exact lengths."
)
@click.option(
    "--extra-body", type=_json_object, default="{}", metavar="JSON", help="Fields for each request."
)
@click.option("--seed", type=int, help="Default: a new one, so that a second run misses the prefix cache.")
@click.option("--api-key", help="Sent as a bearer token.")
@click.option("--timeout", type=_POSITIVE, default=600, help="Seconds for each request.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON in place of the table.")
def serve(
    url: str,
    model: str | None,
    transport: str,
    api_key: str | None,
    timeout: float,
    as_json: bool,
    **options: Any,
) -> None:
    """Load the OpenAI-compatible server at URL, and report its throughput and latency.

    URL defaults to http://127.0.0.1:23333. The exit status is 1 if any request fails.
    """
    traffic = _traffic(options)
    _allow_many_sockets()
    model, timings = uvloop.run(
        run_load(traffic, url, transport=transport, model=model, api_key=api_key, timeout=timeout)
    )
    report = summarize(timings)
    if as_json:
        settings = {"url": url, "model": model, "transport": transport} | msgspec.to_builtins(traffic)
        click.echo(
            msgspec.json.format(msgspec.json.encode({"settings": settings} | msgspec.to_builtins(report)))
        )
    else:
        pace = f"{traffic.rate:g} requests/s" if traffic.rate else f"concurrency {traffic.concurrency}"
        click.echo(f"{model} at {url}: {traffic.api} over {transport}, {pace}, seed {traffic.seed}\n")
        click.echo(format_table(report))
    if report.failed:
        raise SystemExit(1)


def _traffic(options: dict[str, Any]) -> Traffic:
    if options["rate"] and options["concurrency"]:
        raise click.UsageError("give --concurrency or --rate, not both")
    if options["vocab_size"] and options["api"] == "chat":
        raise click.UsageError("--vocab-size sends token ids, which only --api completions takes")
    if not options["rate"]:
        options["concurrency"] = options["concurrency"] or _DEFAULT_CONCURRENCY
    if options["seed"] is None:
        options["seed"] = random.randrange(10**9)
    return Traffic(**options)


def _allow_many_sockets() -> None:
    """Each SSE stream takes a descriptor, and the usual soft limit is 1,024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
