"""LMDeploy's and vLLM's commands, as ours."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise

import click

from ...server.log import LogFormat, LogFormatter
from ..environment import PREFIX
from . import lmdeploy, vllm
from .rules import CommandLine, FlagRule
from .words import HELP, did_you_mean, read_words

Rules = Mapping[str, FlagRule]

URL = re.compile(r"https?://", re.IGNORECASE)
GRADIO_PORT = 6006
SERVE_COMMANDS = ("api_server", "api_client", "gradio")
SERVE = lmdeploy.SERVE | vllm.SERVE
SERVERS = ("serve", "replicas")
OURS = {"serve": SERVE, "replicas": SERVE, "plan": SERVE, "chat": lmdeploy.CHAT, "convert": lmdeploy.CONVERT}
LITE: dict[str, tuple[str, list[str], Rules]] = {
    "auto-awq": ("quantize", ["--method=awq"], lmdeploy.FOUR_BITS),
    "auto-gptq": ("quantize", ["--method=awq"], lmdeploy.FOUR_BITS),
    "smooth-quant": ("quantize", ["--method=smooth"], lmdeploy.EIGHT_BITS),
    "calibrate": ("calibrate", [], lmdeploy.LITE),
}
LITE_HELP = "`nybble lite` takes auto_awq, auto_gptq, smooth_quant or calibrate, each with --help."
KV_QPARAMS = (
    "kv_qparams is not needed: the KV cache is quantized as it is written, with no calibration. "
    "Serve with --quant-policy 8 (our --kv-cache int8), or with --quant-policy 4 (int4)."
)


def adopt(ctx: click.Context, words: list[str]) -> list[str]:
    """The words for `nybble` itself to read. The notices have been printed."""
    group = ctx.command
    assert isinstance(group, click.Group)
    line = translate(words, lambda name: group.get_command(ctx, name))
    if line is None:
        return words
    formatter = LogFormatter(_log_format(line))
    for notice in line.notices:
        click.echo(formatter.format(logging.makeLogRecord({"msg": notice, "levelname": "INFO"})), err=True)
    os.environ.update(line.environment)
    if line.log_level:
        logging.disable(line.log_level - 1)
    return line.argv


def translate(words: Sequence[str], find: Callable[[str], click.Command | None]) -> CommandLine | None:
    """None for a command that LMDeploy lacks. `find` gives ours by name."""
    first, second = (word.replace("_", "-") for word in [*words, "", ""][:2])
    if first == "lite":
        line, rules, rest = *_lite(second), words[2:]
    elif first == "serve" and second in ("api-server", "api-client", "gradio", "proxy"):
        line, rules, rest = *_serve(second, words[2:]), words[2:]
    elif (first, second) == ("plan", "api-server"):
        line, rules, rest = CommandLine("plan"), SERVE, words[2:]
    elif first == "check-env":
        line, rules, rest = CommandLine("check_env"), {}, words[1:]
    elif first in OURS:
        line, rules, rest = CommandLine(first), OURS[first], words[1:]
    else:
        return None
    command = find(line.command)
    assert command is not None
    if line.command == "plan":
        _read_plan(rest, line, command, find("serve"))
    else:
        read_words(rest, line, rules, command.params)
    if line.command in SERVERS:
        _keep_vllms_port(line, command)
    _read_arguments(line, second)
    if len(rest) == len(words) - 2 and any(word in HELP for word in line.options):
        line.notices.append("these are nybble's own flags; docs/switching.md has LMDeploy's, which work too")
    return line


def _log_format(line: CommandLine) -> LogFormat:
    given = line.given.get("--log-format", os.environ.get(f"{PREFIX}LOG_FORMAT", ""))
    return "plain" if line.command not in SERVERS else "json" if given.strip() == "json" else "text"


def _read_plan(
    words: Sequence[str], line: CommandLine, plan: click.Command, serve: click.Command | None
) -> None:
    """It takes any line that `serve` does, and leaves out the flags that no plan depends on."""
    assert serve
    read_words(words, line, SERVE, [*serve.params, *plan.params])
    known = {name for each in plan.params for name in (*each.opts, *each.secondary_opts)}
    line.options = [option for option in line.options if option.partition("=")[0] in (*known, *HELP)]


def _keep_vllms_port(line: CommandLine, command: click.Command) -> None:
    """Clients of a line that only vLLM would have taken look for the server on vLLM's port."""
    shared = {
        *lmdeploy.SERVE,
        "--generation-config",
        *(name for each in command.params for name in each.opts),
    }
    has_port = any(option.startswith("--port=") for option in line.options) or os.environ.get(f"{PREFIX}PORT")
    if line.given.keys() & vllm.SERVE.keys() - shared and not has_port:
        line.options.append(f"--port={vllm.PORT}")


def _lite(name: str) -> tuple[CommandLine, Rules]:
    if name in ("kv-qparams", *HELP):
        click.echo(LITE_HELP if name in HELP else KV_QPARAMS)
        raise click.exceptions.Exit(0)  # so that a script goes on
    if name not in LITE:
        known = [each.replace("-", "_") for each in (*LITE, "kv-qparams")]
        raise click.UsageError(LITE_HELP + did_you_mean(name.replace("-", "_"), known))
    command, options, rules = LITE[name]
    line = CommandLine(command, options=[*options, "--work-dir=./work_dir"])  # of two values, the later holds
    if name == "auto-gptq":
        line.notices.append("auto_gptq is auto_awq here: it rounds as GPTQ does, and writes AWQ's layout")
    return line, rules


def _serve(name: str, rest: Sequence[str]) -> tuple[CommandLine, Rules]:
    if name == "proxy":
        raise click.UsageError(
            f"Servers do not register with a proxy: {lmdeploy.REPLICAS}. "
            "For servers that you start yourself, any HTTP load balancer will do, with /ready as its probe."
        )
    if name == "api-client":
        return CommandLine("chat"), lmdeploy.CHAT
    if name == "api-server":
        return CommandLine("serve"), SERVE
    port = [f"--port={GRADIO_PORT}"]
    if any(URL.match(word) and not before.startswith("--") for before, word in pairwise(["", *rest])):
        return CommandLine("page", options=port), lmdeploy.ADDRESS
    return CommandLine("serve", options=port), SERVE | {"--batch-size": lmdeploy.SERVE["--instance-num"]}


def _read_arguments(line: CommandLine, second: str) -> None:
    """Where LMDeploy has a word before the model."""
    arguments = line.arguments
    if second == "api-client" and arguments and not URL.match(arguments[0]):
        arguments[0] = f"http://{arguments[0]}"
    if len(arguments) != 2:
        return
    if line.command == "convert":
        reason = "the model's own chat template is kept, unless --chat-template names another"
        line.notices.append(f"the name {arguments.pop(0)!r} is not needed: {reason}")
    elif line.command == "chat" and arguments[0] in ("turbomind", "torch"):
        line.notices.append(f"{arguments.pop(0)} is not needed: there is one engine")
    elif line.command == "serve" and (hint := did_you_mean(arguments[0], SERVE_COMMANDS)):
        raise click.UsageError(f"There is no command `serve {arguments[0]}`.{hint}")
