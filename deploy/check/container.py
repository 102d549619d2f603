"""An image as `docker run --read-only --network none` would run it."""

from __future__ import annotations

import json
import os
import signal
import subprocess
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from image import Image


@dataclass
class Container:
    image: Image
    environment: dict[str, str]
    sandbox: subprocess.Popen[bytes]
    pid: int  # of the entry point, which is process 1 inside
    started: float  # by `time.monotonic`, which is the same clock inside

    def execute(self, *command: str) -> subprocess.CompletedProcess[str]:
        """As `docker exec`."""
        enter = ["nsenter", "--target", str(self.pid), "--mount", "--net", "--pid", "--root", "--wd"]
        settings = [f"{name}={value}" for name, value in self.environment.items()]
        words = [*enter, "env", "-i", *settings, *self.image.as_user(), *command]
        return subprocess.run(words, capture_output=True, text=True, check=False, timeout=600)

    def stop(self) -> int:
        """As `docker stop`. Returns the exit status."""
        os.kill(self.pid, signal.SIGTERM)
        return self.sandbox.wait(40)


@contextmanager
def running(image: Image, volume: Path, variables: Mapping[str, str]) -> Iterator[Container]:
    """The image's own command, in a network that has only loopback. There is not even a /tmp to write to."""
    readable, writable = os.pipe()
    options: list[str | Path] = [
        *("--ro-bind", image.root, "/", "--bind", volume, image.settings["VOLUME"]),
        *("--unshare-net", "--as-pid-1", "--info-fd", str(writable)),
    ]
    words = [*image.sandbox(options, variables), *image.command("ENTRYPOINT"), *image.command("CMD")]
    started = time.monotonic()
    with subprocess.Popen(words, pass_fds=[writable]) as sandbox, os.fdopen(readable) as info:
        os.close(writable)
        pid = json.load(info)["child-pid"]
        try:
            while "bwrap" in Path(f"/proc/{pid}/comm").read_text():  # until the root is in place
                time.sleep(0.002)
            yield Container(image, image.environment | dict(variables), sandbox, pid, started)
        finally:
            if sandbox.poll() is None:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
