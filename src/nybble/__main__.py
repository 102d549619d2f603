"""The `nybble` command. It sees to Ctrl-C before it imports anything slow."""

import os
import signal
import sys


def main() -> None:
    if sys.argv[1:2] == ["serve"]:
        # Until the server's own handlers take over, there is nothing to clean up. An exception could be
        # swallowed by an import, and the first process of a container ignores a signal with no handler.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: os._exit(0))
    try:
        from .tools import cli
    except KeyboardInterrupt:
        sys.exit("Aborted!")  # as click says from here on
    cli.main()


if __name__ == "__main__":
    main()
