"""How `nybble serve` fails to start, and how it ends."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import aiohttp
import pytest
from safetensors.numpy import load_file, save_file

from nybble.models.synthetic import write_checkpoint
from support.served import launched, served

FLAGS = ("--device", "cpu", "--kv-tokens", "65536")
ENDLESS = {"prompt": "X", "max_tokens": 30_000, "ignore_eos": True}
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="finds the engine's process in /proc")


@pytest.fixture
def model(tmp_path):
    return write_checkpoint(tmp_path / "model", max_position_embeddings=32768)


def failure(model, *flags, port=None):
    """The one line that a failed start prints."""
    with launched(model, *FLAGS, *flags, port=port) as server:
        assert server.exit_status() == 1
        (line,) = server.log.splitlines()
    return line


def test_a_taken_port_fails_before_the_model_is_looked_for(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port} on 127.0.0.1 is already in use" in failure(tmp_path / "absent", port=port)


def test_a_missing_folder(tmp_path):
    assert "no folder" in failure(tmp_path / "absent")


def test_a_missing_tensor(model):
    tensors = load_file(model / "model.safetensors")
    del tensors["model.layers.1.mlp.up_proj.weight"]
    save_file(tensors, model / "model.safetensors")
    assert "model.layers.1.mlp.up_proj" in failure(model)


def test_a_truncated_file(model):
    os.truncate(model / "model.safetensors", 100_000)
    assert "model.safetensors" in failure(model)


def test_the_command_line_imports_nothing_heavy_until_a_command_runs():
    code = "import sys, nybble.tools.cli; assert not {'numpy', 'aiohttp'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@linux_only
def test_a_signal_while_the_model_is_being_fetched(model):
    (model / "config.json").unlink()
    os.mkfifo(model / "config.json")  # reading it never returns, like a stalled download
    with launched(model, *FLAGS) as server:
        server.wait_until(lambda: server.health() == 503)
        server.process.send_signal(signal.SIGINT)
        assert (server.exit_status(), server.log) == (0, "")


@linux_only
def test_a_signal_while_the_engine_is_loading(model):
    with launched(model, *FLAGS) as server:
        server.wait_until(server.children)
        (engine,) = server.children()
        os.kill(engine, signal.SIGSTOP)
        server.process.send_signal(signal.SIGTERM)
        assert (server.exit_status(), server.log) == (0, "")
        assert not Path(f"/proc/{engine}").exists()


@linux_only
@pytest.mark.parametrize(
    ("target", "number", "status", "reason"),
    [
        ("front", signal.SIGINT, 0, "shut down"),
        ("front", signal.SIGTERM, 0, "shut down"),
        ("engine", signal.SIGKILL, 1, "signal 9"),
    ],
)
async def test_open_requests_get_an_error_and_nothing_is_left(model, target, number, status, reason):
    with served(model, *FLAGS) as server:
        (engine,) = server.children()
        async with aiohttp.ClientSession(server.url) as session, session.ws_connect("/v1/ws") as connection:
            await connection.send_json({"id": 0, "type": "completions", "body": ENDLESS})
            await connection.receive_json()
            stream = await session.post("/v1/completions", json=ENDLESS | {"stream": True})
            await stream.content.readline()

            os.kill(engine if target == "engine" else server.process.pid, number)
            *_, event, done = filter(None, (await stream.text()).splitlines())
            *_, message = [json.loads(message.data) async for message in connection]

        assert reason in json.loads(event.removeprefix("data: "))["error"]["message"]
        assert done == "data: [DONE]"
        assert reason in message["body"]["error"]["message"]
        assert connection.close_code == aiohttp.WSCloseCode.GOING_AWAY
        assert server.exit_status() == status
        assert len(server.log.splitlines()) == 1 + status, server.log
        assert not Path(f"/proc/{engine}").exists()
