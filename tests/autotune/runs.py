"""Starts the command in a process of its own, and reads what it has recorded so far."""

import contextlib
import signal
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd


def start(*arguments, **options):
    command, pipe = [sys.executable, "-m", "autotune", *map(str, arguments)], subprocess.PIPE
    # A shell's background job ignores Ctrl-C, and so would its children.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        return subprocess.Popen(command, stdout=pipe, stderr=pipe, text=True, **options)
    finally:
        signal.signal(signal.SIGINT, inherited)


def recorded(results="results"):
    """By pandas, as a user would read them."""
    frames = map(pd.read_csv, sorted(Path().glob(f"{results}/*/trials/*.csv")))
    columns = ["problem", "params", "status", "time_us"]
    return [row for frame in frames for row in frame[columns].itertuples(index=False)]


def wait_for(is_ready, process=None, seconds=120):
    deadline = time.monotonic() + seconds
    while not is_ready():
        assert time.monotonic() < deadline
        assert process is None or process.poll() is None, process.communicate()
        time.sleep(0.02)


def descendants(pid):
    children = []
    with contextlib.suppress(OSError):  # a process may end as it is looked at
        for file in Path(f"/proc/{pid}/task").glob("*/children"):
            children += map(int, file.read_text().split())
    return children + [each for child in children for each in descendants(child)]


def command_line(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/cmdline").read_text().split("\0")
    return []


def is_running(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False
