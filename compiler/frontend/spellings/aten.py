"""Follows one of PyTorch's calls to its ATen ops, and lowers each by the backend's table.

The call runs on fake tensors, so PyTorch itself checks its arguments and gives each result's shape
and dtype. A size that varies is a symbolic int there, and what PyTorch assumes of it becomes a
guard of ours.
"""

from __future__ import annotations

import functools
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from compiler.errors import FusionError, ProgramError
from compiler.frontend.spellings.aten_extras import DECOMPOSITIONS, FORMULAS, ROOTS
from compiler.frontend.spellings.symbolic import Symbolic
from compiler.frontend.spellings.unsupported import unsupported
from compiler.frontend.torch_backend.decompositions import decompositions
from compiler.frontend.torch_backend.dispatch import COMPOSITE
from compiler.frontend.torch_backend.records import fitted, lowered
from compiler.frontend.torch_backend.table import TABLE, why_not_lowered
from compiler.frontend.traced import Traced, ops, writes
from compiler.frontend.traced.shapes import sizes
from compiler.frontend.traced.stand_in import current_trace
from compiler.frontend.varying import Varying, varying
from compiler.ir.dtypes import DataType
from compiler.ir.graph import Tensor
from compiler.ir.model import stored_tensor
from compiler.ir.strides import dense_strides
from compiler.nested import Nested, leaves, map_leaves
from compiler.runtime.arrays import PyTorch, as_dtype

aten = torch.ops.aten

_SYMBOLIC = torch.SymInt | torch.SymFloat


class _NotLoweredError(Exception):
    """An op that neither the table nor any decomposition has. It may say why."""


class Lowering(TorchDispatchMode):  # type: ignore[misc]
    """Lowers the calls of one trace."""

    def __init__(self, library: PyTorch) -> None:
        super().__init__()
        self._device: Any = library.device
        self._symbolic = Symbolic()
        self._fakes = FakeTensorMode(
            shape_env=self._symbolic.environment,
            allow_non_fake_inputs=True,
            allow_fallback_kernels=False,
        )
        self._known: dict[int, tuple[torch.Tensor, Traced]] = {}  # by the fake's identity
        self._open: list[object] = []  # the ops that are being decomposed

    def call(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        name = torch.overrides.resolve_name(function) or function.__name__
        # Python's functions test a number's type, so only a built-in one gets a symbolic float.
        fake = functools.partial(self._faked, keeps_floats=not hasattr(function, "__code__"))
        try:
            with self._fakes, _quietly():
                args, kwargs = map_leaves([args, kwargs], Traced | Varying | DataType, fake)
                with self:
                    found = function(*args, **kwargs)
            return self._for_the_user(found)
        except _NotLoweredError as error:
            names = (str(op).split(".")[1] for op in (*TABLE, *decompositions()))
            raise unsupported(
                name, (n for n in names if n[0] != "_" and "backward" not in n), *error.args
            ) from None
        except RuntimeError as error:
            if isinstance(error, FusionError):
                raise
            raise ProgramError(f"{name}: {error}") from error
        finally:
            self._symbolic.adopt_guards()

    def __torch_dispatch__(self, op: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op is aten._local_scalar_dense.default:
            return self._stand_in(args[0])._value().item()
        if not any("Tensor" in str(each.type) for each in op._schema.returns):
            if torch.Tag.data_dependent_output in op.tags:
                raise _NotLoweredError(f"it runs {op}, which needs its operands' values")
            return op(*args, **kwargs)
        if kwargs.pop("generator", None) is not None:
            raise _NotLoweredError("it takes no generator, and draws from PyTorch's default one")
        if op._schema.is_mutable:
            return self._in_place(op, args, kwargs)
        if kwargs.get("device") is not None:
            kwargs = self._on_our_device(op, kwargs)
        given = map_leaves([[*args], dict(kwargs)], torch.Tensor | _SYMBOLIC, self._operand)
        reason = None
        if op in FORMULAS or (op in TABLE and not (reason := self._why_not(op, given))):
            return self._lowered(op, given, op(*args, **kwargs))
        found = self._decomposed(op, args, kwargs)
        if found is NotImplemented:
            raise _NotLoweredError(f"it runs {op}, and {reason}" if reason else f"it runs {op}")
        if op.overloadpacket in ROOTS:  # whose gradient at 0 is 0, unlike that of their last sqrt
            root = found if isinstance(found, torch.Tensor) else found[0]
            self._known[id(root)] = (
                root,
                ops.where(self._stand_in(root) == 0, 0.0, self._stand_in(root)),
            )
        return found

    def _decomposed(self, op: Any, args: Any, kwargs: Any) -> Any:
        """The first decomposition that applies: ours, the backend's, and then PyTorch's own."""
        is_composite = torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), COMPOSITE)
        ways = [DECOMPOSITIONS.get(op), decompositions().get(op)]
        ways += [functools.partial(op._op_dk, COMPOSITE)] if is_composite else []
        ways += [decomposition_table.get(op), getattr(op, "impl_aten", None)]
        key = (
            op,
            repr([each.shape if isinstance(each, torch.Tensor) else each for each in args]),
            repr(kwargs),
        )
        if key in self._open:
            return NotImplemented
        self._open.append(key)
        try:
            with self:
                results = (way(*args, **kwargs) for way in ways if way)
                return next(
                    (each for each in results if each is not NotImplemented), NotImplemented
                )
        finally:
            self._open.pop()

    def _lowered(self, op: Any, given: Nested, results: Nested) -> Nested:
        fakes = [*results] if isinstance(results, Sequence) else [results]
        likes: list[Any] = [each if each is None else self._like(each) for each in fakes]
        if op in FORMULAS:
            found: Sequence[Traced | None] = [fitted(FORMULAS[op](*given[0], **given[1]), likes[0])]
        else:
            found = lowered(op, given[0], given[1], likes, isinstance(results, Sequence))
        is_view = any(each.alias_info for each in op._schema.returns)
        operands = leaves(given, Traced)
        for fake, result in zip(fakes, found, strict=False):
            if result is not None:
                own = result if is_view else _with_its_own_memory(result, operands)
                self._known[id(fake)] = fake, own
        return results

    def _in_place(self, op: Any, args: Any, kwargs: Any) -> Any:
        """An op such as `add_`, as its functional twin and a write."""
        name = op.overloadpacket.__name__.removesuffix("_").replace("__i", "__")
        packets = (getattr(aten, each, None) for each in (f"{name}_functional", name, f"{name}_"))
        twins = (getattr(p, each) for p in packets if p is not None for each in p.overloads())
        alike = (e for e in twins if not e._schema.is_mutable and _parameters(e) == _parameters(op))
        if (twin := next(alike, None)) is None or len(twin._schema.returns) > 1:
            raise _NotLoweredError(f"it runs {op}, which writes to its operands")
        defaults = (e.default_value for e in op._schema.arguments[len(args) :] if not e.kwarg_only)
        with self:
            result = self._stand_in(twin(*args, *defaults, **kwargs))
        if torch.Tag.inplace_view in op.tags:  # as PyTorch's own functions do to what they made
            self._known[id(args[0])] = op(*args, **kwargs), result
        else:
            writes.store(self._stand_in(args[0]), result, op.overloadpacket.__name__)
        return args[0]

    def _on_our_device(self, op: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
        """A tensor that the function makes is on the call's device, wherever it was asked for."""
        if op is aten._to_copy.default and kwargs["device"].type != self._device.type:
            raise _NotLoweredError("it moves a tensor to another device")
        return kwargs | {"device": self._device}

    def _why_not(self, op: Any, given: Nested) -> str | None:
        def stored(x: Traced) -> object:
            return stored_tensor(x.dtype, sizes(x), dense_strides(sizes(x))) if x._is_tensor else x

        return why_not_lowered(op, *map_leaves(given, Traced, stored))

    def _faked(self, each: Any, keeps_floats: bool) -> Any:
        if isinstance(each, DataType):
            return getattr(torch, each.value)
        if not (isinstance(each, Traced) and each._is_tensor):
            return self._symbolic.number(each, keeps_floats)
        own = each._sized()
        shape, dtype = list(map(self._symbolic.size, sizes(own))), getattr(torch, own.dtype.value)
        fake = torch.empty(shape, dtype=dtype, device=self._device)
        self._known[id(fake)] = fake, own
        return fake

    def _operand(self, each: Any) -> Any:
        return self._stand_in(each) if isinstance(each, torch.Tensor) else self._symbolic.ours(each)

    def _stand_in(self, tensor: torch.Tensor) -> Traced:
        if id(tensor) not in self._known:  # a constant that one of PyTorch's own functions made
            real = tensor.constant if isinstance(tensor, FakeTensor) else tensor
            if real is None:
                raise _NotLoweredError
            with torch.utils._python_dispatch._disable_current_modes():
                values = PyTorch(None).download(real)
            self._known[id(tensor)] = tensor, ops._result(current_trace().constant(values))
        return self._known[id(tensor)][1]

    def _like(self, fake: torch.Tensor) -> Tensor:
        shape = [n if (n := self._symbolic.ours(each)) >= 2 else int(n) for each in fake.shape]
        return stored_tensor(as_dtype(fake.dtype), shape, dense_strides(shape))

    def _for_the_user(self, found: Nested) -> Nested:
        found = tuple(found) if isinstance(found, torch.Size) else found
        found = tree_map_only(torch.SymInt, lambda n: varying(self._symbolic.ours(n)), found)
        return tree_map_only(torch.Tensor, self._stand_in, found)


def _parameters(op: Any) -> list[tuple[str, str]]:
    return [(each.name, str(each.type)) for each in op._schema.arguments]


def _with_its_own_memory(result: Traced, operands: Sequence[Traced]) -> Traced:
    """The result of an op that is no view, though its formula may have given one, or an operand."""
    is_shared = any(writes.owner(result) is writes.owner(each) for each in operands)
    return ops.set(result) if is_shared else Traced(result._operand)


@contextmanager
def _quietly() -> Iterator[None]:
    """Keeps fake tensors from logging each error that they also raise."""
    log = logging.getLogger("torch._subclasses.fake_tensor")
    before, log.disabled = log.disabled, True
    try:
        yield
    finally:
        log.disabled = before
