"""Starts the command. Its imports take half a second, in which Ctrl-C is no error either."""

import sys


def main() -> None:
    try:
        from autotune import cli
    except KeyboardInterrupt:
        sys.exit(130)
    cli.main()


if __name__ == "__main__":
    main()
