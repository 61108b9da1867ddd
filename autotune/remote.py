"""An object in another process, which can be killed at any time and never outlives this one."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Concatenate, Generic, ParamSpec, TypeVar

from compiler.runtime.build.processes import module_command, same_packages

Served = TypeVar("Served")
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class LostError(Exception):
    """The process has died."""


class OverdueError(Exception):
    """The process has not answered in time."""


class Remote(Generic[Served]):
    """A handle to an object that lives in a process of its own."""

    def __init__(
        self, create: Callable[[], Served], environment: Mapping[str, str] | None = None
    ) -> None:
        """Starts the process, and returns while that is still importing and calling `create`."""
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [*module_command(__name__), str(theirs.fileno())],
                stdin=subprocess.PIPE,
                stdout=2,  # standard output is for results
                env={**same_packages(), **(environment or {})},
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for this process to act on
            )
        self._connection = Connection(ours.detach())
        self._connection.send(create)

    def call(
        self,
        seconds: float | None,
        method: Callable[Concatenate[Served, Arguments], Result],
        *arguments: Arguments.args,
        **options: Arguments.kwargs,
    ) -> Result:
        """Calls a method of the object, and returns or raises what the method does.

        Raises `OverdueError` after `seconds`, and `LostError` if the process has died.
        """
        result: Result
        try:
            self._connection.send((method, arguments, options))
            if not self._connection.poll(seconds):
                raise OverdueError(f"no answer in {seconds:.0f} s")
            error, result = self._connection.recv()
        except (EOFError, OSError):
            raise LostError(f"the worker died with status {self._process.wait()}") from None
        if error is not None:
            raise error
        return result

    def stop(self) -> None:
        """Kills the process, and any compilers that it has started.

        Another thread may be waiting in `call` meanwhile.
        """
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        assert self._process.stdin is not None
        self._process.stdin.close()


def at_once(calls: Sequence[Callable[[], None]]) -> None:
    """Makes calls that each wait for another process, all at the same time."""
    threads = ThreadPoolExecutor(max(len(calls), 1))
    try:
        list(threads.map(lambda call: call(), calls))
    finally:
        threads.shutdown(wait=False)  # after Ctrl-C, the calls end only when their processes do


def _serve(connection: Connection) -> None:
    def end_with_parent() -> None:
        os.read(0, 1)  # nothing is ever written, so this returns when the parent is gone
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=end_with_parent, daemon=True).start()
    with contextlib.suppress(EOFError, ConnectionError):
        create, served = connection.recv(), None
        with contextlib.suppress(Exception):  # the first call tries again, and reports it
            served = create()
        while True:
            method, arguments, options = connection.recv()
            try:
                served = create() if served is None else served
                reply = None, method(served, *arguments, **options)
            except Exception as error:
                reply = error.with_traceback(None), None  # type: ignore[assignment]
            connection.send(reply)


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
