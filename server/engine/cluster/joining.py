"""Joins a Ray cluster within a deadline, or starts one that only this machine can reach."""

from __future__ import annotations

import logging
import os
import re
import socket
import threading
import time
from concurrent.futures import Future
from typing import Any

from .... import NybbleError

ADDRESS = re.compile(r"(?:\[([0-9a-fA-F:.]+)\]|([\w.-]+)):(\d{1,5})", re.ASCII)
OBJECT_STORE_BYTES = 512 << 20  # only large requests pass through it, and Ray would take 30% of the memory
RETRY_SECONDS = 0.5
HANDSHAKE_SECONDS = 20.0  # at least, however short the timeout, for a head that has taken the connection

# Ray reads these as it is imported. What the user has set wins.
QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_DEDUP_LOGS": "0"}
LOCAL = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite the name, what makes Ray bind loopback on Linux too
    "RAY_enable_worker_prestart": "0",  # an idle Python for each core
    "RAY_prestart_worker_first_driver": "0",
}


def join(address: str | None, seconds: float) -> None:
    """A Ray that is started here lasts only as long as the calling thread."""
    head = _head(address) if address not in (None, "auto") else None
    for name, value in (QUIET if address else QUIET | LOCAL).items():
        os.environ.setdefault(name, value)
    ray = _import_ray()
    if ray.is_initialized():
        return
    if address is None:
        ray.init(
            "local",
            include_dashboard=False,
            object_store_memory=OBJECT_STORE_BYTES,
            logging_level=logging.ERROR,
        )
        return
    deadline = time.monotonic() + seconds
    if head:
        _await_port(head, address, seconds)
    _connect(ray, address, max(deadline - time.monotonic(), HANDSHAKE_SECONDS))


def _import_ray() -> Any:
    try:
        import ray
    except ImportError:
        raise NybbleError("this needs Ray: install nybble's extra `ray`, on every node") from None
    return ray


def _head(address: str) -> tuple[str, int]:
    if not (parts := ADDRESS.fullmatch(address)) or not 0 < int(parts[3]) < 65536:
        raise NybbleError(
            f"--ray-address is {address!r}, expected auto, or the HOST:PORT that `ray start --head` printed. "
            "A ray:// or http:// address will not do: run nybble on one of the cluster's nodes"
        )
    return parts[1] or parts[2], int(parts[3])


def _await_port(head: tuple[str, int], address: str, seconds: float) -> None:
    """Ray would try for many minutes, and then not say why it had failed."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            socket.create_connection(head, max(deadline - time.monotonic(), RETRY_SECONDS)).close()
            return
        except (OSError, UnicodeError) as error:
            if time.monotonic() >= deadline:
                raise NybbleError(
                    f"no Ray cluster answered at {address} within {seconds:g} s ({error}). Check the address "
                    "and `ray status`, or raise --ray-timeout"
                ) from None
        time.sleep(RETRY_SECONDS)


def _connect(ray: Any, address: str, seconds: float) -> None:
    """In a thread, since `ray.init` has no timeout."""
    outcome: Future[Exception | None] = Future()

    def connect() -> None:
        try:
            ray.init(address, logging_level=logging.ERROR)
            outcome.set_result(None)
        except Exception as error:
            outcome.set_result(error)

    threading.Thread(target=connect, daemon=True).start()
    try:
        if (error := outcome.result(seconds)) is None:
            return
        reason = " ".join(str(error.__cause__ or error).split())
    except TimeoutError:
        reason = f"it did not let us in within {seconds:.0f} s"
    raise NybbleError(
        f"cannot join the Ray cluster at {address}: {reason.removesuffix('.')}. The address must be that of "
        "its head, and this machine one of its nodes (`ray start --address`)"
    )
