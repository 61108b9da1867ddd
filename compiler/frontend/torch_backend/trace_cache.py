"""Keeps AOTAutograd's result for each of Dynamo's graphs on disk, so that it is traced only once.

The result is AOTAutograd's own record, from which it can wrap our compiled graphs again. It is kept
under our key, in our folder, with the guards on sizes that its tracing added.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from unittest import mock

import sympy
import torch
from torch import fx
from torch._dynamo.aot_compile_types import SerializableCallable
from torch._dynamo.exc import TensorifyScalarRestartAnalysis
from torch._dynamo.symbolic_convert import TensorifyState
from torch._functorch import config
from torch._functorch._aot_autograd import autograd_cache
from torch._guards import TracingContext
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from compiler.errors import FusionError
from compiler.frontend.torch_backend.trace_keys import held_tensors, trace_key
from compiler.nested import Nested
from compiler.runtime.disk import entries, keys
from compiler.runtime.disk.pickling import UncacheableError, dumps
from compiler.runtime.plan_cache import without_collections

Compiled = Callable[..., object]
_RECORDED = "fusetune"  # the key under which AOTAutograd hands a record over


@dataclass(frozen=True)
class _Label:
    guards: tuple[sympy.Basic, ...]  # that tracing added to Dynamo's
    entry: str


@dataclass(frozen=True)
class _Restart:
    """The outcome of a trace that has Dynamo start again, with these floats as constants."""

    floats: frozenset[str]


class _BackwardModule:
    """A record's backward graph as FX pickles it, which only compiled autograd ever reads."""

    def __init__(self, serialized: Nested) -> None:
        self._pickled = dumps(serialized, is_plain=True)

    def deserialize(self) -> fx.GraphModule:
        return pickle.loads(self._pickled).deserialize()


def is_allowed() -> bool:
    return entries.is_allowed() and not torch.compiler.config.force_disable_caches


def traced_once(
    module: fx.GraphModule, inputs: Sequence[object], options: object, trace: Callable[[], Compiled]
) -> tuple[Compiled, str | None]:
    """What `trace` gives, or gave in an earlier process, with any reason why it is not kept.

    `options` has what else `trace` depends on.
    """
    if config.force_autograd_cache:  # which is how `aot_compile` asks for a result that it can save
        with _recording() as records:
            return _AheadOfTime(trace(), *records), None
    if not is_allowed():
        return trace(), None
    try:
        shapes = _shapes()
        with without_collections():
            index = entries.Index[_Label](trace_key(module, inputs, shapes, options))
            if record := _found(index, shapes):
                return _wrapped(record, [*held_tensors(module).values()]), None
    except UncacheableError as error:
        return trace(), str(error)
    return _traced_into(index, shapes, trace)


def _shapes() -> ShapeEnv:
    context = TracingContext.try_get()
    if context is None or context.fake_mode is None or context.fake_mode.shape_env is None:
        raise UncacheableError("it does not come from Dynamo")
    if context.fakify_first_call:
        raise UncacheableError("DistributedDataParallel has split it")
    return context.fake_mode.shape_env


def _found(index: entries.Index[_Label], shapes: ShapeEnv) -> Nested:
    """Any kept record that suits this call's sizes. This gives Dynamo the record's guards."""
    for label in index.labels():
        holds = (each.xreplace(shapes.backed_var_to_val) == sympy.true for each in label.guards)
        if all(holds) and (record := entries.load(label.entry)):
            if isinstance(record, _Restart):
                TensorifyState.force_specializations.update(record.floats)
                raise TensorifyScalarRestartAnalysis
            for guard in label.guards:
                shapes.evaluate_expr(guard)
            return record
    return None


def _traced_into(
    index: entries.Index[_Label], shapes: ShapeEnv, trace: Callable[[], Compiled]
) -> tuple[Compiled, str | None]:
    earlier, ranges = len(shapes.guards), dict(shapes.var_to_range)
    on_aliasing = TracingContext.get().guards_context.aotautograd_guards
    earlier_on_aliasing = len(on_aliasing)

    def keep(record: object) -> None:
        added = (each.expr for each in shapes.guards[earlier:])
        guards = tuple(dict.fromkeys((*added, *_narrowed(ranges, shapes))))
        index.add(_Label(guards, entries.save(record)), replaces=lambda old: old.guards == guards)

    try:
        with _recording() as records:
            compiled = trace()
    except TensorifyScalarRestartAnalysis:
        keep(_Restart(frozenset(TensorifyState.force_specializations)))
        raise
    try:
        if len(on_aliasing) > earlier_on_aliasing:
            raise UncacheableError("it writes to an input that shares memory with another")
        keep(_complete(*records))
    except UncacheableError as error:
        return compiled, str(error)
    return compiled, None


def _narrowed(ranges: dict[sympy.Symbol, Nested], shapes: ShapeEnv) -> Iterator[sympy.Basic]:
    """Guards for the bounds that tracing has put on symbols, which had these `ranges` before."""
    for symbol in (each for each in ranges if each in shapes.backed_var_to_val):
        before, after = ranges[symbol], shapes.var_to_range[symbol]
        if after.lower != before.lower:
            yield sympy.Ge(symbol, after.lower)
        if after.upper != before.upper:
            yield sympy.Le(symbol, after.upper)


@contextmanager
def _recording() -> Iterator[list[Nested]]:
    """Collects the record of a trace within this block, which AOTAutograd would save in its cache.

    That cache offers no other way to choose its key and its folder. Dynamo's lock keeps other
    threads from compiling meanwhile.
    """
    records: list[Nested] = []

    def save(key: str, record: Nested, remote: bool) -> None:
        if key == _RECORDED:  # and not a backward pass that Inductor compiles in another thread
            records.append(record)

    settings = {
        "enable_autograd_cache": True,
        "enable_remote_autograd_cache": False,
        "force_autograd_cache": True,
        "bundled_autograd_cache": True,  # so that the record holds the compiled graphs themselves
        "force_non_lazy_backward_lowering": True,  # so that it is complete at once
    }
    with (
        config.patch(settings),
        mock.patch.multiple(autograd_cache, autograd_cache_key=lambda *_: (_RECORDED, [])),
        mock.patch.multiple(
            autograd_cache.AOTAutogradCache,
            _lookup=lambda *_: None,
            generate_guards_expression=lambda _: None,
            save=save,
        ),
    ):
        yield records


def _complete(record: Nested = None) -> Nested:
    """A record without its listings. Raises `UncacheableError` unless it can be wrapped again."""
    if record is None:
        raise UncacheableError("AOTAutograd made no record of it")
    if record.runtime_metadata.tokens:
        raise UncacheableError("it has an op with side effects")
    listings = (f"aot_{each}_graph_str" for each in ("joint", "forward", "backward"))
    backward = record.serialized_bw_module and _BackwardModule(record.serialized_bw_module)
    return replace(record, serialized_bw_module=backward, **dict.fromkeys(listings))


def _wrapped(record: Nested, held: Sequence[torch.Tensor] = ()) -> Compiled:
    """A record's graphs, with AOTAutograd's code around them for gradients, writes and views."""
    boxed = record.wrap_post_compile([], record.sanitized_aot_config, {})
    compiled: Compiled = torch._dynamo.disable(lambda *inputs: boxed([*held, *inputs]))
    return compiled


class _AheadOfTime(SerializableCallable):  # type: ignore[misc]
    """A compiled graph that `aot_compile` can save. The file holds its trace, and no plans."""

    def __init__(self, compiled: Compiled, record: Nested = None) -> None:
        self._compiled, self._record = compiled, record

    def __call__(self, *inputs: object) -> object:
        return self._compiled(*inputs)

    @classmethod
    def serialize_compile_artifacts(cls, compiled: _AheadOfTime) -> bytes:
        try:
            if (record := _complete(compiled._record)).sanitized_aot_config.num_params_buffers:
                raise UncacheableError("its graph holds tensors of its own")
            return pickle.dumps((keys.SOURCE, dumps(record)))
        except UncacheableError as error:
            raise FusionError(f"this function cannot be saved, because {error}") from None

    @classmethod
    def deserialize_compile_artifacts(cls, content: bytes) -> _AheadOfTime:
        source, record = pickle.loads(content)
        if source != keys.SOURCE:
            raise FusionError("another build of fusetune saved this function: compile it again")
        return cls(_wrapped(pickle.loads(record)), pickle.loads(record))
