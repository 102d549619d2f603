"""From the facts to what is wrong, each with its remedy."""

from __future__ import annotations

from collections.abc import Iterator

from ...gpu.driver import SHARED_BYTES
from .facts import CUDA_VARIANTS, Facts

MIN_SHM_BYTES = 1 << 30


def conflicts(facts: Facts) -> Iterator[str]:
    """What stops a server, or may. With no GPU, the CUDA packages do not matter."""
    if "cache" in facts.errors:
        yield facts.errors["cache"]
    if facts.no_gpu:
        return
    yield from (facts.errors[part] for part in ("driver", "NVRTC") if part in facts.errors)
    extra = _extra(facts)
    if "CuPy" in facts.errors:
        yield f"CuPy does not load ({facts.errors['CuPy']}): install nybble's {extra} extra"
    elif "NCCL" in facts.errors and len(facts.gpus) > 1:
        yield f"NCCL does not load, and --tp needs it: install nybble's {extra} extra again"
    for family in CUDA_VARIANTS:
        if len(variants := [name for name in facts.packages if name.startswith(family)]) > 1:
            yield (
                f"{' and '.join(variants)} overwrite each other's files: "
                f"uninstall both, then install nybble's {extra} extra"
            )
    yield from _versions(facts, extra)
    if len(facts.gpus) > 1 and facts.shm_bytes is not None and facts.shm_bytes < MIN_SHM_BYTES:
        yield (
            f"/dev/shm has {facts.shm_bytes >> 20} MiB, which can make NCCL fail under --tp: "
            "start the container with --shm-size=1g --ulimit memlock=-1"
        )


def _versions(facts: Facts, extra: str) -> Iterator[str]:
    remedy = f"install nybble's {extra} extra in an environment of its own (torch may have brought this one)"
    if facts.cuda and facts.cuda[0] < 12:
        yield f"the driver runs only CUDA {facts.cuda[0]} code: install version 525 or newer"
    elif facts.cuda:
        for part, major in (("NVRTC", facts.nvrtc and facts.nvrtc[0]), ("CuPy", facts.cupy_cuda)):
            if major and major > facts.cuda[0]:
                yield (
                    f"{part} is for CUDA {major}, and the driver runs only CUDA {facts.cuda[0]} code: "
                    f"update the driver to 580 or newer, or {remedy}"
                )
    for index, gpu in enumerate(facts.gpus):
        card = f"GPU {index} is sm_{gpu.arch}"
        if gpu.arch < min(SHARED_BYTES):
            yield (
                f"{card}, and the kernels need sm_{min(SHARED_BYTES)} or newer: "
                "leave it out with --devices, or use --device cpu"
            )
        elif facts.nvrtc and gpu.arch < min(facts.nvrtc_archs):
            yield f"{card}, which NVRTC {facts.nvrtc[0]} no longer compiles for: {remedy}"


def _extra(facts: Facts) -> str:
    """CUDA 13 needs its driver, and has dropped the V100."""
    modern = facts.cuda and facts.cuda[0] >= 13 and all(gpu.arch >= 75 for gpu in facts.gpus)
    return "cuda13" if modern else "cuda12"
