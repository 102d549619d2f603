"""The system's C++ compiler, which builds the CPU's kernels and the emulator."""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from .. import NybbleError
from .cache import find_sealed, making, sealed, write_atomically


class CompileError(NybbleError):
    """Its first line is the cause, with no advice. The compiler's own words may follow."""


def find_compiler() -> list[str]:
    try:
        named = shlex.split(os.environ.get("CXX", ""))
    except ValueError as error:
        raise CompileError(f"CXX is not a command ({error})") from None
    candidates = [named] if named else [["c++"], ["g++"], ["clang++"]]
    for command in candidates:
        if shutil.which(command[0]):
            return command
    raise CompileError(f"there is no C++ compiler (tried {', '.join(command[0] for command in candidates)})")


def cached_library(path: Path, flags: Sequence[str], source: Path) -> Path:
    """Where it is, which may be the cache's fallback. It needs a compiler only if it is not there yet."""
    with making(path):
        if found := find_sealed(path):
            return found[0]
        return write_atomically(path, sealed(compile_library([*find_compiler(), *flags], source)))


def compile_library(compiler: list[str], source: Path) -> bytes:
    try:
        with tempfile.TemporaryDirectory() as folder:
            output = Path(folder) / "library.so"
            run([*compiler, "-fPIC", "-shared", str(source), "-o", str(output)])
            return output.read_bytes()
    except OSError as error:
        raise CompileError(f"the build failed ({error}); it needs a folder with room in TMPDIR") from None


def run(command: list[str]) -> str:
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if result.returncode != 0:
        raise CompileError(f"{command[0]} failed\n{result.stderr[:2000]}")
    return result.stdout
