"""Collectives on host arrays, through sockets to rank 0. They stand in for NCCL."""

from __future__ import annotations

import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..backend import AllGather
from ..driver import DeviceError
from .gate import Gate


class SocketCollective:
    """Implements `Collective`."""

    def __init__(self, rank: int, size: int, all_gather: AllGather, host: str) -> None:
        """`host` is where the others can reach this rank."""
        self._rank = rank
        self._peers: dict[int, socket.socket]  # rank 0 has all the others, and they have only it
        if rank == 0:
            gate = Gate(host)
            all_gather(gate.pass_)
            self._peers = dict(enumerate(gate.admit(range(1, size)), 1))  # sums are taken in this order
        else:
            first = all_gather(None)[0]
            try:
                self._peers = {0: first.dial(rank)}
            except OSError as error:
                raise DeviceError(
                    f"cannot reach rank 0 at {first.host}, port {first.port}: {error}"
                ) from None

    def all_reduce(self, array: NDArray[Any]) -> None:
        if self._rank:
            self._send(0, array)
        else:
            received = np.empty_like(array)
            for peer in self._peers:
                self._receive(peer, received)
                with np.errstate(all="ignore"):  # a graph's spare rows hold anything
                    array += received
        self.broadcast(array)

    def all_gather(self, own: NDArray[Any], out: NDArray[Any]) -> None:
        if self._rank:
            self._send(0, own)
        else:
            parts = out.reshape(-1, *own.shape)
            parts[0] = own
            for peer in self._peers:
                self._receive(peer, parts[peer])
        self.broadcast(out)

    def broadcast(self, array: NDArray[Any]) -> None:
        for peer in self._peers:
            (self._receive if self._rank else self._send)(peer, array)

    def _send(self, peer: int, array: NDArray[Any]) -> None:
        with self._with(peer) as connection:
            connection.sendall(array.nbytes.to_bytes(8, "little") + array.tobytes())

    def _receive(self, peer: int, array: NDArray[Any]) -> None:
        """NCCL would hang or corrupt memory if the ranks' sizes differed, so here that is an error."""
        with self._with(peer) as connection:
            length = bytearray(8)
            _fill(connection, memoryview(length))
            if (sent := int.from_bytes(length, "little")) != array.nbytes:
                raise DeviceError(f"rank {peer} sent {sent} bytes to a collective of {array.nbytes}")
            _fill(connection, array.reshape(-1, copy=False).view(np.uint8).data)

    @contextmanager
    def _with(self, peer: int) -> Iterator[socket.socket]:
        try:
            yield self._peers[peer]
        except OSError as error:
            raise DeviceError(f"the link to rank {peer} broke: {error}") from None


def _fill(connection: socket.socket, rest: memoryview) -> None:
    while rest:
        if not (count := connection.recv_into(rest)):
            raise ConnectionError("it has closed")
        rest = rest[count:]
