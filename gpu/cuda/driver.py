"""A real card. This is the only code that needs a GPU to run, so it is kept small.

CuPy loads the modules. The rest goes straight to NVIDIA's driver, because CuPy's streams and launches pass
through a statically linked runtime that does not start on a stub driver, and so could not be tested.
"""

from __future__ import annotations

import ctypes
import os
import struct
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..cache import cache_folder
from ..driver import OVERLAP_ARCH, SHARED_BYTES, Arguments, Binary, Card, DeviceError, Event, Grid
from . import nvrtc
from .context import CudaContext
from .detect import driver_release, has_display
from .stream import CudaStream

MAX_ARGUMENTS = 32
EIGHT_BYTES = {np.uint64: "Q", np.int32: "i4x", np.uint32: "I4x", np.float32: "f4x"}  # for `struct`


class CudaDriver:
    """Implements `Driver`. Its stream, its modules and its pinned memory last until the process ends."""

    def __init__(self, index: int = 0, arch: int | None = None) -> None:
        self._cuda = cuda = CudaContext(index)
        self.card = _read_card(cuda)
        if self.card.arch < (oldest := min(SHARED_BYTES)):
            raise DeviceError(
                f"{self.card.name} is sm_{self.card.arch}, and the kernels need sm_{oldest} or newer: "
                "use --device cpu"
            )
        self.card = self.card.standing_in_for(arch or self.card.arch)
        self._cupy = _import_cupy(cuda.cuda_version[0])
        nvrtc.check_driver(cuda.cuda_version[0])
        self._stream = CudaStream(cuda)

    @contextmanager
    def deadline(self, seconds: float) -> Iterator[None]:
        """Within the block, a wait for the card that lasts longer raises `DeviceError`."""
        self._stream.deadline_seconds = seconds
        try:
            yield
            self._stream.drain()
        finally:
            self._stream.deadline_seconds = None

    def free_bytes(self) -> int:
        free, _total = self._cuda("cuMemGetInfo")
        return int(free)

    def total_bytes(self) -> int:
        _free, total = self._cuda("cuMemGetInfo")
        return int(total)

    def allocate(self, nbytes: int) -> int:
        self._stream.drain()  # any allocation may synchronize the card
        try:
            return int(self._cuda("cuMemAlloc", max(nbytes, 1)))  # the driver refuses 0
        except DeviceError as error:  # after a fault, free_bytes() raises that fault instead
            message = f"out of device memory: {nbytes} bytes wanted, {self.free_bytes()} free"
            raise DeviceError(f"{message} ({error})") from None

    def release(self, address: int) -> None:
        self._stream.drain()
        self._cuda("cuStreamSynchronize", self._stream.next())
        self._cuda("cuMemFree", address)

    def allocate_pinned(self, nbytes: int) -> NDArray[np.uint8]:
        self._stream.drain()
        address = self._cuda("cuMemHostAlloc", max(nbytes, 1), 0)
        return np.frombuffer(memoryview((ctypes.c_uint8 * nbytes).from_address(int(address))), np.uint8)

    def allocate_mapped(self, nbytes: int) -> int:
        self._stream.drain()
        # Addressing is unified on every 64-bit Linux, so the card knows the memory by the host's address.
        return int(self._cuda("cuMemHostAlloc", max(nbytes, 1), self._cuda.api.CU_MEMHOSTALLOC_DEVICEMAP))

    def stream_handle(self) -> int:
        """A library asks before each piece of its work, and takes the card that this thread has selected."""
        self._cuda.select()
        return int(self._stream.next())

    def copy_to_device(self, address: int, pinned: NDArray[np.uint8]) -> None:
        self._cuda("cuMemcpyHtoDAsync", address, _start_of(pinned), pinned.nbytes, self._stream.next())

    def copy_to_host(self, pinned: NDArray[np.uint8], address: int) -> None:
        self._cuda("cuMemcpyDtoHAsync", _start_of(pinned), address, pinned.nbytes, self._stream.next())

    def fill(self, address: int, byte: int, nbytes: int) -> None:
        if nbytes:  # a graph may not hold an empty memset
            self._cuda("cuMemsetD8Async", address, byte, nbytes, self._stream.next())

    def load(self, binary: Binary, entry: str) -> _Function:
        self._stream.drain()
        self._cuda.select()  # CuPy loads onto the card of the current context
        try:
            # CuPy remembers modules by path, which is safe because a cubin is named by its digest.
            kernel = self._cupy.RawModule(path=str(binary.cubin)).get_function(entry)
            kernel.max_dynamic_shared_size_bytes = self.card.shared_bytes - kernel.shared_size_bytes
            if binary.waits:  # an SM must be empty to change how it divides L1 and shared memory
                kernel.preferred_shared_memory_carveout = 100
        except RuntimeError as error:  # the base of CuPy's driver and runtime errors
            raise DeviceError(f"cannot load {entry} from {binary.cubin}: {error}") from error
        return _Function(self._cuda, self._stream, kernel.kernel, entry)

    def record(self) -> Event:
        return _Event(self._cuda, self._stream)

    def capture(self, enqueue: Callable[[], None]) -> _Graph:
        cuda, stream = self._cuda, self._stream
        # In the stricter modes, an old graph that the collector frees meanwhile could spoil the capture.
        mode = cuda.api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        stream.drain()
        cuda("cuStreamBeginCapture", stream.next(), mode)
        stream.capturing = True
        try:
            enqueue()
        except BaseException:
            with suppress(DeviceError):  # the first fault is the one to report
                cuda("cuGraphDestroy", cuda("cuStreamEndCapture", stream.next()))
            raise
        else:
            recording = cuda("cuStreamEndCapture", stream.next())
        finally:
            stream.capturing = False
        try:
            return _Graph(cuda, stream, recording)
        finally:
            cuda("cuGraphDestroy", recording)


class _Function:
    """One thread at a time may launch it."""

    def __init__(self, cuda: CudaContext, stream: CudaStream, function: Any, entry: str) -> None:
        self._cuda, self._stream, self._entry = cuda, stream, entry
        self._function = function  # CuPy's, which keeps its module loaded
        # The driver takes a pointer to each argument, and has copied the values when it returns.
        self._values = (ctypes.c_uint64 * MAX_ARGUMENTS)()
        first = ctypes.addressof(self._values)
        self._pointers = (ctypes.c_void_p * MAX_ARGUMENTS)(*range(first, first + 8 * MAX_ARGUMENTS, 8))
        self._overlapping = _overlapping_launch(cuda.api)

    def launch(
        self, grid: Grid, threads: int, shared_bytes: int, arguments: Arguments, overlap: bool = False
    ) -> None:
        layout = "".join([EIGHT_BYTES[type(value)] for value in arguments])
        struct.pack_into(layout, self._values, 0, *arguments)
        pointers = ctypes.addressof(self._pointers)
        starts_early = overlap and self._stream.last_overlaps
        stream = self._stream.next(overlap)
        try:
            if starts_early:
                config = self._overlapping
                config.gridDimX, config.gridDimY, config.gridDimZ = grid
                config.blockDimX, config.sharedMemBytes, config.hStream = threads, shared_bytes, stream
                self._cuda("cuLaunchKernelEx", config, self._function.ptr, pointers, 0)
            else:
                shape = (*grid, threads, 1, 1, shared_bytes)
                self._cuda("cuLaunchKernel", self._function.ptr, *shape, stream, pointers, 0)
        except DeviceError as error:
            raise DeviceError(f"{self._entry}<<<{grid}, {threads}, {shared_bytes}>>>: {error}") from None


def _overlapping_launch(api: Any) -> Any:
    attribute, config = api.CUlaunchAttribute(), api.CUlaunchConfig()
    attribute.id = api.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = 1
    config.attrs, config.numAttrs = [attribute], 1
    config.blockDimY = config.blockDimZ = 1
    return config


class _Event:
    def __init__(self, cuda: CudaContext, stream: CudaStream) -> None:
        self._cuda, self._stream = cuda, stream
        self._handle = cuda("cuEventCreate", 0)
        _destroy_with(self, cuda.api.cuEventDestroy, self._handle)
        cuda("cuEventRecord", self._handle, stream.next())

    def wait(self) -> None:
        self._stream.wait_for(self._handle)

    def seconds_since(self, earlier: Event) -> float:
        assert isinstance(earlier, _Event)
        return float(self._cuda("cuEventElapsedTime", earlier._handle, self._handle)) / 1000


class _Graph:
    def __init__(self, cuda: CudaContext, stream: CudaStream, recording: Any) -> None:
        self._cuda, self._stream = cuda, stream
        self._handle = cuda("cuGraphInstantiate", recording, 0)
        _destroy_with(self, cuda.api.cuGraphExecDestroy, self._handle)
        cuda("cuGraphUpload", self._handle, stream.next())  # or the first replay would pay for it

    def replay(self) -> None:
        self._cuda("cuGraphLaunch", self._handle, self._stream.next())


def _destroy_with(owner: object, destroy: Callable[[Any], object], handle: Any) -> None:
    """The driver defers it while work is in flight. At exit, it cleans up for itself."""
    weakref.finalize(owner, destroy, handle).atexit = False


def _start_of(pinned: NDArray[np.uint8]) -> int:
    if not pinned.flags.c_contiguous:
        raise ValueError("a copy needs a contiguous slice of pinned memory")
    return int(pinned.ctypes.data)


def _read_card(cuda: CudaContext) -> Card:
    major, minor = cuda.cuda_version
    arch = 10 * cuda.attribute("COMPUTE_CAPABILITY_MAJOR") + cuda.attribute("COMPUTE_CAPABILITY_MINOR")
    timed = bool(cuda.attribute("KERNEL_EXEC_TIMEOUT"))  # as X and Windows ask, to keep their screens alive
    return Card(
        name=cuda.text("cuDeviceGetName"),
        arch=arch,
        sms=cuda.attribute("MULTIPROCESSOR_COUNT"),
        shared_bytes=cuda.attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        driver_version=f"{driver_release()} (CUDA {major}.{minor})",
        graph_launch_bytes=(10 if (major, minor) >= (12, 4) else 64) << 10,  # as PyTorch and CCCL report
        overlaps=arch >= OVERLAP_ARCH and (major, minor) >= (12, 3),  # which brought it to graphs
        integrated=bool(cuda.attribute("INTEGRATED")),
        drives_display=timed or has_display(cuda.text("cuDeviceGetPCIBusId")),
    )


def _import_cupy(cuda_major: int) -> Any:
    extra = f"nybble's cuda{13 if cuda_major >= 13 else 12} extra"
    try:
        # Importing CuPy makes its cache folder, and fails if that is in a read-only home.
        os.environ.setdefault("CUPY_CACHE_DIR", str(cache_folder("cupy")))
        import cupy
    except OSError as error:
        raise DeviceError(f"{error}: set NYBBLE_CACHE_DIR to a folder that can be written") from error
    except ImportError as error:
        raise DeviceError(f"CuPy cannot be imported: install {extra}. {str(error).strip()}") from error
    if (built_for := cupy.cuda.driver.get_build_version() // 1000) > cuda_major:
        raise DeviceError(
            f"CuPy is built for CUDA {built_for}, but the NVIDIA driver runs only CUDA {cuda_major} code: "
            + (f"update the driver, or install {extra} instead" if cuda_major >= 12 else "update the driver")
        )
    return cupy
