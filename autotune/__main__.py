"""Starts the `autotune` command.

The command's imports take half a second, so they are made where a Ctrl-C exits quietly.
"""

import signal
import sys


def main() -> None:
    # SIGTERM raises SystemExit, so that the command still ends its processes and removes its
    # temporary files.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        from autotune import cli
    except KeyboardInterrupt:
        sys.exit(130)
    cli.main()


if __name__ == "__main__":
    main()
