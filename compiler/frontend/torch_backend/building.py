"""Plans each distinct region of a graph once, and lets PyTorch stand in for one that fails."""

from __future__ import annotations

import hashlib
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from compiler.errors import BuildError
from compiler.files import cache_directory, write_atomically
from compiler.frontend.torch_backend.lowering import Lowered, lower
from compiler.frontend.torch_backend.regions import Region
from compiler.frontend.torch_backend.source import function_text, key_of, script_text
from compiler.pipeline import Plan
from compiler.runtime.arguments import Call
from compiler.runtime.arrays import Array, PyTorch
from compiler.runtime.build.threads import Loader
from compiler.runtime.plan_cache import Planner, announce, remember

_warned: set[str] = set()


@dataclass(eq=False)
class Planned:
    """How a region and all its equals run: by a plan, or after a failure by PyTorch."""

    region: Region
    lowered: Lowered | None = None
    plan: Plan | None = None
    failure: str | None = None
    in_pytorch: Callable[..., Sequence[Array]] | None = None  # which takes the region's inputs


class RegionPlanner:
    """Plans the regions of one graph, at all the sizes that it meets."""

    def __init__(self, device: torch.device, strict: bool) -> None:
        self._device, self._strict, self._planner = device, strict, Planner()
        self.library = PyTorch(device.index if device.type == "cuda" else None)
        self._known: dict[Hashable, Planned] = {}

    def plan(self, regions: Sequence[Region], loader: Loader) -> dict[Region, Planned]:
        """Plans each region, and starts to build its kernels.

        Equal regions share a plan. A model's layers give equal ones, so the time grows with the
        kinds of layer and not with their number.
        """
        allows_tf32, found, new = self.library.allows_tf32(), {}, []
        for region in regions:
            if (planned := self._known.get(key := (key_of(region), allows_tf32))) is None:
                with self.standing_in(planned := Planned(region)):
                    self._plan(planned, allows_tf32, loader)
                remember(self._known, key, planned)
                new.append(planned)
            found[region] = planned
        # Plans are adopted only after all are made, so that each region of the first call gets the
        # kernel that suits it best, and not that of an earlier region of its family.
        for planned in new:
            if planned.plan:
                self._planner.adopt(planned.plan, _family(planned.region))
        for lowered in filter(None, (each.lowered for each in found.values())):
            announce(lowered.fusion, Call(self.library, lowered.arguments, allows_tf32, uses=1))
        return found

    def _plan(self, planned: Planned, allows_tf32: bool, loader: Loader) -> None:
        lowered, family = lower(planned.region, self._device), _family(planned.region)
        call = Call(self.library, lowered.arguments, allows_tf32)
        plan = self._planner.plan(lowered.fusion, call, family, params={})
        # A kernel that may overwrite an input waits, since planning the whole graph's memory may
        # still change it.
        loader.start(kernel for kernel in plan.assembled.kernels if not kernel.may_overwrite)
        planned.lowered, planned.plan = lowered, plan

    @contextmanager
    def standing_in(self, planned: Planned) -> Iterator[None]:
        """Hands a region to PyTorch if its planning or build fails within this block.

        In strict mode it raises a `BuildError` instead.
        """
        try:
            yield
        except Exception as error:  # a fault of ours too, which should not stop a user's model
            cause, script = f"{type(error).__name__}: {error}", _save_script(planned.region)
            if self._strict:
                raise BuildError(f"a fusion failed to build ({script}): {cause}") from error
            _hand_to_pytorch(planned, cause.partition("\n")[0], script)


def _hand_to_pytorch(planned: Planned, cause: str, script: str) -> None:
    if cause not in _warned:
        _warned.add(cause)
        warnings.warn(
            f"fusetune could not build a fusion, so PyTorch runs it ({script}): {cause}",
            stacklevel=1,
        )
    scope = {"torch": torch, "ops": torch.ops}
    exec(function_text(planned.region), scope)
    planned.lowered, planned.plan = None, None
    planned.in_pytorch, planned.failure = scope["region"], f"{cause} ({script})"


def _family(region: Region) -> Hashable:
    """A key that is equal for regions with the same ops and input dtypes, at any sizes."""
    dtypes = (each.eager and each.eager.dtype for each in region.inputs)
    return *(call.op for call in region.calls), *dtypes


def _save_script(region: Region) -> str:
    """Writes a script that reproduces a region's failure, and says in words where that is."""
    text = script_text(region).encode()
    path = cache_directory() / "failures" / f"{hashlib.sha256(text).hexdigest()[:16]}.py"
    try:
        write_atomically(path, text)
    except OSError as error:
        return f"a script to reproduce it could not be written: {error.strerror}"
    return f"{path} reproduces it"
