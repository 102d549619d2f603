"""A real `nybble serve` on a free loopback port."""

from __future__ import annotations

import re
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from .check import NYBBLE, CheckFailed, Target, require


@contextmanager
def serving(target: Target, model: Path, *flags: str) -> Iterator[str]:
    """Its URL, once it is healthy. The supervisor's deadline bounds every wait here."""
    command = [*NYBBLE, "serve", str(model), "--port", "0", "--device", target.device]
    with (
        subprocess.Popen([*command, *flags], stderr=subprocess.PIPE, text=True) as server,
        ThreadPoolExecutor(1) as reader,
    ):
        assert server.stderr
        said, rest = "", None
        try:
            while not (ready := re.search(r"serving .* at (http://127\.0\.0\.1:\d+)", said)):
                if not (line := server.stderr.readline()):
                    raise CheckFailed(f"the server did not start:\n{said.strip()}")
                said += line
            rest = reader.submit(server.stderr.read)  # a full pipe would block the server
            yield ready[1]
        finally:
            server.terminate()
            said += rest.result() if rest else server.stderr.read()
            print(said, file=sys.stderr)
    require(
        "WARNING" not in said and server.returncode == 0, f"exit status {server.returncode}:\n{said.strip()}"
    )
