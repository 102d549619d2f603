"""What joins the ranks of one model. Every rank must make the same calls, on arrays of the same size."""

from __future__ import annotations

from typing import Any, Protocol


class Collective(Protocol):
    """Its operations are enqueued among the device's own, and can be captured with them."""

    def all_reduce(self, array: Any) -> None:
        """Replace the array, of float32 or bfloat16, with its sum over the ranks."""

    def all_gather(self, own: Any, out: Any) -> None:
        """Fill `out` with every rank's array, end to end in rank order."""

    def broadcast(self, array: Any) -> None:
        """Replace the array with rank 0's."""
