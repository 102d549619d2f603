"""A real `nybble serve` on a free loopback port, for as long as a measurement takes."""

from __future__ import annotations

import os
import re
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from ... import NybbleError

NYBBLE = (sys.executable, "-P", "-m", "nybble")  # the command, from this installation
READY = re.compile(r"serving .* at (http://127\.0\.0\.1:\d+)")
EXIT_SECONDS = 60  # after SIGTERM, until it is killed


@dataclass
class Server:
    started: float  # by `time.perf_counter`, as are the times of the lines
    pid: int = 0
    url: str = ""
    lines: list[tuple[float, str]] = field(default_factory=list)  # its log, complete once it has exited
    status: int | None = None

    @property
    def log(self) -> str:
        return "\n".join(line for _, line in self.lines)


@contextmanager
def running_server(
    arguments: Sequence[str], environment: Mapping[str, str], subcommand: str = "serve"
) -> Iterator[Server]:
    """Yields once the server is ready. A thread reads its log, which would otherwise fill the pipe."""
    command = [*NYBBLE, subcommand, *arguments, "--host", "127.0.0.1", "--port", "0"]
    server, settled = Server(time.perf_counter()), threading.Event()
    process = subprocess.Popen(
        command, stderr=subprocess.PIPE, env={**os.environ, **environment}, text=True, errors="replace"
    )
    server.pid = process.pid

    def read() -> None:
        for line in process.stderr or ():
            server.lines.append((time.perf_counter(), line.rstrip()))
            if not server.url and (ready := READY.search(line)):
                server.url = ready[1]
                settled.set()
        settled.set()

    reader = threading.Thread(target=read, daemon=True)
    reader.start()
    with process:
        try:
            settled.wait()
            if not server.url:
                raise NybbleError(f"the server did not start:\n{server.log}")
            yield server
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(EXIT_SECONDS)
            process.kill()
            server.status = process.wait()
            reader.join()
