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
from compiler.frontend.torch_backend.lowering import lower
from compiler.frontend.torch_backend.regions import Region
from compiler.frontend.torch_backend.source import function_text, key_of, script_text
from compiler.ir.guards import Guards
from compiler.ir.symbols import Sizes
from compiler.pipeline import Plan, PlanRequest
from compiler.runtime.arguments import Call, device_of
from compiler.runtime.arrays import Array, PyTorch
from compiler.runtime.build.background import is_cached
from compiler.runtime.build.threads import Loader
from compiler.runtime.plan_cache import announce, start_awaited

_warned: set[str] = set()


@dataclass(eq=False)
class Planned:
    """How a region and all its equals run: by a plan, or after a failure by PyTorch."""

    region: Region
    request: PlanRequest | None = None
    plan: Plan | None = None  # the latest that this process has made
    failure: str | None = None
    in_pytorch: Callable[..., Sequence[Array]] | None = None  # which takes the region's inputs


class RegionPlanner:
    """Plans the regions of one graph, for each variant that it needs.

    Equal regions share a plan. A model's layers give equal ones, so the time grows with the kinds
    of layer and not with their number.
    """

    def __init__(
        self, regions: Sequence[Region], device: torch.device, guards: Guards, strict: bool
    ) -> None:
        """Lowers the regions, which adds to the `guards` of their graph."""
        self._strict, self._sizes = strict, guards.examples
        self.library = PyTorch(device.index if device.type == "cuda" else None)
        known: dict[Hashable, Planned] = {}
        self.planned = {each: known.setdefault(key_of(each), Planned(each)) for each in regions}
        self._distinct, target = list(known.values()), device_of(self.library).target
        lowered = {}
        for planned in self._distinct:
            with self.standing_in(planned):
                lowered[planned] = lower(planned.region, device)
        tf32, assumed = self.library.allows_tf32(), guards.conditions
        self.varying: dict[Planned, PlanRequest] = {}  # the regions that each variant plans anew
        for planned, each in lowered.items():
            planned.request = PlanRequest(each.fusion, each.arguments, target, {}, tf32, assumed)
            self.varying |= {planned: planned.request} if planned.request.symbols else {}

    def plan(
        self, sizes: Sizes, made: Sequence[Plan] | None, loader: Loader
    ) -> dict[Planned, Plan]:
        """The regions' plans for these sizes. It also starts to build their kernels.

        `made` has the plans of those that are `varying`, if another process has made them.
        """
        plans = dict(zip(self.varying, made or (), strict=False))
        for planned in (each for each in self._distinct if each not in plans):
            if planned.request and (planned.plan is None or planned in self.varying):
                with self.standing_in(planned):
                    planned.plan = planned.request.plan(sizes, is_cached)
                    # A kernel that may overwrite an input waits, since planning the whole graph's
                    # memory may still change it.
                    loader.start(k for k in planned.plan.assembled.kernels if not k.may_overwrite)
            plans |= {planned: planned.plan} if planned.plan else {}
        for planned in self.planned.values():
            if request := planned.request:
                call = Call(self.library, tuple(request.arguments), request.allows_tf32, uses=1)
                announce(request.fusion, call, plans[planned].guards.typical)
        for plan in plans.values():
            start_awaited(plan)
        return plans

    @contextmanager
    def standing_in(self, planned: Planned) -> Iterator[None]:
        """Hands a region to PyTorch if its planning or build fails within this block.

        In strict mode it raises a `BuildError` instead.
        """
        try:
            yield
        except Exception as error:  # a fault of ours too, which should not stop a user's model
            cause = f"{type(error).__name__}: {error}"
            script = _save_script(planned.region, self._sizes)
            if self._strict:
                raise BuildError(f"a fusion failed to build ({script}): {cause}") from error
            _hand_to_pytorch(planned, cause.partition("\n")[0], script, self._sizes)


def _hand_to_pytorch(planned: Planned, cause: str, script: str, sizes: Sizes) -> None:
    if cause not in _warned:
        _warned.add(cause)
        warnings.warn(
            f"fusetune could not build a fusion, so PyTorch runs it ({script}): {cause}",
            stacklevel=1,
        )
    scope = {"torch": torch, "ops": torch.ops}
    exec(function_text(planned.region, sizes), scope)
    planned.request, planned.plan = None, None
    planned.in_pytorch, planned.failure = scope["region"], f"{cause} ({script})"


def _save_script(region: Region, sizes: Sizes) -> str:
    """Writes a script that reproduces a region's failure, and says in words where that is."""
    text = script_text(region, sizes).encode()
    path = cache_directory() / "failures" / f"{hashlib.sha256(text).hexdigest()[:16]}.py"
    try:
        write_atomically(path, text)
    except OSError as error:
        return f"a script to reproduce it could not be written: {error.strerror}"
    return f"{path} reproduces it"
