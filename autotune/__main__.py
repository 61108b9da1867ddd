"""Starts the command. Its imports take half a second, in which Ctrl-C is no error either."""

import signal
import sys


def main() -> None:
    # As an exception, it lets the command end its processes and remove its temporary files.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        from autotune import cli
    except KeyboardInterrupt:
        sys.exit(130)
    cli.main()


if __name__ == "__main__":
    main()
