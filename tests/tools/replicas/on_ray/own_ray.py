"""Commands that start a Ray of their own, and a replica with no cluster."""

import asyncio
import socket
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from nybble.tools.dev.synthetic.decoder import write_checkpoint
from nybble.tools.replicas.proxied_request import ProxiedRequest
from support.cluster import eventually, processes, refusal, replicas, require_isolation
from support.served import served

LOOPBACK = ("0100007F", "0000000000000000FFFF00000100007F")  # as /proc/net spells it


@pytest.fixture(autouse=True)
def nothing_is_left():
    require_isolation()
    yield
    eventually(lambda: not processes(), 20)


@pytest.fixture
def folder(tmp_path):
    return write_checkpoint(tmp_path / "model", max_position_embeddings=65536)


def listening():
    rows = [
        row.split() for name in ("tcp", "tcp6") for row in Path("/proc/net", name).read_text().splitlines()
    ]
    return [row[1].split(":") for row in rows if row[3] == "0A"]


def assert_private():
    assert listening() and all(host in LOOPBACK for host, _ in listening())
    assert f"{8265:X}" not in [port for _, port in listening()]  # the dashboard's
    (raylet,) = processes("raylet/raylet ")
    assert "RAY_USAGE_STATS_ENABLED=0" in Path(f"/proc/{raylet}/environ").read_text()


def test_ranks_stay_on_loopback_and_end_with_a_killed_server(folder):
    with served(folder, "--executor", "ray", "--tp", "2") as server:
        server.post("/v1/completions", prompt=[1], max_tokens=2)
        assert_private()
        server.process.kill()


def test_replicas_stay_on_loopback_and_let_a_stream_end_as_they_stop(folder):
    with replicas(folder, "--replicas", 1, "--grace-period", 200) as endpoint:
        assert_private()
        body = {"prompt": [1], "max_tokens": 2000, "ignore_eos": True, "stream": True}
        stream = endpoint.open("/v1/completions", body)
        endpoint.process.terminate()
        assert b'"finish_reason":"length"' in stream.read()
        assert endpoint.exit_status() == 0


def test_a_replica_that_cannot_start_says_why(folder):
    (folder / "model.safetensors").write_bytes(b"cut short")
    said = refusal("replicas", folder, "--replicas", 1)
    assert said.startswith("Error: a replica could not start: ") and "model.safetensors" in said


def test_too_few_gpus_are_an_error(folder):
    said = refusal("replicas", folder, "--device", "cuda", "--replicas", 2000, "--tp", 2)
    assert "4000 GPUs must be free for 2000 replicas with --tp 2, each 2 on one node, and Ray has" in said


def test_a_port_that_is_not_rays_is_an_error(folder):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        said = refusal("serve", folder, "--executor", "ray", "--ray-address", address, "--ray-timeout", 1)
    assert said.startswith(f"Error: cannot join the Ray cluster at {address}")


def test_a_command_that_is_no_server_exits_cleanly(folder, tmp_path):
    (tmp_path / "text").write_text("some words to score " * 50)
    command = [
        sys.executable,
        "-m",
        "nybble",
        "eval",
        folder,
        "--text",
        tmp_path / "text",
        "--executor",
        "ray",
    ]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr


async def test_a_busy_replica_sends_every_event_in_few_messages(monkeypatch):
    from nybble.tools.replicas import replica

    async def events(request):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for number in range(500):
            await response.write(b"data: %d\n\n" % number)
            await asyncio.sleep(0.001)
        return response

    monkeypatch.setattr(replica.serve, "get_replica_context", lambda: SimpleNamespace(world_size=200))
    async with RawTestServer(events) as server, aiohttp.ClientSession() as session:
        one = object.__new__(type("Started", (replica.Replica,), {"__del__": lambda self: None}))
        vars(one).update(_url=f"http://127.0.0.1:{server.port}", _session=session, _name="one", _open=0)
        start = time.monotonic()
        _, _, *chunks = [part async for part in one.relay(ProxiedRequest("GET", "/", [], bytearray()))]
    assert b"".join(chunks) == b"".join(b"data: %d\n\n" % number for number in range(500))
    assert 2 <= len(chunks) <= (time.monotonic() - start) / 0.2 + 2
