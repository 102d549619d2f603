"""`nybble chat`: a conversation in the terminal, with a model or with a server."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import click
import msgspec
from click.core import ParameterSource

from .. import NybbleError
from ..server.engine.ipc.messages import EngineOptions
from ..server.generate.names import ModelNames
from ..server.launch import LaunchOptions
from ..server.text.templates.choice import choose_template
from .chat_remote import Delta, Json, RemoteModel
from .options import engine_flags

if TYPE_CHECKING:
    from ..server.generate.llm import AsyncLLM
    from ..server.generate.parts import Part

Answerer = Callable[[list[Json]], Generator[Delta]]  # takes the messages so far

GUIDE = "An empty line sends. Ctrl-C stops a reply, `end` clears the history, and `exit` or Ctrl-D quits."
COMMANDS = ("end", "exit")
CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a terminal would obey them


@click.command()
@click.argument("model", metavar="MODEL_OR_URL")
@click.option("--system", metavar="TEXT", help="The system prompt.")
@click.option("--temperature", type=click.FloatRange(0, 100), help="0 is greedy. By default, the model's.")
@click.option("--max-tokens", type=click.IntRange(1), metavar="N", help="Most tokens in a reply.")
@click.option("--api-key", envvar="NYBBLE_API_KEY", show_envvar=True, metavar="KEY", help="For a server.")
@click.option(
    "--model-name",
    metavar="NAME",
    help="A server's model, by default its first; or one of --adapters, by default the first.",
)
@click.option("--chat-template", metavar="NAME_OR_FILE", help="A built-in name, Jinja, or LMDeploy's JSON.")
@engine_flags
def chat(
    model: str,
    system: str | None,
    temperature: float | None,
    max_tokens: int | None,
    api_key: str | None,
    model_name: str | None,
    chat_template: str | None,
    **flags: Any,
) -> None:
    """Chat in the terminal.

    MODEL_OR_URL is a folder, a Hugging Face id, or a server such as http://localhost:23333.
    """
    given = {"temperature": temperature, "max_tokens": max_tokens}
    settings = {name: value for name, value in given.items() if value is not None}
    opening = [{"role": "system", "content": system}] if system else []
    if "://" in model:
        _refuse_flags(["chat_template", *flags])
        remote = RemoteModel(model, api_key, model_name)
        converse(remote.name, partial(remote.answer, settings), opening)
    else:
        options = LaunchOptions(EngineOptions(folder=model, **flags), [model], choose_template(chat_template))
        adapter = (model_name or next(iter(flags["adapters"]))) if flags["adapters"] else ""
        ModelNames(options.names, adapters=flags["adapters"] or ()).find(adapter)
        with _local(options, settings, adapter) as answer:
            converse(adapter or model, answer, opening)


def converse(name: str, answer: Answerer, opening: list[Json]) -> None:
    """At a terminal an error ends only its turn. A script cannot react to one, and so gets exit status 1."""
    interactive, messages = sys.stdin.isatty(), opening
    if interactive:
        _edit_lines()
        _remark(f"Chatting with {name}.\n{GUIDE}")
    while (text := _read_turn(interactive)) not in (None, "exit"):
        if text == "end":
            messages = opening
            _remark("The history is cleared.")
            continue
        asked = [*messages, {"role": "user", "content": text}]
        try:
            if reply := _print_reply(answer(asked)):
                messages = [*asked, {"role": "assistant", "content": reply}]
        except NybbleError as error:
            if not interactive:
                raise
            _remark(f"{error}{' `end` clears the history.' if 'context length' in str(error) else ''}")


def _read_turn(interactive: bool) -> str | None:
    """Lines up to an empty one, or a command alone. None at the end of the input."""
    lines: list[str] = []
    while True:
        try:
            line = input(("... " if lines else "\n>>> ") if interactive else "")
        except EOFError:
            return "\n".join(lines) or None
        except KeyboardInterrupt:
            if not interactive:
                raise
            lines = []
            _remark("\n`exit` or Ctrl-D quits.")
            continue
        # A backspace over half of a character leaves bytes that are not text.
        line = line.encode(errors="surrogateescape").decode(errors="replace")
        line = line.removeprefix("\ufeff").removesuffix("\r")
        if not lines and line.strip().lower() in COMMANDS:
            return line.strip().lower()
        if line.strip():
            lines.append(line)
        elif lines:
            return "\n".join(lines)


def _print_reply(deltas: Generator[Delta]) -> str:
    """Return what was said, even if Ctrl-C has cut it short."""
    said, remark = "", None
    try:
        with closing(deltas):
            for reasoning, text, finish in deltas:
                said += text
                if reasoning:
                    click.secho(_plain(reasoning), nl=False, dim=True, err=True)
                click.echo(_plain(text), nl=False)
                if finish == "length":
                    remark = "The reply reached its limit of tokens."
    except KeyboardInterrupt:
        remark = "Stopped."
    finally:
        click.echo()
    if remark:
        _remark(remark)
    return said


@contextmanager
def _local(options: LaunchOptions, settings: Json, adapter: str) -> Iterator[Answerer]:
    # Here, since a chat with a server needs none of this.
    from ..server.generate.context import RequestContext
    from ..server.generate.defaults import with_defaults
    from ..server.generate.request import Conversation, GenerationRequest, SamplingParams
    from ..server.pipeline.engine_thread import EngineThread

    async def answer(messages: list[Json], llm: AsyncLLM, put: Callable[[Delta], None]) -> None:
        async def deliver(choice: int, part: Part) -> None:
            put(Delta(part.reasoning, part.text, part.finish))

        try:
            sampling = msgspec.convert(with_defaults(settings, llm.processor.defaults), SamplingParams)
        except msgspec.ValidationError as error:  # click's own range lets NaN through
            raise NybbleError(str(error)) from None
        chat, limit = Conversation(messages), settings.get("max_tokens")
        request = GenerationRequest(inputs=chat, model=adapter, sampling=sampling, max_tokens=limit)
        await (await llm.generate(request, RequestContext())).run(deliver)

    with closing(EngineThread(options)) as thread:
        if thread.llm.processor.tokenizer.template is None:
            raise NybbleError(f"{options.names[0]} has no chat template: give one with --chat-template")
        yield lambda messages: thread.stream(partial(answer, messages))


def _refuse_flags(names: list[str]) -> None:
    context = click.get_current_context()
    given = {name for name in names if context.get_parameter_source(name) == ParameterSource.COMMANDLINE}
    if flag := next((each.opts[0] for each in context.command.params if each.name in given), None):
        raise click.UsageError(f"{flag} is for a model. Give it to the server when that starts.")


def _edit_lines() -> None:
    """Arrow keys recall earlier lines, and a pasted text is one line, however many empty ones it holds."""
    with suppress(ImportError):
        import readline

        readline.parse_and_bind("set enable-bracketed-paste on")


def _plain(text: str) -> str:
    return CONTROLS.sub(lambda match: "" if match[0] == "\r" else repr(match[0])[1:-1], text)


def _remark(text: str) -> None:
    click.secho(_plain(text), dim=True, err=True)
