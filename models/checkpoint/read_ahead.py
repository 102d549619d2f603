"""Reads a checkpoint into the page cache on several threads, ahead of the loader.

The loader faults a mapped file in a few pages at a time, and the disk would idle while it repacks.
"""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from .stored_tensor import StoredTensor

THREADS = 8  # they wait for the disk, so they need no cores
CHUNK_BYTES = 16 << 20


class Chunk(NamedTuple):
    path: Path
    offset: int
    size: int


class ReadAhead:
    """It keeps within a window of the loader, or a large model would evict its own unread pages."""

    def __init__(self, tensors: Sequence[StoredTensor]) -> None:
        """The tensors come in the order of loading."""
        self._tensors = tensors
        self._ends = [0, *accumulate(tensor.span for tensor in tensors)]
        self._threads: ThreadPoolExecutor | None = None
        self._unread: deque[Chunk] = deque()
        self._window_bytes = self._requested_bytes = 0

    @contextmanager
    def running(self, window_bytes: int) -> Iterator[None]:
        self._unread = deque(_chunks(self._tensors))
        self._window_bytes, self._requested_bytes = window_bytes, 0
        self._threads = threads = ThreadPoolExecutor(THREADS, "read-ahead")
        try:
            self.reach(0)
            yield
        finally:
            self._threads = None
            threads.shutdown(cancel_futures=True)

    def reach(self, count: int) -> None:
        """The loader has come to the last of so many tensors. A read's error is left for it to meet."""
        while (
            self._threads and self._unread and self._requested_bytes < self._ends[count] + self._window_bytes
        ):
            chunk = self._unread.popleft()
            self._requested_bytes += chunk.size
            self._threads.submit(read_chunk, chunk)


def read_chunk(chunk: Chunk) -> None:
    """Sent to the null device, its pages are cached and never copied."""
    with chunk.path.open("rb") as file, Path(os.devnull).open("wb") as null:
        os.sendfile(null.fileno(), file.fileno(), chunk.offset, chunk.size)


def _chunks(tensors: Sequence[StoredTensor]) -> Iterator[Chunk]:
    for tensor in tensors:
        for start in range(0, tensor.span, CHUNK_BYTES):
            yield Chunk(tensor.path, tensor.offset + start, min(tensor.span - start, CHUNK_BYTES))
