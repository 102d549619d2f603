"""CUDA source to cubins, through NVRTC and a disk cache. It needs no GPU, so CI builds what a card runs."""

from __future__ import annotations

import hashlib
import json
import os
import re
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from ... import cuda_src
from ..cache import baked_folder, cache_folder, copies, making, write_atomically
from ..driver import BFLOAT16_ARCH, OVERLAP_ARCH, Binary, DeviceError
from . import nvrtc

SOURCE_FOLDER = Path(cuda_src.__file__).parent
# A cubin also runs on later cards of its major version, except on Jetsons. These add nothing that we use.
SAME_CODE = {89: 86, 103: 100, 107: 100, 121: 120}
WGMMA_HEADER = "common/wgmma.cuh"  # its instructions need sm_90a, whose cubins run on Hopper alone


@dataclass(frozen=True, slots=True)
class Source:
    """A file of cuda_src/ with its macros, or given text under that name. Either may include our headers.

    A macro that is a string names a header, for `#include MACRO`.
    """

    file: str
    defines: tuple[tuple[str, int | str], ...] = ()
    text: str | None = None

    def read(self) -> str:
        return (SOURCE_FOLDER / self.file).read_text("utf-8") if self.text is None else self.text


class _Recipe(NamedTuple):
    """All that NVRTC is given."""

    file: str
    text: str
    headers: dict[str, str]
    options: list[str]


class Compiler:
    def __init__(self, arch: int, real_arch: int | None = None) -> None:
        """It builds the kernels of `arch`, for a card of `real_arch` if that is given."""
        self.arch, self.version = arch, nvrtc.version()
        self._target = target = SAME_CODE.get(real_arch or arch, real_arch or arch)
        if target not in (known := nvrtc.architectures()):
            advice = (
                "a V100 needs CUDA 12: install nybble's cuda12 extra where no CUDA 13 package is installed"
            )
            raise DeviceError(
                f"NVRTC {self.version[0]}.{self.version[1]} cannot build for sm_{target}: "
                + (advice if target == 70 else f"it knows {', '.join(f'sm_{number}' for number in known)}")
            )
        self.baked = baked_folder()

    @cached_property
    def _folder(self) -> Path:
        """The cache is left alone while every kernel is baked."""
        return cache_folder("kernels")

    def compile(self, source: Source) -> Binary:
        name = f"{self.digest(source)}.json"
        if self.baked and (binary := _read_entry(self.baked / name)):
            return binary
        entry = self._folder / name
        if binary := _read_entry(entry):
            return binary
        with making(entry):
            return _read_entry(entry) or _write_entry(entry, *_build(self._recipe(source)))

    def compile_all(self, sources: Iterable[Source]) -> list[Binary]:
        """In the order given. NVRTC releases the GIL, so threads use every core."""
        wanted = list(sources)
        distinct = list(dict.fromkeys(wanted))
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            built = dict(zip(distinct, pool.map(self.compile, distinct), strict=True))
        return [built[source] for source in wanted]

    def bake(self, sources: Sequence[Source], folder: Path) -> list[Binary]:
        """Leave their entries in a folder that can be moved, and then be the `baked_folder`."""
        saved = []
        for source, binary in zip(sources, self.compile_all(sources), strict=True):
            entry = folder / f"{self.digest(source)}.json"
            saved.append(_write_entry(entry, binary.cubin.read_bytes(), binary.ptx, binary.report))
            if saved[-1].cubin.parent != folder or not entry.is_file():  # it went to the cache's fallback
                raise DeviceError(f"cannot write to {folder}: it is full or read-only")
        return saved

    def digest(self, source: Source) -> str:
        """Of all that decides its cubin."""
        return _hash_of(self.version, *self._recipe(source))

    def _recipe(self, source: Source) -> _Recipe:
        text = source.read()
        tier = 70 if self.arch < 75 else min(self.arch, BFLOAT16_ARCH)
        defines = {"TIER": tier, "OVERLAP": int(self.arch >= OVERLAP_ARCH), **dict(source.defines)}
        named = (value for value in defines.values() if isinstance(value, str))
        headers = _headers_of("".join(f"#include {_macro(header)}\n" for header in named) + text)
        suffix = "a" if self._target == 90 and WGMMA_HEADER in headers else ""
        options = [
            f"-arch=sm_{self._target}{suffix}",  # a compute_XX target would skip the assembler and its checks
            "-std=c++17",
            "-default-device",  # NVRTC takes a generic lambda for host code otherwise
            "--no-cache",  # NVRTC's own cache starts the driver, and a hit in it has no report
            "--ptxas-options=-v",
            *(f"-D{name}={_macro(value)}" for name, value in defines.items()),
        ]
        return _Recipe(source.file, text, headers, options)


def _build(recipe: _Recipe) -> tuple[bytes, str, str]:
    """Where it cannot prove wgmma's registers safe, the assembler adds waits, and says so in a note."""
    cubin, ptx, report = nvrtc.build(*recipe)
    if notes := re.findall(r"^.*\(C75\d\d\).*$", report, re.MULTILINE):
        raise nvrtc.NvrtcError(
            "\n".join([f"the assembler serialised the products of {recipe.file}:", *notes])
        )
    return cubin, ptx, report


def _macro(value: int | str) -> str:
    return f'"{value}"' if isinstance(value, str) else f"{value:d}"


def _headers_of(text: str) -> dict[str, str]:
    """Ours that it includes, at any depth and under any condition. NVRTC is given no others."""
    headers: dict[str, str] = {}
    unread = [text]
    while unread:
        for name in re.findall(r'^\s*#\s*include\s*"([^"]+)"', unread.pop(), re.MULTILINE):
            if name not in headers and (path := SOURCE_FOLDER / name).is_file():
                headers[name] = path.read_text("utf-8")
                unread.append(headers[name])
    return headers


def _hash_of(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def _write_entry(entry: Path, cubin: bytes, ptx: str, report: str) -> Binary:
    """The cubin is named by its digest and written first, so processes that race cannot mix their parts."""
    digest = hashlib.sha256(cubin).hexdigest()
    binary = Binary(digest, write_atomically(entry.with_name(f"{digest}.cubin"), cubin), ptx, report)
    write_atomically(entry, json.dumps([digest, ptx, report, _hash_of(digest, ptx, report)]).encode())
    return binary


def _read_entry(entry: Path) -> Binary | None:
    """None if the entry is absent or damaged in any part."""
    for copy in copies(entry):
        with suppress(OSError, ValueError, TypeError, RecursionError):
            digest, ptx, report, checksum = json.loads(copy.read_bytes())
            if checksum != _hash_of(digest, ptx, report):
                continue
            for cubin in copies(entry.with_name(f"{digest}.cubin")):
                if hashlib.sha256(cubin.read_bytes()).hexdigest() == digest:
                    return Binary(digest, cubin, ptx, report)
    return None


@dataclass(frozen=True, slots=True)
class ResourceUsage:
    registers: int  # for each thread, as are the next two
    spill_bytes: int  # stored and loaded
    stack_bytes: int
    static_shared_bytes: int


def usage(binary: Binary) -> dict[str, ResourceUsage]:
    """What the assembler reports for each kernel."""

    def number(pattern: str, text: str) -> int:
        found = re.search(pattern, text)
        return int(found[1]) if found else 0

    _, *parts = re.split(r"Compiling entry function '([^']+)'", binary.report)
    return {
        entry: ResourceUsage(
            registers=number(r"Used (\d+) registers", text),
            spill_bytes=sum(int(count) for count in re.findall(r"(\d+) bytes spill", text)),
            stack_bytes=max(number(r"(\d+) bytes stack", text), number(r"(\d+) bytes cumulative", text)),
            static_shared_bytes=number(r"(\d+) bytes smem", text),
        )
        for entry, text in zip(parts[::2], parts[1::2], strict=True)
    }
