"""`nybble bench cpu`: the vector kernels beside llama.cpp, on the same models and threads, in one run."""

from __future__ import annotations

import asyncio
import hashlib
import secrets
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import median

import aiohttp
import click
import msgspec

from ... import NybbleError
from ...gpu.cache import cache_folder
from ...gpu.host import host_threads
from ...models.checkpoint.source import resolve_model
from ...models.config import read_config
from ...server.engine.startup.kv_choice import PASSAGE
from ..dev.soak.vitals import read_vitals
from ..environment import KEYS
from ..eval import EvalResult
from ..options import threads_flag
from .decode_rows import DecodeRow
from .flags import context_flag, json_flag
from .load_run import send_one_request
from .peer_process import SCRIPTS, find_python
from .report import BenchReport
from .server_process import NYBBLE, Server, running_server
from .tables import columns, figure, json_text

MODELS = ("HuggingFaceTB/SmolLM2-1.7B-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct")
BATCHES, STEPS = (1, 16), 32
MEMORY_TOKENS = 320  # of KV while the peak is read: a full step's, and a few more


class Speed(msgspec.Struct):
    work: str
    ours: list[float]  # tokens a second, in each round
    theirs: list[float]


class Comparison(msgspec.Struct):
    model: str
    device: str
    peer: str
    file_bytes: int
    peer_file_bytes: int
    speeds: list[Speed]
    bandwidth_share: float  # at batch 1
    peak_bytes: int  # of all the server's processes
    kl: float  # KL(--dtype float32 || the kernels)

    def lines(self) -> Iterator[str]:
        yield f"{self.model}\nnybble: {self.file_bytes / 1e6:,.0f} MB on {self.device}"
        yield f"peer:   {self.peer_file_bytes / 1e6:,.0f} MB of Q4_0 on {self.peer}\n"
        rows = []
        for speed in self.speeds:
            ours, theirs = median(speed.ours), median(speed.theirs)
            ratios = [a / b for a, b in zip(speed.ours, speed.theirs, strict=True)]
            cells = {"tok/s": speed.work, "nybble": figure(ours), "llama.cpp": figure(theirs)}
            spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
            rows.append(cells | {"ratio": f"{ours / theirs:.2f}", "by round": spread})
        yield columns(rows)
        yield f"\nBatch 1 reads at {self.bandwidth_share:.0%} of the memory's bandwidth."
        times = self.peak_bytes / self.file_bytes
        yield f"Peak memory is {self.peak_bytes / 1e6:,.0f} MB, {times:.2f} times the file."
        yield f"The kernels add a KL of {self.kl:.2g} to --dtype float32.\n"


class _PeerReport(msgspec.Struct):
    version: str
    features: list[str]
    prefill: dict[int, float]  # by batch
    decode: dict[int, float]


@click.command()
@click.argument("models", nargs=-1, metavar="[MODEL]...")
@click.option(
    "--peer-python",
    required=True,
    envvar="NYBBLE_PEER_PYTHON",
    metavar="PYTHON",
    help="The Python that has llama-cpp-python, built on this machine, and gguf.",
)
@threads_flag
@context_flag
@click.option("--rounds", type=click.IntRange(1, 100), default=3, help="Measurements of each, in turn.")
@click.option(
    "--text",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="For the KL: up to four windows of 512 tokens. By default, a short built-in passage.",
)
@json_flag
def cpu(
    models: Sequence[str],
    peer_python: str,
    threads: int | None,
    context: int | None,
    rounds: int,
    text: Path | None,
    as_json: bool,
) -> None:
    """Compare speed with llama.cpp's, and measure peak memory and what the kernels cost in accuracy.

    Each MODEL is a 16-bit checkpoint of Llama's architecture; by default, SmolLM2 at 1.7B and 135M. Each side
    rounds it to 4 bits with its own quantizer, once, into nybble's cache.
    """
    peer = (find_python(peer_python), "-E", str(SCRIPTS / "llama.py"))
    _run(peer[0], "-E", "-c", "import gguf, llama_cpp")  # before the long work
    results = []
    for model in models or MODELS:
        results.append(_compare(model, peer, threads or host_threads(), context or 128, rounds, text))
        if not as_json:
            click.echo("\n".join(results[-1].lines()))
    if as_json:
        click.echo(json_text(results))


def _compare(
    model: str, peer: Sequence[str], threads: int, context: int, rounds: int, text: Path | None
) -> Comparison:
    folder, gguf = _quantized(resolve_model(model), peer)
    engine = [str(folder), "--device=cpu", f"--threads={threads}"]
    sizes = [f"--context={context}", f"--steps={STEPS}", f"--kv-tokens={max(BATCHES) * (context + 256)}"]
    speeds = [Speed(work, [], []) for work in (*(f"decode, batch {n}" for n in BATCHES), "prefill")]
    shares = []
    for _ in range(rounds):
        timed = _run(*NYBBLE, "bench", "decode", *engine, *sizes, "--no-peers", "--json")
        ours = msgspec.json.decode(timed, type=BenchReport[DecodeRow])
        timed = _run(*peer, "time", gguf, threads, context, STEPS, *BATCHES)
        theirs = msgspec.json.decode(timed, type=_PeerReport)
        pairs = [(row.tokens_per_s, theirs.decode[row.batch]) for row in ours.rows]
        pairs.append((ours.rows[0].prefill_tokens_per_s, theirs.prefill[1]))
        for speed, (our, their) in zip(speeds, pairs, strict=True):
            speed.ours.append(our)
            speed.theirs.append(their)
        shares.append(ours.rows[0].floor_share)

    windows = ["--text", text, "--windows=4"] if text else ["--text", PASSAGE, "--window-tokens=256"]
    scored = _run(*NYBBLE, "eval", *engine, "--reference", folder, *windows, "--json")
    return Comparison(
        model=model,
        device=ours.device,
        peer=f"llama-cpp-python {theirs.version} ({' '.join(theirs.features)})",
        file_bytes=sum(path.stat().st_size for path in folder.glob("*.safetensors")),
        peer_file_bytes=gguf.stat().st_size,
        speeds=speeds,
        bandwidth_share=median(shares),
        peak_bytes=_peak_bytes(engine),
        kl=msgspec.json.decode(scored, type=EvalResult).kl or 0.0,
    )


def _quantized(original: Path, peer: Sequence[str]) -> tuple[Path, Path]:
    """Both by round to nearest (RTN). Speed does not depend on the values."""
    config = read_config(original)
    if config.quantization or config.family != "llama":
        raise NybbleError(f"{original} is not a 16-bit checkpoint of model_type llama, which both sides need")
    files = [(path.resolve(), path.stat().st_mtime_ns) for path in sorted(original.glob("*.safetensors"))]
    folder = cache_folder("bench") / hashlib.sha256(repr(files).encode()).hexdigest()[:16]
    gguf = folder.with_suffix(".gguf")
    if not gguf.exists():  # it is written last, atomically
        click.echo(f"Quantizing {original} into {folder.parent}", err=True)
        brief = ["--eval-text", PASSAGE, "--eval-samples=1", "--calib-seqlen=16"]
        _run(*NYBBLE, "quantize", original, "--method=rtn", "--device=cpu", "--work-dir", folder, *brief)
        _run(*peer, "convert", original, gguf)
    return folder, gguf


def _peak_bytes(engine: Sequence[str]) -> int:
    """Each process's own peak, mapped files and the small KV pool included, from its start to an answer."""
    key = secrets.token_hex(16)
    headers = {"Authorization": f"Bearer {key}"}

    async def ask(server: Server) -> int:
        await send_one_request(server.url, key, MEMORY_TOKENS - 32, output_tokens=16, vocab_size=256)
        async with aiohttp.request("GET", f"{server.url}/metrics", headers=headers) as reply:
            return sum(read_vitals(server.pid, await reply.text()).peak.values())

    with running_server([*engine, f"--kv-tokens={MEMORY_TOKENS}"], {KEYS: key}) as server:
        return asyncio.run(ask(server))


def _run(*command: object) -> bytes:
    run = subprocess.run(list(map(str, command)), capture_output=True, check=False)
    if run.returncode:
        last_line = run.stderr.decode(errors="replace").strip().rpartition("\n")[2][:300]
        raise NybbleError(f"{' '.join(run.args[:5])} ended with status {run.returncode}: {last_line}")
    return run.stdout
