"""The harness's errors. The command prints each as one message, with no traceback."""


class UsageError(Exception):
    """Wrong usage or input: exit status 2."""


class RunError(Exception):
    """The work itself failed: exit status 1."""


class DatabaseError(RunError):
    """The `--storage` database failed. No other problem would fare better, so the run ends."""
