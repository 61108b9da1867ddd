"""Plans each distinct region once, builds all their kernels at once, and stands in for failures."""

from __future__ import annotations

import hashlib
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path

import torch

from compiler import pipeline
from compiler.errors import BuildError
from compiler.files import cache_directory, write_atomically
from compiler.frontend.torch_backend import pieces
from compiler.frontend.torch_backend.lowering import Lowered, lower
from compiler.frontend.torch_backend.program import Strides
from compiler.frontend.torch_backend.regions import Region
from compiler.frontend.torch_backend.source import function_text, key_of, script_text
from compiler.runtime import executor
from compiler.runtime.arguments import Call, device_of
from compiler.runtime.arrays import Array, PyTorch
from compiler.runtime.build import background
from compiler.runtime.build.threads import Builds
from compiler.runtime.link import link
from compiler.runtime.reuse import reusing

_warned: set[str] = set()


@dataclass(eq=False)
class Built:
    run: Callable[..., Sequence[Array]] = list
    strides: Sequence[Strides | None] = ()  # that it gives each output, if that is known
    lowered: Lowered | None = None
    plan: pipeline.Plan | None = None
    fresh: pipeline.Plan | None = None  # the same, before it reused memory
    failure: str | None = None  # then PyTorch runs it, on the region's inputs alone


class Builder:
    """For one graph, at all the sizes that it meets."""

    def __init__(self, device: torch.device, strict: bool) -> None:
        self._device, self._strict = device, strict
        self.library = PyTorch(device.index if device.type == "cuda" else None)
        self._built: dict[object, Built] = {}
        self._first_plans: dict[object, pipeline.Plan] = {}

    def build(self, regions: Sequence[Region]) -> dict[Region, Built]:
        allows_tf32 = self.library.allows_tf32()
        keys = {region: (key_of(region), allows_tf32) for region in regions}
        new = {key: region for region, key in keys.items() if key not in self._built}
        found = {key: self._built.get(key) or Built() for key in keys.values()}
        with Builds() as builds:
            started = {
                key: self._guarded(region, found[key], self._plan, builds)
                for key, region in new.items()
            }
            for key, region in new.items():
                if found[key].failure is None:
                    self._guarded(region, found[key], self._link, started[key])
        for key, region in new.items():
            executor.remember(self._built, key, found[key])
            if plan := found[key].fresh:
                self._first_plans.setdefault(_without_sizes(region), plan)
        for lowered in filter(None, (found[key].lowered for key in keys.values())):
            for observe in executor.OBSERVERS:
                observe(lowered.fusion, Call(self.library, lowered.arguments, allows_tf32, uses=1))
        return {region: found[key] for region, key in keys.items()}

    def _plan(self, region: Region, built: Built, builds: Builds) -> list[Future[Path]]:
        device, lowered = device_of(self.library), lower(region, self._device)
        plan = pipeline.plan(
            lowered.fusion,
            lowered.arguments,
            device,
            params={},
            allows_tf32=self.library.allows_tf32(),
            first=self._first_plans.get(_without_sizes(region)),
        )
        built.lowered, built.fresh = lowered, plan
        built.plan = reusing(pieces.chosen(plan), region.donated)
        return builds.start(built.plan)

    def _link(self, region: Region, built: Built, started: list[Future[Path]]) -> None:
        assert built.plan is not None
        for each in started:
            each.result()
        built.run = link(built.plan, pieces.library_for(built.plan, self.library.gpu), list)
        outputs = zip(region.outputs, built.plan.fusion.outputs, strict=False)
        built.strides = [var.strides if var.is_padded else own.strides for var, own in outputs]
        for wanted in built.plan.awaited:
            background.start(wanted)

    def _guarded(
        self, region: Region, built: Built, step: Callable[..., Array], *arguments: object
    ) -> Array:
        try:
            return step(region, built, *arguments)
        except Exception as error:  # a fault of ours too, which should not stop a user's model
            cause = f"{type(error).__name__}: {error}"
            script = _save_script(region)
            if self._strict:
                raise BuildError(f"a fusion failed to build ({script}): {cause}") from error
        first_line = cause.partition("\n")[0]
        if first_line not in _warned:
            _warned.add(first_line)
            warnings.warn(
                f"fusetune could not build a fusion, so PyTorch runs it ({script}): {first_line}",
                stacklevel=1,
            )
        scope = {"torch": torch, "ops": torch.ops}
        exec(function_text(region), scope)
        built.run, built.strides = scope["region"], [None] * len(region.outputs)
        built.lowered, built.plan, built.failure = None, None, f"{first_line} ({script})"
        return None


def _without_sizes(region: Region) -> object:
    dtypes = (each.eager and each.eager.dtype for each in region.inputs)
    return *(call.op for call in region.calls), *dtypes


def _save_script(region: Region) -> str:
    """Where it is, in words."""
    text = script_text(region).encode()
    path = cache_directory() / "failures" / f"{hashlib.sha256(text).hexdigest()[:16]}.py"
    try:
        write_atomically(path, text)
    except OSError as error:
        return f"a script to reproduce it could not be written: {error.strerror}"
    return f"{path} reproduces it"
