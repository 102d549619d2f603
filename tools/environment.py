"""The parameters of `nybble serve` from the environment, which is how containers are configured."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any

import click
from click.core import ParameterSource

PREFIX = "NYBBLE_SERVE_"  # not NYBBLE_, since Kubernetes sets NYBBLE_PORT for a service named `nybble`
KEYS = f"{PREFIX}API_KEYS"

# What Kubernetes sets for a service whose name is or starts with `nybble-serve`.
_LINK_NAME = re.compile(r"_SERVICE_(HOST|PORT)($|_)|_PORT_\d+_(TCP|UDP|SCTP)($|_)")
_LINK_ADDRESS = re.compile(r"(tcp|udp|sctp)://")


def variable_of(parameter: click.Parameter) -> str:
    """NYBBLE_SERVE_KV_CACHE for --kv-cache, and NYBBLE_SERVE_MODEL for MODEL."""
    return PREFIX + max(parameter.opts, key=len).lstrip("-").replace("-", "_").upper()


class FromEnvironment(click.Command):
    """Variables stand in for the defaults, so they are checked as flags are, and a flag overrides them."""

    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        # click keeps the help option of a command's first context, and that may have no parent to give `-h`.
        self.context_settings["help_option_names"] = ["-h", "--help"]

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if set(args).isdisjoint(ctx.help_option_names):  # the help shows defaults, and must not show a key
            ctx.default_map = _read(self.params, os.environ)
        try:
            return super().parse_args(ctx, args)
        except click.BadParameter as error:
            source = ctx.get_parameter_source(error.param.name or "") if error.param else None
            if error.param and source is ParameterSource.DEFAULT_MAP:
                error.param_hint = variable_of(error.param)
            elif isinstance(error, click.MissingParameter) and error.param:
                advice = f"Give it here, or in {variable_of(error.param)}."
                raise click.MissingParameter(advice, ctx, error.param) from None
            raise

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        formatter.write_paragraph()
        with formatter.indentation():
            formatter.write_text(
                f"MODEL and every flag can come from the environment: {PREFIX}MODEL, {PREFIX}KV_CACHE=int8, "
                f"{PREFIX}PDL=false and so on. The command line overrides it."
            )


def _read(parameters: list[click.Parameter], environment: Mapping[str, str]) -> dict[str, str | list[str]]:
    """By the parameter's name. Space around a value is dropped, as secrets and CRLF files bring some."""
    known = {variable_of(parameter): parameter for parameter in parameters}
    values: dict[str, str | list[str]] = {}
    for variable, padded in environment.items():
        if not variable.upper().startswith(PREFIX) or _is_service_link(variable, padded):
            continue
        if variable not in known:
            raise click.UsageError(_unknown(variable, list(known)))
        parameter, text = known[variable], padded.strip()
        # An empty variable is an unset one. But empty keys are a lost secret, which their flag refuses.
        if parameter.name and (text or variable == KEYS):
            values[parameter.name] = re.split(r"\s*,\s*", text) if parameter.multiple else text
    return values


def _is_service_link(variable: str, value: str) -> bool:
    return bool(_LINK_NAME.search(variable) or (variable.endswith("_PORT") and _LINK_ADDRESS.match(value)))


def _unknown(variable: str, known: list[str]) -> str:
    word, words = variable.upper().removeprefix(PREFIX), [name.removeprefix(PREFIX) for name in known]
    if word.startswith("NO_") and word[3:] in words:
        advice = f"Did you mean {PREFIX}{word[3:]}=false?"
    elif near := get_close_matches(word, words, n=1):
        advice = f"Did you mean {PREFIX}{near[0]}?"
    else:
        advice = "`nybble serve --help` lists them."
    return f"The variable {variable!a} stands for no flag. {advice}"
