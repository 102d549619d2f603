"""Builds the C++ core with the system's compiler, once for each version of it and each kind of CPU."""

from __future__ import annotations

import hashlib
import os
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

from ... import NybbleError
from ..cache import cache_folder, find_sealed, making, sealed, write_atomically

SOURCE_FOLDER = Path(__file__).parent / "core"
FLAGS = (
    "-std=c++20",
    "-O3",
    "-march=native",
    "-fPIC",
    "-fvisibility=hidden",
    "-fno-strict-aliasing",  # a register has no type
    "-fwrapv",  # and its integers wrap
    "-ffp-contract=off",  # round exactly where PTX does
    "-fno-math-errno",  # with the next, lets loops over floats vectorise
    "-fno-trapping-math",
)
REMEDY = "Install g++ 11 or later, name a C++20 compiler in CXX, or use --device cpu."


def build_core() -> Path:
    """The path of the shared library."""
    compiler = [*_find_compiler(), *FLAGS]
    # The predefined macros name the compiler's version and the instructions that -march=native stands for.
    macros = sorted(_run([*compiler, "-dM", "-E", "-x", "c++", os.devnull]).splitlines())
    paths = sorted([*SOURCE_FOLDER.glob("*.h"), *SOURCE_FOLDER.glob("*.cpp")])
    key = hashlib.sha256(repr((FLAGS, macros, [path.read_bytes() for path in paths])).encode()).hexdigest()
    library = cache_folder("emulator") / f"core-{key[:32]}.so"
    with making(library):
        found = find_sealed(library)
        return found[0] if found else write_atomically(library, sealed(_compile(compiler)))


def _find_compiler() -> list[str]:
    named = shlex.split(os.environ.get("CXX", ""))
    candidates = [named] if named else [["c++"], ["g++"], ["clang++"]]
    for command in candidates:
        if shutil.which(command[0]):
            return command
    tried = ", ".join(command[0] for command in candidates)
    raise NybbleError(f"The emulator needs a C++ compiler, and found none (tried {tried}). {REMEDY}")


def _compile(compiler: list[str]) -> bytes:
    try:
        with tempfile.TemporaryDirectory() as folder:
            output = Path(folder) / "core.so"
            _run([*compiler, "-shared", str(SOURCE_FOLDER / "machine.cpp"), "-o", str(output)])
            return output.read_bytes()
    except OSError as error:
        raise NybbleError(f"cannot build the emulator: {error}. Name a folder with room in TMPDIR.") from None


def _run(command: list[str]) -> str:
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        raise NybbleError(f"{command[0]} could not build the emulator. {REMEDY}\n{result.stderr[:2000]}")
    return result.stdout
