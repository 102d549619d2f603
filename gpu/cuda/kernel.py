"""The one way to launch a kernel.

CUDA checks neither the number nor the types of a kernel's arguments. So we read the signature from the
source, take arguments by name, and check each against its C type.
"""

from __future__ import annotations

import logging
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import ml_dtypes
import numpy as np

from .. import batch
from ..driver import Argument, Binary, Driver, KernelFunction
from ..lora import FACTOR, SEGMENT
from ..routing import ASSIGNMENT, EXPERT_TILE
from ..sampling import SAMPLE
from ..tables import SETTINGS
from .array import DeviceArray
from .compiler import Compiler, Source

log = logging.getLogger(__name__)

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOAT4 = np.dtype([(name, np.float32) for name in "xyzw"])
PROGRESS = np.dtype("V28")  # passes between the sampling kernels, and the host never looks inside

ELEMENT_TYPES: dict[str, np.dtype[Any]] = {
    "float": np.dtype(np.float32),
    "float4": FLOAT4,
    "int": np.dtype(np.int32),
    "u8": np.dtype(np.uint8),
    "fp16": np.dtype(np.float16),
    "u32": np.dtype(np.uint32),
    "u64": np.dtype(np.uint64),
    "Counts": batch.COUNTS,
    "Row": batch.ROW,
    "PageWrite": batch.PAGE_WRITE,
    "DecodeItem": batch.DECODE_ITEM,
    "PrefillItem": batch.PREFILL_ITEM,
    "StateItem": batch.STATE_ITEM,
    "Chunk": batch.CHUNK,
    "Assignment": ASSIGNMENT,
    "ExpertTile": EXPERT_TILE,
    "Factor": FACTOR,
    "Segment": SEGMENT,
    "Settings": SETTINGS,
    "Sample": SAMPLE,
    "Progress": PROGRESS,
}


def source_of(name: str, dtype: np.dtype[Any], **defines: int | str) -> Source:
    """cuda_src/<name>.cu, built for this type of activations. Its kernel has the file's name."""
    return Source(f"{name}.cu", (("BF16", int(dtype == BFLOAT16)), *defines.items()))


@dataclass(frozen=True, slots=True)
class Parameter:
    name: str
    c_type: str
    is_pointer: bool
    element: np.dtype[Any] | None  # what a pointer points at, unless it is void

    def convert(self, value: DeviceArray | float | None) -> Argument:
        if self.is_pointer:
            if value is None:
                return np.uint64(0)
            if isinstance(value, DeviceArray) and (self.element is None or value.dtype == self.element):
                return np.uint64(value.address)
        elif self.c_type == "int" and isinstance(value, int):
            return np.int32(value)  # raises if it does not fit
        elif self.c_type == "float" and isinstance(value, float):
            return np.float32(value)
        raise TypeError(f"{self.name} is {self.c_type}{'*' * self.is_pointer}, and was given {value!r}")


def signature(source: Source) -> tuple[str, list[Parameter]]:
    """The name and parameters of the source's one kernel."""
    pattern = r"^\w*KERNEL\([\w, ]+\) (\w+)\(([^)]*)\)"
    ((entry, declarations),) = re.findall(pattern, source.read(), re.MULTILINE)
    half = BFLOAT16 if dict(source.defines)["BF16"] else np.dtype(np.float16)
    elements = {**ELEMENT_TYPES, "half": half, "void": None}
    found = re.findall(r"(\w+)(\*?) (\w+)\s*(?:,|$)", declarations)
    return entry, [Parameter(name, c_type, bool(star), elements[c_type]) for c_type, star, name in found]


@dataclass(frozen=True, slots=True)
class Kernel:
    entry: str
    parameters: list[Parameter]
    threads: int
    digest: str
    function: KernelFunction
    overlaps: Callable[[], bool]

    def launch(
        self, grid: tuple[int, ...], shared_bytes: int = 0, /, **given: DeviceArray | float | None
    ) -> None:
        """Enqueue the kernel, with the block size that it declares."""
        if len(given) != len(self.parameters):
            raise TypeError(f"{self.entry} takes {[p.name for p in self.parameters]}, not {list(given)}")
        arguments = [parameter.convert(given[parameter.name]) for parameter in self.parameters]
        x, y, z, *_ = (*grid, 1, 1)
        self.function.launch((x, y, z), self.threads, shared_bytes, arguments, self.overlaps())


class Kernels:
    """The kernels that are loaded on one card."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._loaded: dict[Source, Kernel] = {}
        self.overlap = False  # programmatic dependent launch, for the kernels that wait for their inputs

    @cached_property
    def _compiler(self) -> Compiler:
        """Made at its first use, since planning memory must not need NVRTC."""
        return Compiler(self._driver.card.arch, self._driver.card.real_arch)

    def load(self, sources: Iterable[Source]) -> None:
        """Compile in parallel. All that a graph will use must be loaded before its capture."""
        missing = [source for source in dict.fromkeys(sources) if source not in self._loaded]
        binaries = self._compiler.compile_all(missing)
        self._log_unbaked(binaries)
        for source, binary in zip(missing, binaries, strict=True):
            entry, parameters = signature(source)
            (threads,) = re.findall(r"\.maxntid (\d+)", binary.ptx)
            function = self._driver.load(binary, entry)
            overlaps = (lambda: self.overlap) if binary.waits else (lambda: False)
            self._loaded[source] = Kernel(entry, parameters, int(threads), binary.digest, function, overlaps)

    def unload(self, sources: Iterable[Source]) -> None:
        """No graph may still use them."""
        for source in sources:
            self._loaded.pop(source, None)

    def _log_unbaked(self, binaries: list[Binary]) -> None:
        """An image names the folder whether or not anything was baked."""
        baked = self._compiler.baked
        lacking = sum(binary.cubin.parent != baked for binary in binaries)
        if baked and lacking and any(baked.glob("*.cubin")):
            advice = "give `nybble compile` this model and these flags"
            log.info("%s lacks %d kernels for sm_%d: %s", baked, lacking, self._compiler.arch, advice)

    def __getitem__(self, source: Source) -> Kernel:
        if source not in self._loaded:
            self.load([source])
        return self._loaded[source]

    def digests(self) -> list[str]:
        return sorted(kernel.digest for kernel in self._loaded.values())
