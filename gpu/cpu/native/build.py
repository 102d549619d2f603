"""Chooses an instruction set that this processor has, and finds or compiles the kernels for it.

A library is named by its instruction set and never built for "this machine", so a cache or an image from
another machine holds nothing that this one would load and could not run.
"""

from __future__ import annotations

import hashlib
import os
import platform
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found]

from .... import NybbleError
from ... import cxx
from ...cache import baked_folder, cache_folder, find_sealed

SOURCE_FOLDER = Path(__file__).parent / "core"
ISA_VARIABLE = "NYBBLE_CPU_ISA"  # the widest instruction set to use
FLAGS = (
    "-std=c++17",
    "-O3",
    "-pthread",
    "-fvisibility=hidden",
    "-fno-exceptions",
    "-fno-fast-math",  # whatever CXX says
    "-ffp-contract=off",  # see simd.h
    "-fno-math-errno",  # with the next, lets loops over floats vectorise
    "-fno-trapping-math",
)


@dataclass(frozen=True, slots=True)
class Isa:
    name: str
    lanes: int
    features: tuple[str, ...]  # as NumPy names them, which asks both the processor and the system

    @property
    def flags(self) -> list[str]:
        baseline = ["-march=x86-64"] * _is_x86()  # whatever the compiler's default
        features = (f"-m{name.lower().replace('fma3', 'fma')}" for name in self.features)
        return [*FLAGS, *baseline, *features, f"-DNAMED_LANES={self.lanes}"]


_AVX2 = ("AVX2", "FMA3", "F16C")
ISAS = (
    Isa("avx512", 16, (*_AVX2, "AVX512F", "AVX512BW", "AVX512DQ", "AVX512VL", "AVX512VNNI")),
    Isa("avx2", 8, _AVX2),
    Isa("portable", 4, ()),
)


def runnable_isas(features: Mapping[str, bool] = __cpu_features__) -> list[Isa]:
    """The fastest first."""
    names, widest = [isa.name for isa in ISAS], os.environ.get(ISA_VARIABLE, "").strip().lower()
    if widest and widest not in names:
        raise NybbleError(f"{ISA_VARIABLE} is {widest!a}, expected one of {', '.join(names)}")
    return [isa for isa in ISAS[names.index(widest or names[0]) :] if all(map(features.get, isa.features))]


def find_or_build(isa: Isa) -> Path:
    """Raises `CompileError` if it takes a compiler that is missing, or that fails."""
    if (baked := baked_folder()) and (found := find_sealed(baked / _name(isa))):
        return found[0]
    return _build(isa, cache_folder("kernels"))


def bake(folder: Path) -> list[Isa]:
    """For every processor of this architecture."""
    isas = [isa for isa in ISAS if _is_x86() or not isa.features]
    for isa in isas:
        if _build(isa, folder).parent != folder:  # it went to the cache's fallback
            raise NybbleError(f"cannot write to {folder}: it is full or read-only")
    return isas


def _build(isa: Isa, folder: Path) -> Path:
    return cxx.cached_library(folder / _name(isa), isa.flags, SOURCE_FOLDER / "library.cpp")


def _name(isa: Isa) -> str:
    """It leaves the compiler out, since an image that has the library has no compiler."""
    paths = sorted([*SOURCE_FOLDER.rglob("*.h"), *SOURCE_FOLDER.rglob("*.cpp")])
    sources = [path.read_bytes() for path in paths]
    recipe = (sys.platform, platform.machine(), platform.libc_ver(), isa.flags, sources)
    return f"cpu-{isa.name}-{hashlib.sha256(repr(recipe).encode()).hexdigest()[:32]}.so"


def _is_x86() -> bool:
    return platform.machine() == "x86_64"
