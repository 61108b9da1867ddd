"""Carries a script's own function to another process, which times it without fusetune."""

from __future__ import annotations

import importlib
import io
import pickle
import sys
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import cloudpickle

from compiler.frontend.fuse.function import Fused
from compiler.runtime.originals import Original


class _Unfusing(cloudpickle.Pickler):  # type: ignore[misc]
    """Writes each fused function that an original calls as its own original."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Fused):
            return _same, (value._reference or value._function,)
        if isinstance(value, ModuleType) and sys.modules.get(value.__name__) is value:
            return importlib.import_module, (value.__name__,)  # also of a subclass, as `torch.ops`
        return super().reducer_override(value)


def _same(value: object) -> object:
    return value


@dataclass(frozen=True)
class PickledOriginal:
    """An original as bytes, which only a process that times it has to load."""

    content: bytes
    folder: str  # of the script, whose neighbours the function may need

    @staticmethod
    def of(original: Original, folder: str) -> PickledOriginal | str:
        """The pickled original, or why it cannot be pickled."""
        try:
            _Unfusing(file := io.BytesIO()).dump(original)
        except Exception as error:  # from any object that the function names
            return f"its function cannot be pickled: {error}"
        return PickledOriginal(file.getvalue(), folder)

    def load(self) -> Original:
        if self.folder not in sys.path:
            sys.path.append(self.folder)
        original: Original = pickle.loads(self.content)
        return original
