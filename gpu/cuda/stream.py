"""A card's one stream, and the host's waits for it."""

from __future__ import annotations

import time
from typing import Any

from ..driver import DeviceError
from .context import CudaContext

MAX_QUEUED = 256  # under a deadline. At about 1,000 the driver's queue is full, and a launch itself waits.


class CudaStream:
    """It knows whether its last piece of work was a launch that asked to overlap.

    A launch starts early only behind another such. So all other work, such as a library's kernel or the
    repacking of weights that a kernel reads before its wait, has ended before either starts.

    The driver's own waits never end behind a kernel that hangs. So while there is a deadline, waits poll, and
    the stream is drained before any other call that could wait.
    """

    def __init__(self, cuda: CudaContext) -> None:
        self._cuda = cuda
        self._handle = cuda("cuStreamCreate", cuda.api.CUstream_flags.CU_STREAM_NON_BLOCKING.value)
        self.last_overlaps = self.capturing = False
        self.deadline_seconds: float | None = None  # for each wait
        self._queued, self._hung = 0, False

    def next(self, overlaps: bool = False) -> Any:
        """The handle, for one more piece of work."""
        if self.deadline_seconds and not self.capturing:
            if self._queued >= MAX_QUEUED:
                self.drain()
            self._queued += 1
        self.last_overlaps = overlaps
        return self._handle

    def drain(self) -> None:
        """Under a deadline, wait for all that is enqueued."""
        if self.deadline_seconds and not self.capturing:
            self._poll("cuStreamQuery", self._handle, self.deadline_seconds)
            self._queued = 0

    def wait_for(self, event: Any) -> None:
        if self.deadline_seconds:
            self._poll("cuEventQuery", event, self.deadline_seconds)
        else:
            self._cuda("cuEventSynchronize", event)

    def _poll(self, query: str, handle: Any, seconds: float) -> None:
        """A caller may fall back and wait again, and that wait fails at once."""
        end = time.monotonic() + seconds
        while not self._hung:
            late = time.monotonic() > end  # read first, so that a pause of this process is not a hang
            if self._cuda.is_ready(query, handle):
                return
            self._hung = late
        raise DeviceError(
            f"the card did not finish its work within {seconds:g} s, so a kernel has hung: "
            "`nybble gpu-check` finds which, and --no-pdl or --no-tune may avoid it"
        )
