"""A Ray of our own: `python -P -m nybble.server.engine.distributed.cluster.local_ray SOCKET_DESCRIPTOR`.

It sends its address, and ends with all of Ray's processes when the socket closes. Had its user started Ray
itself, two of them would linger for a minute after a kill.
"""

from __future__ import annotations

import logging
import os
import signal
import socket
import sys
import threading
from contextlib import suppress

OBJECT_STORE_BYTES = 1 << 30  # only large requests pass through it, and Ray would take 30% of the memory


def main() -> None:
    user = socket.socket(fileno=int(sys.argv[1]))
    user.set_inheritable(False)
    watch = threading.Thread(target=_end_with, args=(user,), daemon=True)
    watch.start()
    try:
        import ray

        ray.init(
            "local",
            include_dashboard=False,
            object_store_memory=OBJECT_STORE_BYTES,
            logging_level=logging.ERROR,
            log_to_driver=False,
        )
        user.sendall(f"at {ray.get_runtime_context().gcs_address}\n".encode())
    except Exception as error:
        user.sendall(f"{type(error).__name__}: {' '.join(str(error).split())}\n".encode())
    watch.join()


def _end_with(user: socket.socket) -> None:
    with suppress(OSError):
        user.recv(1)
    os.killpg(os.getpid(), signal.SIGKILL)  # this process leads a session of its own


if __name__ == "__main__":
    main()
