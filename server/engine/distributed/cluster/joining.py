"""Joins a Ray cluster within a deadline, or starts one that only this machine can reach."""

from __future__ import annotations

import logging
import os
import re
import secrets
import socket
import threading
import time
from concurrent.futures import Future
from importlib.util import find_spec
from typing import Any

from ..... import NybbleError
from ...ipc.spawn import ChildProcess

ADDRESS = re.compile(r"(?:\[([0-9a-fA-F:.]+)\]|([\w.-]+)):(\d{1,5})", re.ASCII)
NEEDS_RAY = "this needs Ray: install nybble with its extra `ray`, on every node"
RETRY_SECONDS = 0.5
HANDSHAKE_SECONDS = 30.0  # at least, however short the timeout, for a head that has accepted the connection

# Ray reads these as it is imported. What the user has set wins.
QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_DEDUP_LOGS": "0",
    "RAY_COLOR_PREFIX": "0",
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",  # it would print a stack at SIGTERM
}
LOCAL = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite the name, what makes Ray bind loopback on Linux too
    "RAY_worker_niceness": "0",  # ranks and replicas would inherit 15
    "RAY_enable_worker_prestart": "0",  # an idle Python for each core
    "RAY_prestart_worker_first_driver": "0",
}


def join(address: str | None, seconds: float) -> None:
    """With no address, it starts a local cluster that lasts as long as this process."""
    head = _head(address) if address not in (None, "auto") else None
    if find_spec("ray") is None:
        raise NybbleError(NEEDS_RAY)
    # Other users of this machine can reach a loopback port, so a local cluster requires a token.
    own = {} if address else LOCAL | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    for name, value in (QUIET | own).items():
        os.environ.setdefault(name, value)
    deadline = time.monotonic() + seconds
    if address and head:
        _await_port(head, address, seconds)
    import ray

    if not ray.is_initialized():
        _connect(ray, address or _start_local(), max(deadline - time.monotonic(), HANDSHAKE_SECONDS))


def _start_local() -> str:
    """Returns its address."""
    ours, theirs = socket.socketpair()
    ChildProcess(f"{__package__}.local_ray", [theirs])
    with ours.makefile() as lines:
        reply = lines.readline().strip()
    if not reply.startswith("at "):
        ours.close()
        raise NybbleError(f"Ray did not start on this machine: {reply or 'its process ended'}")
    ours.detach()  # so that it closes only when this process ends
    return reply.removeprefix("at ")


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
        reason = f"the handshake did not finish within {seconds:.0f} s"
    raise NybbleError(
        f"cannot join the Ray cluster at {address}: {reason.removesuffix('.')}. The address must be that of "
        "its head, and this machine one of its nodes (`ray start --address`)"
    )
