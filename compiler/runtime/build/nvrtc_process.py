"""NVRTC as a command, for CUTLASS's mainloops.

    python -m compiler.runtime.build.nvrtc_process FLAG... SOURCE -o OUTPUT

Each gets a process of its own because, within one process, NVRTC builds them one at a time, keeps
1.6 GB for each, and ignores Ctrl-C.
"""

from __future__ import annotations

import sys
from pathlib import Path

from compiler.errors import FusionError
from compiler.runtime.build.toolchains import run_nvrtc

if __name__ == "__main__":
    *flags, source, _, output = sys.argv[1:]
    try:
        Path(output).write_bytes(run_nvrtc(Path(source).read_text(), "a mainloop", flags))
    except FusionError as error:
        sys.exit(str(error))
