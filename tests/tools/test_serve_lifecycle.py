"""How `nybble serve` fails to start, and how it ends."""

import json
import os
import re
import shutil
import signal
import socket
import ssl
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import aiohttp
import pytest
from click.testing import CliRunner
from safetensors.numpy import load_file, save_file

from nybble.tools.cli import nybble
from nybble.tools.dev.synthetic.decoder import write_checkpoint
from support.served import downloading, launched, served, wait_for_all_to_end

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


def test_a_broken_tokenizer_is_reported_once_and_leaves_nothing(model):
    (model / "tokenizer.json").write_text("{")
    assert "tokenizer.json" in failure(model)


@pytest.mark.parametrize(
    ("flags", "variable", "words"),
    [
        (["--api-keys", " ,"], None, "holds no key"),
        ([], "", "holds no key"),
        (["--allow-origins", "localhost:3000"], None, "neither * nor an origin"),
        (["--ssl-keyfile", __file__], None, "needs --ssl-certfile"),
        (["--ssl-certfile", __file__], None, "cannot read a PEM certificate"),
    ],
)
def test_a_flag_that_would_not_protect_stops_the_start(flags, variable, words):
    result = CliRunner().invoke(nybble, ["serve", "absent", *flags], env={"NYBBLE_API_KEYS": variable})
    assert result.exit_code and words in result.output


@pytest.mark.skipif(not shutil.which("openssl"), reason="makes its certificate with openssl")
async def test_tls_keys_origins_and_aliases(model, tmp_path, monkeypatch):
    certificate, key, locked = (str(tmp_path / name) for name in ("certificate", "key", "locked"))
    make = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=test -addext"
    files = ["-out", certificate, "-keyout", key]
    subprocess.run([*make.split(), "subjectAltName=IP:127.0.0.1", *files], check=True, capture_output=True)
    subprocess.run(
        ["openssl", "pkey", "-in", key, "-out", locked, "-aes128", "-passout", "pass:word"], check=True
    )
    assert "is encrypted" in failure(model, "--ssl-certfile", certificate, "--ssl-keyfile", locked)

    monkeypatch.setenv("NYBBLE_API_KEYS", "one,two")
    flags = [
        "--ssl-certfile",
        certificate,
        "--ssl-keyfile",
        key,
        "--model-name",
        "alias",
        "--allow-origins",
        "*",
    ]
    with launched(model, *FLAGS, *flags) as server:
        url = server.url.replace("http", "https")
        server.wait_until(lambda: f"serving alias at {url} " in server.log)
        connector = aiohttp.TCPConnector(ssl=ssl.create_default_context(cafile=certificate))
        async with aiohttp.ClientSession(url, connector=connector, headers={"Origin": "null"}) as session:
            assert (await session.get("/v1/models")).status == 401
            session.headers["Authorization"] = "Bearer two"
            listed = await (await session.get("/v1/models")).json()
            assert [card["id"] for card in listed["data"]] == ["alias"]
            assert (await session.get(f"/v1/models/{model.name}")).status == 200
            async with session.ws_connect("/v1/ws") as connection:
                await connection.send_json({"id": 0, "type": "completions", "body": {"prompt": "X"}})
                assert (await connection.receive_json())["body"]["model"] == "alias"
        assert server.health() is None  # which asks in plain HTTP


def test_the_engine_can_be_spawned_before_the_front_has_its_libraries():
    late = "{'aiohttp', 'jinja2', 'tokenizers', 'llguidance', 'prometheus_client'}"
    code = f"import sys, nybble.tools.serve; assert not {late} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_command_line_imports_nothing_heavy_until_a_command_runs():
    code = "import sys, nybble.tools.cli; assert not {'numpy', 'aiohttp'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@linux_only
def test_a_signal_while_the_model_is_being_fetched(tmp_path, monkeypatch):
    with downloading(tmp_path, monkeypatch) as server:
        server.process.send_signal(signal.SIGINT)
        assert (server.exit_status(), server.log) == (0, "")


@linux_only
def test_a_signal_while_the_engine_is_loading(model):
    with launched(model, *FLAGS) as server:

        def engines():
            with suppress(OSError):  # an import may start a short-lived process of its own
                children = {pid: Path(f"/proc/{pid}/cmdline").read_bytes() for pid in server.children()}
                return [pid for pid, command in children.items() if b"engine.ipc.process" in command]

        server.wait_until(engines)
        (engine,) = engines()
        os.kill(engine, signal.SIGSTOP)
        server.process.send_signal(signal.SIGTERM)
        assert (server.exit_status(), server.log) == (0, "")
        assert not Path(f"/proc/{engine}").exists()


def handles_sigterm(server):
    """Python catches only SIGINT, so this is the first sign of our own code."""
    caught = re.search(r"SigCgt:\s*(\w+)", Path(f"/proc/{server.process.pid}/status").read_text())[1]
    return int(caught, 16) >> signal.SIGTERM - 1 & 1


@linux_only
@pytest.mark.parametrize(
    ("moments", "flags"),
    [
        (3, ()),
        pytest.param(80, (), marks=pytest.mark.exhaustive),
        pytest.param(20, ("--tp", "2"), marks=pytest.mark.exhaustive),
    ],
)
def test_ctrl_c_at_any_moment_of_start_up(model, moments, flags):
    """Pressed again and again, and sent to the whole group, as a terminal does."""

    def interrupt(wait):
        with launched(model, *FLAGS, *flags, own_group=True) as server:
            server.wait_until(lambda: handles_sigterm(server))
            began = time.monotonic()
            wait(server)
            seconds, family = time.monotonic() - began, server.family()
            while server.process.poll() is None:
                os.killpg(server.process.pid, signal.SIGINT)
                time.sleep(0.005)
            noise = [line for line in server.log.splitlines() if not re.search("serving|linked", line)]
            assert (server.exit_status(), noise) == (0, []), f"after {seconds:.3f} s"
            wait_for_all_to_end(family)
        return seconds

    whole = interrupt(lambda server: server.wait_until(lambda: "serving" in server.log))
    for moment in range(moments):
        interrupt(lambda _, moment=moment: time.sleep(whole * moment / moments))


@linux_only
@pytest.mark.parametrize(
    ("target", "number", "status", "reason"),
    [
        ("front", signal.SIGINT, 0, "shut down"),
        pytest.param("front", signal.SIGTERM, 0, "shut down", marks=pytest.mark.exhaustive),
        ("engine", signal.SIGKILL, 1, "signal 9"),
    ],
)
async def test_open_requests_get_an_error_and_nothing_is_left(model, target, number, status, reason):
    with served(model, *FLAGS, "--grace-period", "0") as server:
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
        notices = [line for line in server.log.splitlines() if " id=" not in line and "stopping" not in line]
        assert len(notices) == 1 + status, server.log
        assert not Path(f"/proc/{engine}").exists()
