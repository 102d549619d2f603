"""For tests that run Ray, in the namespaces that tests/tools/replicas/test_on_ray.py makes."""

import fcntl
import json
import os
import socket
import struct
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from support.served import DIRECT, PATIENCE_SECONDS, Server

KEY, OTHER_KEY = "sesame", "barley"
SIOCSIFFLAGS, UP_AND_LOOPBACK = 0x8914, 0x9


def require_isolation():
    """Refuses to go on where Ray would have a way out, and brings loopback up."""
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run these through test_on_ray.py"
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", UP_AND_LOOPBACK))


def processes(word=""):
    """The command lines that hold the word, by process id. Only what the tests started is seen."""
    found = {}
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if (line := (folder / "cmdline").read_text().replace("\0", " ")) and word in line:
                found[int(folder.name)] = line
    return {pid: line for pid, line in found.items() if pid > os.getpid()}


def parent_of(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])


def eventually(condition, seconds=PATIENCE_SECONDS):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.5)
    return result


class Endpoint(Server):
    @property
    def address(self):
        return "127.0.0.1", int(self.url.rpartition(":")[2])

    def open(self, route, body=None, key=KEY, **more):
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {key}", **more}
        try:
            return DIRECT.open(
                urllib.request.Request(self.url + route, data, headers), timeout=PATIENCE_SECONDS
            )
        except urllib.error.HTTPError as error:
            return error

    def endless(self, first_token):
        """A stream that has begun, and will outlast the test."""
        body = {"prompt": [first_token], "max_tokens": 60000, "ignore_eos": True, "stream": True}
        stream = self.open("/v1/completions", body)
        assert stream.readline().startswith(b"data: {")
        return stream

    def running(self):
        """How many requests each replica's engine runs."""
        with self.open("/metrics") as page:
            families = text_string_to_metric_families(page.read().decode()) if page.status == 200 else []
        samples = [sample for family in families for sample in family.samples]
        return {
            each.labels["replica"]: each.value for each in samples if each.name.endswith("requests_running")
        }


@contextmanager
def replicas(*arguments):
    """`nybble replicas`, once it says that it serves."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "nybble", "replicas", *map(str, arguments)]
    command += ["--port", str(port), "--api-keys", f"{KEY},{OTHER_KEY}"]
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        endpoint = Endpoint(process, port, Path(log.name))
        try:
            endpoint.wait_until(lambda: "nybble: serving" in endpoint.log)
            yield endpoint
        finally:
            process.terminate()
            try:
                process.wait(PATIENCE_SECONDS)
            finally:
                process.kill()
                print(endpoint.log)


def last_error(stream):
    *_, last, done = (line for line in stream if line.strip())
    assert done == b"data: [DONE]\n"
    return json.loads(last.removeprefix(b"data: "))["error"]["message"]


def refusal(*arguments):
    """The last line of a command that fails."""
    command = [sys.executable, "-m", "nybble", *map(str, arguments), "--port", "0"]
    run = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_SECONDS)
    assert run.returncode == 1, run.stderr
    return next(line for line in reversed(run.stderr.splitlines()) if line.startswith("Error: "))
