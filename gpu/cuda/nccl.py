"""NCCL on the driver's stream. Only a GPU runs this.

A communicator is never destroyed, since that waits for every graph that captured it: ranks just exit.
"""

from __future__ import annotations

import ctypes
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..backend import AllGather
from ..driver import DeviceError
from .array import DeviceArray
from .driver import CudaDriver

TYPES = {"int32": 2, "float32": 7, "bfloat16": 9}  # ncclDataType_t
SUM = 0

# What ranks start with, unless the user has set it.
DEFAULTS = {
    "NCCL_RAS_ENABLE": "0",  # NCCL would listen on a fixed port
    "NCCL_RUNTIME_CONNECT": "0",  # connect and allocate now, before the memory is planned
    "NCCL_SET_STACK_SIZE": "1",  # likewise its kernels' stacks, which would grow at the first launch
    "NCCL_GRAPH_REGISTER": "0",  # a graph would map the whole arena into every peer
    "NCCL_NVLS_ENABLE": "0",  # a switch adds in no fixed order, so runs would not repeat
    "NCCL_DEBUG": "WARN",
}
ON_ONE_MACHINE = {"NCCL_SOCKET_IFNAME": "lo"}  # or it would listen on an outside interface
# Stock drivers give GeForce cards no peer access, and IOMMU or ACS can hang it on any card.
WITHOUT_P2P = {"NCCL_P2P_DISABLE": "1", "NCCL_CUMEM_HOST_ENABLE": "0"}


def on_a_shared_card(rank: int) -> dict[str, str]:
    """NCCL refuses two ranks on one card of one host, so each claims a host of its own."""
    return {
        "NCCL_HOSTID": f"rank-{rank}",
        "NCCL_NET": "Socket",
        "NCCL_SOCKET_FAMILY": "AF_INET",
        **{f"NCCL_{transport}_DISABLE": "1" for transport in ("IB", "P2P", "SHM")},
        "NCCL_MNNVL_ENABLE": "0",
    }


def load_nccl() -> Any:
    from cupy.cuda import nccl

    if not nccl.available:
        raise DeviceError(
            "--tp needs NCCL, and CuPy finds no libnccl.so.2: install nybble's CUDA extra again"
        )
    return nccl


class NcclCollective:
    """Implements `Collective`."""

    def __init__(self, driver: CudaDriver, rank: int, size: int, all_gather: AllGather) -> None:
        nccl, self._stream = load_nccl(), driver.stream_handle
        self._stream()  # which selects the card
        with _translated("start"):
            identity = all_gather(nccl.get_unique_id() if rank == 0 else None)[0]
            self._communicator = nccl.NcclCommunicator(size, identity, rank)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._communicator))  # CuPy destroys a collected one

    def all_reduce(self, array: DeviceArray) -> None:
        with _translated("all-reduce"):
            self._communicator.allReduce(array.address, array.address, *_content(array), SUM, self._stream())

    def all_gather(self, own: DeviceArray, out: DeviceArray) -> None:
        with _translated("all-gather"):
            self._communicator.allGather(own.address, out.address, *_content(own), self._stream())

    def broadcast(self, array: DeviceArray) -> None:
        with _translated("broadcast"):
            self._communicator.broadcast(array.address, array.address, *_content(array), 0, self._stream())


def _content(array: DeviceArray) -> tuple[int, int]:
    return math.prod(array.shape), TYPES[array.dtype.name]


@contextmanager
def _translated(action: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:  # the base of NcclError
        raise DeviceError(f"NCCL's {action} failed: {error}") from error
