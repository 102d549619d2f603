"""Builds the C++ core with the system's compiler, once for each version of it and each kind of CPU."""

from __future__ import annotations

import hashlib
import os
from pathlib import Path

from ... import NybbleError
from .. import cxx
from ..cache import cache_folder

SOURCE_FOLDER = Path(__file__).parent / "core"
FLAGS = (
    "-std=c++20",
    "-O3",
    "-march=native",
    "-fvisibility=hidden",
    "-fno-strict-aliasing",  # a register has no type
    "-fwrapv",  # and its integers wrap
    "-ffp-contract=off",  # round exactly where PTX does
    "-fno-math-errno",  # with the next, lets loops over floats vectorise
    "-fno-trapping-math",
)
ADVICE = "Install g++ 11 or later, name a C++20 compiler in CXX, or use --device cpu."


def build_core() -> Path:
    """The path of the shared library."""
    try:
        return cxx.cached_library(_path(), FLAGS, SOURCE_FOLDER / "machine.cpp")
    except cxx.CompileError as error:
        cause, newline, output = str(error).partition("\n")
        message = f"could not build the emulator, which needs a C++ compiler: {cause}. {ADVICE}"
        raise NybbleError(message + newline + output) from None


def _path() -> Path:
    # The predefined macros name the compiler's version and the instructions that -march=native stands for.
    compiler = [*cxx.find_compiler(), *FLAGS]
    macros = sorted(cxx.run([*compiler, "-dM", "-E", "-x", "c++", os.devnull]).splitlines())
    paths = sorted([*SOURCE_FOLDER.glob("*.h"), *SOURCE_FOLDER.glob("*.cpp")])
    key = hashlib.sha256(repr((FLAGS, macros, [path.read_bytes() for path in paths])).encode()).hexdigest()
    return cache_folder("emulator") / f"core-{key[:32]}.so"
