"""The compiler's exceptions, and the search for the line of user code that caused one."""

from __future__ import annotations

import os
import sys
from types import FrameType

_LIBRARIES = ("compiler.", "torch.")


def user_location() -> str | None:
    """The `file:line` of the innermost call from outside this package and PyTorch."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_globals.get("__name__", "").startswith(_LIBRARIES):
        frame = frame.f_back
    if frame is None:
        return None
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"


class FusionError(RuntimeError):
    """The base of all the errors below."""


class ProgramError(FusionError):
    """A mistake in the user's program, shown with the line that made it."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.cause, self.location = message, user_location()

    def __str__(self) -> str:
        return f"{self.location}: {self.cause}" if self.location else self.cause


class ShapeError(ProgramError):
    """Sizes or axes that do not fit together."""


class DTypeError(ProgramError):
    """An element type that an op does not take."""


class InputError(ProgramError):
    """Arguments that do not fit the fusion, or that lie on different devices."""


class ArgumentTypeError(ProgramError, TypeError):
    """An argument of the wrong Python type, or a scalar in a tensor's place."""


class PlacementError(InputError, ValueError):
    """An array on a kind of device that no kernel runs on."""


class OutOfRangeError(InputError, IndexError):
    """An index tensor with a value that lies outside its axis."""


class ZeroDivisorError(InputError, ZeroDivisionError):
    """An integer that is divided by zero."""


class OrderError(ProgramError, AssertionError):
    """A call that is made out of order: the calls before it rule it out."""


class MissingError(ProgramError, NotImplementedError):
    """A part of nvFuser's frontend that fusetune lacks."""


class MissingAttributeError(MissingError, AttributeError):
    """A `MissingError` from an attribute look-up, in a form that `hasattr` understands."""


class MissingImportError(MissingError, ImportError):
    """A `MissingError` from an import statement."""


class ScheduleError(ProgramError):
    """A manual schedule, or parameters set by hand, that cannot be carried out."""


class ValidationError(FusionError, AssertionError):
    """A result that differs from its reference."""


class NoGradientError(FusionError, NotImplementedError):
    """A backward pass through an op that has no gradient, or through a fusion's own gradient."""


class DeviceError(FusionError):
    """A GPU that is missing, or that refused a call."""


class ToolchainError(FusionError):
    """A compiler that is needed and was not found."""


class BuildError(FusionError):
    """A compiler that ran and failed."""
