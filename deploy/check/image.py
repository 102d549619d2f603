"""Builds each variant of the image with Buildah, measures it, and serves from it. See docs/deploy.md.

It needs root, Buildah and bubblewrap, but no container engine. bubblewrap runs the server because Buildah's
chroot isolation has no read-only root, and no PID or network namespace.
"""

from __future__ import annotations

import ctypes
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

CHECKOUT = Path(__file__).resolve().parents[2]
BASE = re.findall(r"ARG BASE=(\S+)", (CHECKOUT / "Dockerfile").read_text("utf-8"))[0]
MAX_MB = {"cpu": 250, "cuda12": 1400, "cuda13": 1400}  # on top of the base
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VARIABLES = (f"NYBBLE_SERVE_MODEL={MODEL}", "NYBBLE_SERVE_DEVICE=cpu", "HF_HUB_OFFLINE=1")
# The download reaches the hub as this machine does.
NETWORK_FILES = ("/etc/resolv.conf", "/etc/ssl/certs/ca-certificates.crt")
NETWORK_VARIABLES = re.compile(r"(?i)(https?|no)_proxy|SSL_CERT_FILE|HF_(ENDPOINT|HUB_DISABLE_XET)")
DOWNLOAD = f"from nybble.models.checkpoint.source import resolve_model; resolve_model({MODEL!r})"
LOAD_CUDA = """
from nybble.gpu.cuda import cublas, nccl, nvrtc
print("NVRTC", nvrtc.version(), "NCCL", nccl.load_nccl().get_version())
print("cuBLAS", cublas.installed() and bool(cublas.load()))
"""


@dataclass
class Container:
    root: Path
    volume: Path
    config: dict[str, Any]  # the image's

    def command(self, *words: str, options: tuple[str, ...] = ()) -> list[str | Path]:
        """As `docker run --read-only` would run it, with no writable /tmp. NAME=VALUE words may lead."""
        user, group = self.config["User"].split(":")
        return [
            *("bwrap", "--ro-bind", self.root, "/", "--bind", self.volume, "/data", *options),
            *("--dev", "/dev", "--proc", "/proc", "--chdir", self.config["WorkingDir"], "--unshare-pid"),
            *("setpriv", "--reuid", user, "--regid", group, "--clear-groups", "--no-new-privs"),
            *("env", "-i", *self.config["Env"], *VARIABLES, *words),
        ]

    def run(self, *words: str) -> int:
        return subprocess.call(self.command(*words))

    @contextmanager
    def serving(self) -> Iterator[tuple[subprocess.Popen[bytes], int]]:
        """Runs the entry point as process 1, and yields its id here. We join its loopback-only network."""
        reader, writer = os.pipe()
        options = ("--unshare-net", "--as-pid-1", "--info-fd", str(writer))
        command = self.command(*self.config["Entrypoint"], *self.config["Cmd"], options=options)
        with subprocess.Popen(command, pass_fds=[writer]) as sandbox, os.fdopen(reader) as info:
            os.close(writer)
            pid = json.load(info)["child-pid"]
            try:
                with network_of(pid):
                    yield sandbox, pid
            finally:
                if sandbox.poll() is None:
                    os.kill(pid, signal.SIGKILL)


@contextmanager
def network_of(pid: int) -> Iterator[None]:
    setns = ctypes.CDLL(None).setns  # `os` has it only from Python 3.12
    with Path("/proc/self/ns/net").open() as ours, Path(f"/proc/{pid}/ns/net").open() as theirs:
        if setns(theirs.fileno(), 0):
            sys.exit("cannot join the container's network")
        try:
            yield
        finally:
            setns(ours.fileno(), 0)


def require(holds: object, claim: str) -> None:
    if not holds:
        sys.exit(f"FAILED: {claim}")
    click.echo(f"ok: {claim}")


def fill_volume(container: Container) -> None:
    """A new volume starts as a copy of the image's folder. The image then downloads the model into it."""
    subprocess.run(["cp", "-aT", container.root / "data", container.volume], check=True)
    mounts = tuple(word for file in NETWORK_FILES for word in ("--ro-bind", file, file))
    variables = [f"{name}={value}" for name, value in os.environ.items() if NETWORK_VARIABLES.fullmatch(name)]
    command = container.command("HF_HUB_OFFLINE=0", *variables, "python", "-c", DOWNLOAD, options=mounts)
    require(subprocess.call(command) == 0, "it downloads a model into the volume")


def request(path: str, **body: object) -> Any:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    return direct.open(f"http://127.0.0.1:23333{path}", json.dumps(body).encode() if body else None, 120)


def first_token(sandbox: subprocess.Popen[bytes]) -> str:
    deadline = time.monotonic() + 120
    while sandbox.poll() is None and time.monotonic() < deadline:
        with suppress(OSError), request("/ready"):
            reply = request("/v1/completions", prompt="The capital of France is", max_tokens=1, temperature=0)
            return str(json.load(reply)["choices"][0]["text"])
        time.sleep(0.02)
    sys.exit("FAILED: the server gave no answer")


def check_serving(container: Container) -> float:
    """Returns the seconds from the command to the first token."""
    health_check, started = container.config["Healthcheck"]["Test"][1:], time.monotonic()
    with container.serving() as (sandbox, pid):
        text, seconds = first_token(sandbox), time.monotonic() - started
        require(text == " Paris", f"the capital of France is{text}")
        status = Path(f"/proc/{pid}/status").read_text()
        require(re.search(r"(?s)Uid:(\t[1-9]\d*){4}\n.*CapEff:\t0+\n", status), "it runs with no privileges")
        maps = "".join(path.read_text() for path in Path(f"/proc/{pid}/root/proc").glob("[0-9]*/maps"))
        require("/opt/nybble/kernels/cpu-" in maps, "it has loaded the image's own vector kernels")
        require(container.run(*health_check) == 0, "the health check passes")
        require(container.run("NYBBLE_SERVE_PORT=1", *health_check) == 1, "and fails with no server")
        with request("/v1/completions", prompt="1", max_tokens=100, ignore_eos=True, stream=True) as stream:
            stream.readline()
            os.kill(pid, signal.SIGTERM)
            require(re.search(rb'"finish_reason": ?"length"', stream.read()), "a stream outlasts SIGTERM")
        require(sandbox.wait(40) == 0, "process 1 then exits with status 0")
    return seconds


def check_cuda(container: Container) -> None:
    status = container.run("CUPY_CACHE_DIR=/data/cache/cupy", "python", "-c", LOAD_CUDA)
    require(status == 0, "the CUDA libraries load")
    for arch, baked in (("sm_90", True), ("sm_80", False)):
        status = container.run("nybble", "compile", MODEL, "--arch", arch, "--output", "/data/out")
        built = any(container.volume.glob("cache/kernels/*.cubin"))
        require(not status and built != baked, f"{arch} is {'in the image' if baked else 'built on demand'}")


def megabytes(root: Path) -> float:
    files = (Path(folder, name) for folder, _, names in os.walk(root) for name in names)
    return sum(file.lstat().st_size for file in files) / 1e6


def check(variant: str, extras: str, base: str, runs: int, scratch: Path) -> str:
    buildah: list[str | Path] = ["buildah", "--storage-driver=vfs", "--root", scratch / "storage"]

    def ask(*words: str) -> str:
        return subprocess.check_output([*buildah, *words], text=True).strip()

    baked = "" if variant == "cpu" else f"{MODEL} --arch sm_90"
    arguments = {"BASE": base, "VARIANT": variant, "EXTRAS": extras, "COMPILE": baked}
    flags = [f"--build-arg={name}={value}" for name, value in arguments.items()]
    # The OCI format has no HEALTHCHECK.
    build = ["build", "--isolation=chroot", "--format=docker", "--tag=nybble", *flags, str(CHECKOUT)]
    subprocess.run([*buildah, *build], check=True)
    name = ask("from", "localhost/nybble")
    config = json.loads(ask("inspect", name))["Docker"]["config"]
    container = Container(Path(ask("mount", name)), scratch / "volume", config)

    base_mb = megabytes(Path(ask("mount", ask("from", base))))
    added_mb = megabytes(container.root) - base_mb
    require(extras or added_mb <= MAX_MB[variant], f"{added_mb:.0f} MB are added to the base")
    fill_volume(container)
    lookup = "for name in c++ g++ clang++; do command -v $name && exit 1; done; exit 0"
    require(container.run("sh", "-c", lookup) == 0, "it has no C++ compiler")
    seconds = ", ".join(f"{check_serving(container):.2f}" for _ in range(runs))
    if variant != "cpu":
        check_cuda(container)
    return f"{variant}: {added_mb:.0f} MB over a base of {base_mb:.0f} MB; first token after {seconds} s"


@click.command(help=__doc__)
@click.argument("variants", nargs=-1, type=click.Choice(list(MAX_MB)))
@click.option("--extras", default="", help="The build argument EXTRAS. Sizes then have no limit.")
@click.option("--base", default=BASE, help="The build argument BASE. With no registry: oci-archive:FILE.")
@click.option("--runs", type=click.IntRange(1), default=3, help="Starts of each variant.")
def main(variants: tuple[str, ...], extras: str, base: str, runs: int) -> None:
    if os.geteuid() or not all(map(shutil.which, ("buildah", "bwrap"))):
        sys.exit("This needs root, and: apt install buildah bubblewrap")
    for variant in variants or MAX_MB:
        with tempfile.TemporaryDirectory() as scratch:
            click.echo(check(variant, extras, base, runs, Path(scratch)))


if __name__ == "__main__":
    main()
