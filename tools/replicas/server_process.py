"""A replica's server: `python -P -m nybble.tools.replicas.server_process`.

It is `nybble serve`. Its parameters come pickled on stdin, out of sight of `ps`, and it ends with stdin.
"""

from __future__ import annotations

import os
import pickle
import sys
import threading

from ... import NybbleError
from ...server.orphans import die_with_parent
from ..serve import serve


def main() -> None:
    die_with_parent()
    parameters = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_exit_with_stdin, daemon=True).start()
    assert serve.callback
    try:
        serve.callback(**parameters)
    except NybbleError as error:
        sys.exit(f"Error: {error}")


def _exit_with_stdin() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


if __name__ == "__main__":
    main()
