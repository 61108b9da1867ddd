"""Reads `torch.compile`'s `mode` and `options`: our own, and those that were meant for Inductor."""

from __future__ import annotations

import difflib
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, fields

from compiler.errors import InputError

# Inductor's options that ask for other results, and what we do instead.
_UNHONOURED = {
    "fallback_random": "its random numbers follow the seed, but are not eager's",
    "emulate_precision_casts": "its 16-bit intermediates stay in float32 inside a kernel",
}
_MODES = ("default", "lite", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")


@dataclass(frozen=True)
class Options:
    strict: bool = False  # whether a fusion that fails to build is an error
    cudagraphs: bool = True  # whether a step that is bound by the CPU may replay as CUDA graphs


def read_options(mode: str | None, options: Mapping[str, object] | None) -> Options:
    """Our options, from a user's. Of Inductor's, only a request for no CUDA graphs has effect."""
    if mode is not None and mode not in _MODES:
        raise InputError(f"there is no mode {mode!r}: use one of {', '.join(_MODES)}")
    given = {str(name).replace("-", "_"): value for name, value in (options or {}).items()}
    wants_graphs = given.get("triton.cudagraphs", mode != "max-autotune-no-cudagraphs")
    own = {"cudagraphs": bool(wants_graphs)}
    for name, value in given.items():
        if name not in _own_names():
            _check_is_inductors(name, value)
        elif isinstance(value, bool):
            own[name] = value
        else:
            raise InputError(f"the option {name!r} takes True or False, not {value!r}")
    return Options(**own)


def _own_names() -> list[str]:
    return [each.name for each in fields(Options)]


def _check_is_inductors(name: str, value: object) -> None:
    from torch._inductor import list_options  # slow to import, and seldom needed

    if name not in (known := list_options()):
        alike = difflib.get_close_matches(name, [*_own_names(), *known], 1)
        advice = f"did you mean {alike[0]!r}?" if alike else f"ours are {', '.join(_own_names())}"
        raise InputError(f"neither fusetune nor Inductor has the option {name!r}: {advice}")
    if value and name in _UNHONOURED:
        warnings.warn(f"fusetune ignores {name!r}: {_UNHONOURED[name]}", stacklevel=1)
