"""The harness's errors. The command prints each as one message, with no traceback."""

from collections.abc import Iterator
from contextlib import contextmanager


class UsageError(Exception):
    """Wrong usage or input: exit status 2."""


class RunError(Exception):
    """The work itself failed: exit status 1."""


class DatabaseError(RunError):
    """The `--storage` database failed. No other problem would fare better, so the run ends."""


def described(error: Exception) -> str:
    """An error's message, after the name of its type unless it is a `RunError`."""
    return str(error) if isinstance(error, RunError) else f"{type(error).__name__}: {error}"


@contextmanager
def errors_as_text() -> Iterator[None]:
    """Turns any error into a `RunError`, since Dynamo's own cannot be sent to another process."""
    try:
        yield
    except Exception as error:
        raise RunError(described(error)) from None
