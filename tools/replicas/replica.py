"""A replica: the Ray actor that holds the GPUs, runs `nybble serve` on loopback, and proxies to it."""

from __future__ import annotations

import asyncio
import os
import pickle
import re
import socket
import sys
from collections.abc import AsyncIterator

import aiohttp
import ray
from ray import serve
from yarl import URL

from ... import NybbleError
from ...server.api.responses.store import NAME_VARIABLE
from ...server.http.listener import allow_open_files
from ...server.log import error_in
from .loopback import stay_on_loopback
from .proxied_request import Accepted, Headers, ProxiedRequest, ResponseHead, end_to_end_headers
from .replica_spec import ReplicaSpec

READY = re.compile(r"serving .* at (http://127\.0\.0\.1:\d+) (\(.*\))")
FAILED = "a replica could not start: "
PROBE_SECONDS = 10.0
MESSAGES_PER_SECOND = 1000  # from all the replicas. Each costs the gateway up to 0.5 ms of CPU.
MAX_PAUSE_SECONDS = 2.0
LINE_BYTES = 1 << 20


class Replica:
    """It ends when its server does, which tells the router at once, and has Serve start another."""

    async def __init__(self, spec: ReplicaSpec) -> None:  # type: ignore[misc]
        stay_on_loopback()
        allow_open_files()
        self._name: str = serve.get_replica_context().replica_id.unique_id
        self._tasks: list[asyncio.Task[None]] = []
        self._open = 0  # requests
        try:
            await asyncio.to_thread(spec.check_here)
        except NybbleError as error:
            raise _failure(str(error)) from None
        parameters = spec.parameters
        self._keys = parameters["api_keys"]
        cluster = ray.get_runtime_context().gcs_address if parameters["executor"] == "ray" else None
        command = [sys.executable, "-P", "-m", f"{__package__}.server_process"]
        self._server = await asyncio.create_subprocess_exec(
            *command,
            stdin=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.PIPE,
            env={**spec.environment, **os.environ, NAME_VARIABLE: self._name},
            limit=LINE_BYTES,
            start_new_session=True,
        )
        assert self._server.stdin and self._server.stderr
        own = {"host": "127.0.0.1", "port": 0, "ray_address": cluster}
        self._server.stdin.write(pickle.dumps(parameters | own))
        self._url = await self._await_url(self._server.stderr)
        self._tasks = list(map(asyncio.create_task, (_copy_log(self._server.stderr), self._watch())))
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(total=None),
            auto_decompress=False,
            skip_auto_headers=["Accept-Encoding", "Content-Type"],
        )

    async def relay(self, proxied: ProxiedRequest) -> AsyncIterator[Accepted | ResponseHead | bytes]:
        """If it is cancelled the connection closes, which is how the server is told to stop."""
        yield Accepted()
        self._open += 1
        url, headers = URL(self._url + proxied.target, encoded=True), proxied.headers
        try:
            async with self._session.request(
                proxied.method, url, headers=headers, data=proxied.body or None, allow_redirects=False
            ) as response:
                yield ResponseHead(response.status, self._headers(response))
                async for chunk in response.content.iter_any():
                    yield chunk
                    if response.content_type == "text/event-stream" and not response.content.is_eof():
                        await asyncio.sleep(self._pause())
        except aiohttp.ClientConnectorError:
            raise ConnectionRefusedError from None  # so the gateway knows that nothing has begun
        except aiohttp.ClientError as error:
            raise ConnectionResetError(str(error)) from None  # aiohttp's own do not all pickle
        finally:
            self._open -= 1

    async def metrics(self) -> tuple[str, str]:
        """The replica's name, and its server's metrics."""
        headers = {"Authorization": f"Bearer {self._keys[0]}"} if self._keys else {}
        async with (
            asyncio.timeout(PROBE_SECONDS),
            self._session.get(f"{self._url}/metrics", headers=headers, raise_for_status=True) as response,
        ):
            return self._name, await response.text()

    async def check_health(self) -> None:
        """Serve calls it, and replaces a replica that fails three times in a row."""
        async with asyncio.timeout(PROBE_SECONDS), self._session.get(f"{self._url}/health") as response:
            if response.status != 200:
                raise NybbleError(f"/health answers {response.status}")

    async def __del__(self) -> None:
        """Serve calls it once the open requests have ended. The server ends with this process."""
        for task in self._tasks:
            task.cancel()

    def _pause(self) -> float:
        """Events that arrive meanwhile are batched, so the gateway's work does not grow with the tokens."""
        streams = self._open * max(int(serve.get_replica_context().world_size), 1)
        return min(streams / MESSAGES_PER_SECOND, MAX_PAUSE_SECONDS)

    def _headers(self, response: aiohttp.ClientResponse) -> Headers:
        """Serve adds an X-Request-Id of its own."""
        renamed = {"x-request-id": "x-replica-request-id"}
        headers = end_to_end_headers(response.headers.items())
        return [*((renamed.get(name, name), value) for name, value in headers), ("x-replica", self._name)]

    async def _await_url(self, log: asyncio.StreamReader) -> str:
        line = ""
        while data := await log.readline():
            if ready := READY.search(line := data.decode(errors="replace").rstrip()):
                said = (
                    line[: ready.start()] + f"replica {self._name} is ready {ready[2]}" + line[ready.end() :]
                )
                print(said, file=sys.stderr, flush=True)
                return ready[1]
            print(line, file=sys.stderr, flush=True)
        status = await self._server.wait()
        raise _failure(error_in(line) or f"its status was {status}")

    async def _watch(self) -> None:
        # `wait` would also wait for the log's pipe, which the engine's process shares.
        while self._server.returncode is None:
            await asyncio.sleep(0.1)
        await asyncio.wait(self._tasks[:1], timeout=0.5)  # for the end of its log
        os._exit(1)


def _failure(reason: str) -> NybbleError:
    return NybbleError(f"{FAILED}on {socket.gethostname()} ({ray.util.get_node_ip_address()}): {reason}")


async def _copy_log(log: asyncio.StreamReader) -> None:
    while data := await log.read(LINE_BYTES):
        print(data.decode(errors="replace"), end="", file=sys.stderr, flush=True)
