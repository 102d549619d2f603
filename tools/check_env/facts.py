"""What the machine has. Each probe works without the CUDA extras, since their absence is a finding too."""

from __future__ import annotations

import ctypes
import os
import re
import shutil
import subprocess
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import metadata
from itertools import permutations
from typing import Any

from ...gpu.cache import cache_folder, require_writable
from ...gpu.cuda import nvrtc
from ...gpu.cuda.context import ADVICE, NO_DRIVER
from ...gpu.cuda.detect import driver_release, why_no_gpu
from ...gpu.driver import DeviceError

PACKAGES = re.compile(
    r"cupy(-cuda\d+x)?|cuda-bindings|nvidia-(cuda-nvrtc|nccl|cublas)(-cu\d+)?"
    r"|aiohttp|huggingface-hub|llguidance|msgspec|numpy|safetensors|tokenizers|torch"
)
CUDA_VARIANTS = ("cupy", "nvidia-nccl")  # their packages for CUDA 12 and 13 install the same files
COMPUTE_CAPABILITY = 75, 76  # CUdevice_attribute: major and minor
SMI_SECONDS = 20  # it hangs on a GPU that has fallen off the bus

Version = tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Gpu:
    name: str
    arch: int
    memory_bytes: int


@dataclass(slots=True, kw_only=True)
class Facts:
    """Where a part does not load, its version is None, and `errors` has the reason under its name."""

    no_gpu: str | None = None  # why there is none
    gpus: list[Gpu] = field(default_factory=list)
    no_peer_access: list[tuple[int, int]] = field(default_factory=list)  # pairs of GPUs
    topology: str | None = None
    driver: str = "unknown"
    cuda: Version | None = None  # the newest that the driver runs
    nvrtc: Version | None = None
    nvrtc_archs: list[int] = field(default_factory=list)
    cupy: str | None = None
    cupy_cuda: int | None = None  # the major version that it was built for
    nccl: Version | None = None
    packages: dict[str, str] = field(default_factory=dict)
    shm_bytes: int | None = None
    cache: str | None = None
    errors: dict[str, str] = field(default_factory=dict)


def gather() -> Facts:
    facts = Facts(no_gpu=why_no_gpu(), driver=driver_release(), topology=_topology(), packages=_packages())
    with suppress(OSError):
        facts.shm_bytes = shutil.disk_usage("/dev/shm").total
    probes = {"cache": _cache, "driver": _driver, "NVRTC": _nvrtc, "CuPy": _cupy, "NCCL": _nccl}
    for name, probe in probes.items():
        try:
            probe(facts)
        except Exception as error:  # a broken installation can raise anything, and reporting it is the point
            facts.errors[name] = " ".join(str(error).split())[:400] or type(error).__name__
    return facts


def _packages() -> dict[str, str]:
    """Those that an import would find. The first folder on the path shadows later copies and variants."""
    found, folders = dict[str, str](), dict[str, str]()
    for each in metadata.distributions():
        if PACKAGES.fullmatch(name := re.sub(r"[_.]", "-", each.name or "").lower()):
            family, folder = next(filter(name.startswith, CUDA_VARIANTS), name), str(each.locate_file(""))
            if folders.setdefault(family, folder) == folder:
                found.setdefault(name, each.version)
    return dict(sorted(found.items()))


def _topology() -> str | None:
    with suppress(OSError, subprocess.SubprocessError):
        text = subprocess.check_output(
            ["nvidia-smi", "topo", "-m"], stderr=subprocess.DEVNULL, timeout=SMI_SECONDS
        ).decode(errors="replace")
        return re.sub(r"\x1b\[\d*m", "", text).partition("Legend")[0].rstrip().expandtabs() or None
    return None


def _cache(facts: Facts) -> None:
    folder = cache_folder("cupy")
    os.environ.setdefault("CUPY_CACHE_DIR", str(folder))  # as the driver does before it imports CuPy
    facts.cache = str(folder.parent)
    require_writable("")


def _driver(facts: Facts) -> None:
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise DeviceError(NO_DRIVER) from None

    def call(function: str, *arguments: Any) -> None:
        if status := getattr(library, function)(*arguments):
            library.cuGetErrorName(status, ctypes.byref(text := ctypes.c_char_p()))
            name = text.value.decode() if text.value else f"status {status}"
            raise DeviceError(
                f"{function} failed with {name}: {ADVICE.get(name, 'see what nvidia-smi says')}"
            )

    def query(function: str, *arguments: int, kind: Any = ctypes.c_int) -> int:
        call(function, ctypes.byref(answer := kind()), *arguments)
        return int(answer.value)

    facts.cuda = divmod(query("cuDriverGetVersion") // 10, 100)
    call("cuInit", 0)
    devices = [query("cuDeviceGet", index) for index in range(query("cuDeviceGetCount"))]
    for device in devices:
        call("cuDeviceGetName", name := ctypes.create_string_buffer(256), len(name), device)
        major, minor = (query("cuDeviceGetAttribute", n, device) for n in COMPUTE_CAPABILITY)
        memory = query("cuDeviceTotalMem_v2", device, kind=ctypes.c_size_t)
        facts.gpus.append(Gpu(name.value.decode(), 10 * major + minor, memory))
    for a, b in permutations(range(len(devices)), 2):
        if not query("cuDeviceCanAccessPeer", devices[a], devices[b]):
            facts.no_peer_access.append((a, b))


def _nvrtc(facts: Facts) -> None:
    facts.nvrtc, facts.nvrtc_archs = nvrtc.version(), nvrtc.architectures()


def _cupy(facts: Facts) -> None:
    import cupy

    facts.cupy, facts.cupy_cuda = cupy.__version__, cupy.cuda.driver.get_build_version() // 1000


def _nccl(facts: Facts) -> None:
    from ...gpu.cuda.nccl import load_nccl

    number = load_nccl().get_version()
    facts.nccl = (number // 10000, number // 100 % 100, number % 100)
