"""Digests of the kernel builds that have passed, so that CI repeats only those whose inputs have changed.

NVRTC is deterministic. A digest covers its version, each source's text, headers and options, and the check.
"""

import hashlib
import json
from contextlib import contextmanager
from pathlib import Path

import pytest

from nybble.gpu.cuda.compiler import Compiler

RECORD = Path(__file__).with_suffix(".json")


class BuildRecord:
    """In the mode `use` it skips a recorded case, and in `write` it records one that passes."""

    def __init__(self, mode, path=RECORD):
        self._mode, self._path = mode, path

    @contextmanager
    def case(self, name, arch, sources, *checked_by):
        compiler = Compiler(arch)
        name = f"NVRTC {compiler.version[0]} {name}"
        inputs = [compiler.digest(source) for source in sources], checked_by
        digest = hashlib.sha256(json.dumps(inputs).encode()).hexdigest()[:24]
        if self._mode == "use" and self._read().get(name) == digest:
            pytest.skip("`make builds` passed it, with the same sources, options and NVRTC")
        yield
        if self._mode == "write":
            self._path.write_text(json.dumps(self._read() | {name: digest}, indent=1, sort_keys=True) + "\n")

    def _read(self):
        return json.loads(self._path.read_text())
