"""`nybble chat URL` and `serve api_client`, on the real routes and an engine that says what it is told."""

import asyncio
import os
import pty
import signal
import socket
import sys
from functools import partial

import pytest
from click.testing import CliRunner

from nybble.server.http.access import Access
from nybble.tools.cli import nybble


def run(*words, typed=""):
    return asyncio.to_thread(CliRunner().invoke, nybble, words, input=typed)


def turns(generation, model):
    text = b"".join(model.tokenizer.vocabulary.pieces[token] for token in generation.request.prompt).decode()
    return [turn.removeprefix("<|im_start|>") for turn in text.split("<|im_end|>\n")[:-1]]


@pytest.mark.parametrize("access", [Access(["secret"])])
async def test_a_script_of_lmdeploys(client, engine, model):
    engine.say(b"a\x1b[2Jb", "stop")
    typed = "\ufeffone\r\n  two\r\n\r\n\r\nthree\n\nend\n\nfour\nexit\n\nEXIT\nfive\n\n"
    flags = ["--api_key", "secret", "--session-id", "3", "--meta-instruction", "S"]
    result = await run("serve", "api_client", client.url + "/v1/", *flags, typed=typed)
    assert (result.exit_code, result.stdout) == (0, "a\\x1b[2Jb\n" * 3)  # a terminal is never told what to do
    first = ["system\nS", "user\none\n  two"]
    assert [turns(engine.started.get_nowait(), model) for _ in range(engine.started.qsize())] == [
        first,
        [*first, "assistant\na\x1b[2Jb", "user\nthree"],
        ["system\nS", "user\nfour\nexit"],
    ]
    assert "needs the right API key" in (await run("chat", client.url)).stderr


async def test_at_a_terminal_ctrl_c_stops_the_reply_and_not_the_program(client, engine, model):
    keyboard, terminal = pty.openpty()
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # tests run in the background ignore it
    command = [sys.executable, "-m", "nybble", "chat", client.url]
    process = await asyncio.create_subprocess_exec(
        *command, stdin=terminal, stdout=-1, stderr=-2, preexec_fn=heed
    )
    try:
        async with asyncio.timeout(120):
            engine.say(b"half", finish=None)
            os.write(keyboard, b"one\n\n")
            await process.stdout.readuntil(b"half")
            process.send_signal(signal.SIGINT)
            await (await engine.started.get()).cancelled.wait()

            engine.say(b"", "error", error="the card fell off")
            os.write(keyboard, b"lost\n\n")
            await process.stdout.readuntil(b"the card fell off")
            await engine.started.get()

            engine.say(b"ok")
            os.write(keyboard, b"two\n\n\x04")
            assert turns(await engine.started.get(), model) == ["user\none", "assistant\nhalf", "user\ntwo"]
            assert await process.wait() == 0
    finally:
        os.close(keyboard)
        os.close(terminal)
        if process.returncode is None:
            process.kill()


async def test_what_goes_wrong_is_named(client):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        cases = {
            (f"http://127.0.0.1:{closed.getsockname()[1]}",): "Is `nybble serve` running there?",
            ("http://127.0.0.1:port",): "is not a server's address",
            (client.url + "/elsewhere",): "Not Found",
            (client.url, "--tp", "2"): "--tp is for a model",
            (client.url, "--model-name", "other"): "There is no model 'other'",
            (client.url, "--api-key", "a\nb"): "holds a line break",
        }
        for words, message in cases.items():
            result = await run("chat", *words, typed="hello")
            assert result.exit_code and message in result.stderr
