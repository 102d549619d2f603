"""Replays the Dockerfile for each variant, measures it, and serves from it. See docs/deploy.md.

It needs root, debootstrap and bubblewrap.
"""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import click
from container import Container, running
from image import Build, Image, size_of

CHECKOUT = Path(__file__).resolve().parents[2]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_MB = {"cpu": 250, "cuda12": 1400, "cuda13": 1400}
BAKE = f"{MODEL} --arch sm_90"
SETTINGS = {"NYBBLE_SERVE_MODEL": MODEL, "NYBBLE_SERVE_DEVICE": "cpu", "HF_HUB_OFFLINE": "1"}

# These run inside. The second is started with the server, and prints the clock when it has a token.
DOWNLOAD = f"from nybble.models.checkpoint.source import resolve_model; resolve_model({MODEL!r})"
FIRST_TOKEN = """
import json, sys, time, urllib.request
body = json.dumps({"prompt": "The capital of France is", "max_tokens": 1, "temperature": 0}).encode()
for _ in range(6000):
    try:
        urllib.request.urlopen("http://127.0.0.1:23333/ready").close()
        reply = json.load(urllib.request.urlopen("http://127.0.0.1:23333/v1/completions", body))
        sys.exit(print(json.dumps([time.monotonic(), reply["choices"][0]["text"]])))
    except OSError:
        time.sleep(0.02)
sys.exit("no answer")
"""
LIBRARIES = """
import os
os.environ["CUPY_CACHE_DIR"] = "/data/cache/cupy"
from nybble.gpu.cuda import cublas, nccl, nvrtc
print("NVRTC", nvrtc.version(), "NCCL", nccl.load_nccl().get_version())
print("cuBLAS", cublas.installed() and bool(cublas.load()))
"""


def require(holds: object, claim: str) -> None:
    if not holds:
        sys.exit(f"FAILED: {claim}")
    click.echo(f"ok: {claim}")


def succeeds(container: Container, *command: str) -> str:
    done = container.execute(*command)
    if done.returncode:
        sys.exit(f"FAILED: {command}\n{done.stdout}{done.stderr}")
    return done.stdout


def fill_volume(image: Image, volume: Path) -> None:
    """A new volume starts as the image's folder. The image then downloads the model into it."""
    inside = image.settings["VOLUME"]
    subprocess.run(["cp", "-aT", image.path(inside), volume], check=True)
    image.run(["--ro-bind", image.root, "/", "--bind", volume, inside], {}, "python", "-c", DOWNLOAD)


def check_serving(container: Container) -> float:
    """Returns the seconds from the command to the first token."""
    answered, text = json.loads(succeeds(container, "python", "-IS", "-c", FIRST_TOKEN))
    require(text == " Paris", f"the capital of France is{text}")
    status = Path(f"/proc/{container.pid}/status").read_text()
    facts = {name: value.split() for name, value in (line.split(":", 1) for line in status.splitlines())}
    require("0" not in facts["Uid"] and not int(facts["CapEff"][0], 16), "the server has no privileges")
    for folder in ("/", "/tmp", "/opt/nybble", container.environment["HOME"]):
        require("Read-only" in container.execute("touch", f"{folder}/x").stderr, f"{folder} is read-only")
    require(container.execute("touch", "/data/x").returncode == 0, "the volume can be written")
    check = container.image.command("HEALTHCHECK")
    require(container.execute(*check).returncode == 0, "the health check passes")
    require(
        container.execute("env", "NYBBLE_SERVE_PORT=1", *check).returncode == 1, "and fails with no server"
    )
    return float(answered - container.started)


def check_cuda(container: Container, volume: Path) -> None:
    click.echo(succeeds(container, "python", "-c", LIBRARIES), nl=False)
    for arch, baked in (("sm_90", True), ("sm_80", False)):
        succeeds(container, "nybble", "compile", MODEL, "--arch", arch, "--output", "/data/out")
        built = any(volume.glob("cache/kernels/*.cubin"))
        require(built != baked, f"{arch} is {'found in the image' if baked else 'built into the volume'}")


def check(variant: str, extras: str, scratch: Path, runs: int) -> str:
    arguments = {"VARIANT": variant, "EXTRAS": extras, "COMPILE": "" if variant == "cpu" else BAKE}
    with Build(CHECKOUT, scratch, arguments).image() as image, tempfile.TemporaryDirectory() as folder:
        added, volume = (size_of(image.root) - image.base_bytes) / 1e6, Path(folder, "volume")
        require(extras or added <= MAX_MB[variant], f"{added:.0f} MB are added to the base")
        fill_volume(image, volume)
        seconds = []
        for run in range(runs):
            with running(image, volume, SETTINGS) as server:
                seconds.append(f"{check_serving(server):.2f}")
                if variant != "cpu" and run == 0:
                    check_cuda(server, volume)
                require(server.stop() == 0, "SIGTERM ends process 1 with status 0")
        return (
            f"{' + '.join(filter(None, [variant, extras]))}: {added:.0f} MB over a stand-in base of "
            f"{image.base_bytes / 1e6:.0f} MB; first token after {', '.join(seconds)} s"
        )


@click.command(help=__doc__)
@click.argument("variants", nargs=-1, type=click.Choice(list(MAX_MB)))
@click.option("--extras", default="", help="The build argument EXTRAS. Sizes then have no limit.")
@click.option("--runs", type=click.IntRange(1), default=3, help="Starts of each variant.")
@click.option("--scratch", type=click.Path(path_type=Path), help="Keep the base here, for the next time.")
def main(variants: tuple[str, ...], extras: str, runs: int, scratch: Path | None) -> None:
    if os.geteuid() or not all(map(shutil.which, ("debootstrap", "bwrap"))):
        sys.exit("This needs root, and: apt install debootstrap bubblewrap")
    with tempfile.TemporaryDirectory() as temporary:
        place = (scratch or Path(temporary)).resolve()
        place.mkdir(parents=True, exist_ok=True)
        click.echo("\n".join(["", *(check(variant, extras, place, runs) for variant in variants or MAX_MB)]))


if __name__ == "__main__":
    main()
