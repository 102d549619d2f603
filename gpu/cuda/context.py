"""A card's primary context, and calls to NVIDIA's driver that raise when they fail."""

from __future__ import annotations

from typing import Any

from ..driver import DeviceError
from .nvrtc import INSTALL

NO_DRIVER = (
    "the NVIDIA driver (libcuda.so.1) is missing or too old: install version 525 or newer, "
    "and start a container with --gpus all"
)
REBOOT = "the NVIDIA driver's library and kernel module differ in version: reboot after updating the driver"
ADVICE = {
    "CUDA_ERROR_NO_DEVICE": "the driver sees no card: check nvidia-smi and CUDA_VISIBLE_DEVICES",
    "CUDA_ERROR_STUB_LIBRARY": "libcuda.so.1 is the toolkit's stub: take its folder off LD_LIBRARY_PATH",
    "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH": REBOOT,
    "CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE": REBOOT,
    "CUDA_ERROR_SYSTEM_NOT_READY": "cards joined by NVSwitch need nvidia-fabricmanager to be running",
    "CUDA_ERROR_DEVICE_UNAVAILABLE": "the card is in exclusive mode, and another process has it",
}


class CudaContext:
    """The context that CUDA's runtime, and so CuPy, also uses for this card.

    `context("cuMemAlloc", 256)` calls the driver. A context is current to one thread, so each call selects
    it first, and any thread may call.
    """

    def __init__(self, index: int) -> None:
        try:
            from cuda.bindings import driver
        except ImportError as error:
            raise DeviceError(f"the CUDA libraries for Python are missing: {INSTALL}") from error
        self.api: Any = driver
        try:
            self._call("cuInit", 0)
        except RuntimeError as error:  # the bindings found no library, or not its entry points
            raise DeviceError(NO_DRIVER) from error
        self.cuda_version = divmod(self._call("cuDriverGetVersion") // 10, 100)  # the newest that it runs
        if not 0 <= index < (count := self._call("cuDeviceGetCount")):
            raise DeviceError(f"there is no GPU {index}: the driver sees {count}, numbered from 0")
        self.device = self._call("cuDeviceGet", index)
        self._handle = self._call("cuDevicePrimaryCtxRetain", self.device)

    def __call__(self, function: str, *arguments: object) -> Any:
        self.select()
        return self._call(function, *arguments)

    def select(self) -> None:
        self._call("cuCtxSetCurrent", self._handle)

    def attribute(self, name: str) -> int:
        attribute = getattr(self.api.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(self("cuDeviceGetAttribute", attribute, self.device))

    def text(self, function: str) -> str:
        """Of a call that writes a string about the card."""
        return str(self(function, 256, self.device).partition(b"\0")[0].decode())

    def is_ready(self, query: str, handle: object) -> bool:
        """For cuEventQuery and cuStreamQuery, whose "not ready" is an answer and no fault."""
        self.select()
        (status,) = getattr(self.api, query)(handle)
        if status == self.api.CUresult.CUDA_ERROR_NOT_READY:
            return False
        _require_success(query, status)
        return True

    def _call(self, function: str, *arguments: object) -> Any:
        """The bindings return a status and then the results. One result comes back bare."""
        status, *results = getattr(self.api, function)(*arguments)
        _require_success(function, status)
        return results[0] if len(results) == 1 else results


def _require_success(function: str, status: Any) -> None:
    if status:
        advice = f": {ADVICE[status.name]}" if status.name in ADVICE else ""
        raise DeviceError(f"{function} failed with {status.name}{advice}")
