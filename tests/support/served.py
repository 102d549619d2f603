"""Runs `nybble serve` as a user would, on a free loopback port."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

from support.ranks import is_alive

DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
PATIENCE_SECONDS = 300  # bounds a hang; no test depends on how long anything takes


class Server:
    def __init__(self, process, port, log_path):
        self.process = process
        self.url = f"http://127.0.0.1:{port}"
        self._log_path = log_path

    @property
    def log(self):
        """Everything that it has printed, on either stream."""
        return self._log_path.read_text()

    def open(self, route, body=None):
        """The response, whatever its status, with its body still to be read."""
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + route, data, {"Content-Type": "application/json"})
        try:
            return DIRECT.open(request, timeout=PATIENCE_SECONDS)
        except urllib.error.HTTPError as error:
            return error

    def post(self, route, **body):
        with self.open(route, body) as response:
            assert response.status == 200, response.read()
            return json.load(response)

    def health(self, route="/health"):
        """The status of /health or /ready, or None if nothing is listening."""
        try:
            with self.open(route) as response:
                return response.status
        except OSError:
            return None

    def children(self):
        """The ids of the processes that it has started. Linux only."""
        return _children(self.process.pid)

    def family(self):
        """The command line of each process below it, by id, oldest first. Linux only."""
        pids, commands = self.children(), {}
        for pid in pids:
            with suppress(OSError):  # it has ended
                commands[pid] = Path(f"/proc/{pid}/cmdline").read_text().replace("\0", " ")
                pids += _children(pid)
        return commands

    def wait_until(self, condition):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not condition():
            assert self.process.poll() is None, f"the server exited:\n{self.log}"
            assert time.monotonic() < deadline, f"the server hung:\n{self.log}"
            time.sleep(0.02)

    def exit_status(self):
        return self.process.wait(PATIENCE_SECONDS)


def wait_for_all_to_end(pids):
    deadline = time.monotonic() + 60
    while any(map(is_alive, pids)):
        assert time.monotonic() < deadline, "a process is left"
        time.sleep(0.02)


def _children(pid):
    children = []
    for thread in Path(f"/proc/{pid}/task").iterdir():
        with suppress(OSError):
            children += map(int, (thread / "children").read_text().split())
    return sorted(children)


@contextmanager
def launched(model, *flags, port=None, own_group=False):
    """The server as it starts. With `own_group`, a test can signal it as a terminal would."""
    if port is None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
    command = [sys.executable, "-m", "nybble", "serve", str(model), "--port", str(port), *flags]
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(command, stdout=log, stderr=log, process_group=0 if own_group else None) as process,
    ):
        try:
            yield Server(process, port, Path(log.name))
        finally:
            process.send_signal(signal.SIGINT)  # which has no grace period
            try:
                process.wait(30)
            finally:
                process.kill()


@contextmanager
def downloading(folder, monkeypatch):
    """A server whose download never ends: the hub's library is replaced by one, in `folder`, that sleeps."""
    (folder / "huggingface_hub.py").write_text(
        "import time\nerrors = None\ndef snapshot_download(*_, **__):\n    time.sleep(3600)"
    )
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
    with launched("owner/model", "--device", "cpu") as server:
        server.wait_until(lambda: server.health() == server.health("/ready") == 503)
        yield server


@contextmanager
def served(model, *flags):
    """The server, once it is healthy."""
    with launched(model, *flags) as server:
        server.wait_until(lambda: server.health() == 200)
        yield server
