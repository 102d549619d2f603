"""The process that holds a local Ray cluster. It inherits one socket from its parent.

It sends its address, and ends with all of Ray's processes when the socket closes. If the parent started Ray
itself, two of them would linger for a minute after it was killed.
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
    parent = socket.socket(fileno=int(sys.argv[1]))
    parent.set_inheritable(False)
    watch = threading.Thread(target=_end_with, args=(parent,), daemon=True)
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
        parent.sendall(f"at {ray.get_runtime_context().gcs_address}\n".encode())
    except Exception as error:
        parent.sendall(f"{type(error).__name__}: {' '.join(str(error).split())}\n".encode())
    watch.join()


def _end_with(parent: socket.socket) -> None:
    with suppress(OSError):
        parent.recv(1)
    os.killpg(os.getpid(), signal.SIGKILL)  # this process leads a session of its own


if __name__ == "__main__":
    main()
