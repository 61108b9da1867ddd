"""Takes the calls of PyTorch's functions and methods while a fused function is traced.

Every tensor that the function makes is a stand-in, so a real one comes from outside it.
"""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import TYPE_CHECKING, Any, NoReturn

from compiler.errors import InputError, ProgramError
from compiler.frontend.spellings import modules
from compiler.frontend.spellings.unsupported import unsupported
from compiler.frontend.traced import Traced, ops, writes
from compiler.frontend.traced.stand_in import current_trace
from compiler.frontend.varying import Varying, as_number
from compiler.ir.dtypes import DataType
from compiler.ir.graph import Fusion
from compiler.lazy import cached_property
from compiler.nested import leaves, map_leaves
from compiler.passes.autodiff import tracked_values
from compiler.runtime.arrays import PyTorch

if TYPE_CHECKING:
    from compiler.frontend.spellings.aten import Lowering

# The functions that are ops of the graph though they take no tensor. Any other gives a constant.
_MAKERS = re.compile(r"zeros|ones|empty|full|arange|eye|rand.*|normal")
_ABOUT_MEMORY_OR_AUTOGRAD = re.compile(
    r"as_strided.*|stride|storage.*|untyped_storage|data_ptr|set_|resize.*|numpy|backward|grad(_.*)?"
    r"|register_.*|requires_grad_|retain.*|detach_|(un)?squeeze_|t_|transpose_|swap.*_"
)


def _attention(
    query: Traced,
    key: Traced,
    value: Traced,
    attn_mask: Traced | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Traced:
    return ops.attention(query, key, value, attn_mask, dropout_p, is_causal, scale)


def _convolution(
    input: Traced,
    weight: Traced,
    bias: Traced | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Traced:
    axes = weight.ndim - 2
    if padding == "same":
        spacings = [*dilation] if isinstance(dilation, Sequence) else [dilation] * axes
        reaches = [d * (int(n) - 1) for d, n in zip(spacings, weight.shape[2:], strict=True)]
        padding = [reach // 2 for reach in reaches]
        if any(reach % 2 for reach in reaches):
            input = ops.pad(input, [width for reach in reaches[::-1] for width in (0, reach % 2)])
    return ops._conv(
        axes, input, weight, bias, stride, 0 if padding == "valid" else padding, dilation, groups
    )


# The functions that PyTorch would take apart, where `ops` has them whole.
_WHOLE: dict[str, Callable[..., Any]] = {
    "matmul": lambda input, other: ops.matmul(input, other),
    "linear": lambda input, weight, bias=None: ops.linear(input, weight, bias),
    "einsum": ops.einsum,
    "scaled_dot_product_attention": _attention,
    **dict.fromkeys(("conv1d", "conv2d", "conv3d"), _convolution),
    "detach": lambda input: ops.detach(input),
    "item": lambda x: x._value().item(),
    "tolist": lambda x: x._value().tolist(),
    "size": lambda x, dim=None: x.shape if dim is None else x.shape[dim],
    "dim": lambda x: x.ndim,
    "numel": lambda x: math.prod(x.shape),
    "is_tensor": lambda x: x._is_tensor,
}


class TorchCalls:
    """The `Spellings` of PyTorch."""

    def __init__(self, library: PyTorch) -> None:
        self._library, self._torch = library, library.module

    @contextmanager
    def active(self) -> Iterator[None]:
        torch = self._torch
        own = [torch, torch.nn.functional, torch.linalg, torch.special]
        with self.untraced(), modules.intercepting(own), _mode(torch)():
            yield

    @contextmanager
    def untraced(self) -> Iterator[None]:
        """Hides a block from the tracer or the transform that the function may be called under."""
        torch, core = self._torch, self._torch._C
        modes = [core._pop_torch_function_stack() for _ in range(core._len_torch_function_stack())]
        try:
            with (
                torch.utils._python_dispatch._disable_current_modes(),
                torch._functorch.pyfunctorch.temporarily_clear_interpreter_stack(),
            ):
                yield
        finally:
            for mode in reversed(modes):
                core._push_on_torch_function_stack(mode)

    def values_of(self, real: Any) -> NoReturn:
        raise InputError(
            f"an op got a {type(real).__name__} from outside its fused function: pass every array "
            "as an argument, or fuse a method of the module that holds it"
        )

    def attribute(self, x: Traced, name: str) -> object:
        if name in ("device", "is_cuda", "is_cpu"):
            is_gpu = self._library.gpu is not None
            return self._library.device if name == "device" else is_gpu is (name == "is_cuda")
        if name == "data":
            return ops.detach(x)
        if name == "requires_grad":
            trace, value = current_trace(), x._operand.value
            tracked = [trace.inputs[place] for place in trace.call.tracked]
            return value in tracked_values(Fusion([], [value]), tracked)  # type: ignore[list-item]
        if callable(own := getattr(self._torch.Tensor, name)):
            return lambda *args, **kwargs: self.call(own, (x, *args), kwargs)

        def read(tensor: Any) -> Any:
            return getattr(tensor, name)

        read.__name__ = name
        return self.call(read, [x], {})

    def call(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        torch, name = self._torch, getattr(function, "__name__", "")
        given: Any = [[*args], {key: each for key, each in kwargs.items() if key != "out"}]
        with torch._C.DisableTorchFunction():
            if kwargs.get("out") is not None:
                return _stored(kwargs["out"], self.call(function, *given), name)
            stand_ins = [each for each in leaves(given, Traced) if each._is_tensor]
            reals = [each for each in leaves(given, torch.Tensor) if not isinstance(each, Traced)]
            if not stand_ins and (reals or not _MAKERS.fullmatch(name)):
                return self._really(function, given, lifts=not reals)
            if reals:
                self.values_of(reals[0])
            if _ABOUT_MEMORY_OR_AUTOGRAD.fullmatch(name):
                raise unsupported(f"Tensor.{name}", ())
            if name in _WHOLE:
                return _WHOLE[name](*given[0], **given[1])
            try:
                return self._lowering.call(function, *given)
            except ProgramError:
                is_pure = not name.endswith("_") and "rand" not in name
                if (
                    is_pure
                    and stand_ins
                    and all(
                        current_trace().value_of(e._operand.rounded) is not None for e in stand_ins
                    )
                ):
                    return self._really(function, given, lifts=True)
                raise

    @cached_property
    def _lowering(self) -> Lowering:
        from compiler.frontend.spellings.aten import Lowering  # which takes a second or two

        return Lowering(self._library)

    def _really(self, function: Any, given: Any, lifts: bool) -> Any:
        """Calls a function on real values. With `lifts`, its tensors become constants."""

        def real(each: Any) -> Any:
            if isinstance(each, DataType):
                return getattr(self._torch, each.value)
            if isinstance(each, Varying):
                return as_number(each)
            return (
                self._library.upload(each._value().copy())
                if each._is_tensor
                else each._value().item()
            )

        args, kwargs = map_leaves(given, Traced | Varying | DataType, real)
        found = function(*args, **kwargs)
        return (
            self._torch.utils._pytree.tree_map_only(self._torch.Tensor, self._lifted, found)
            if lifts
            else found
        )

    def _lifted(self, tensor: Any) -> Traced:
        return ops._result(current_trace().constant(self._library.download(tensor)))


def _stored(out: Any, result: Any, name: str) -> Any:
    """Does what `out=` does, for one result or for several."""
    if isinstance(out, Sequence):
        return tuple(_stored(*pair, name) for pair in zip(out, result, strict=True))
    if not isinstance(out, Traced):
        raise InputError(f"{name}'s out is from outside its fused function: pass it as an argument")
    return writes.store(out, result, f"{name} with out=")


@functools.cache
def _mode(torch: ModuleType) -> type:
    """The mode that shows a trace all of PyTorch's calls, however they were imported."""

    class Spelled(torch.overrides.TorchFunctionMode):  # type: ignore[misc, name-defined]
        def __torch_function__(
            self, function: Any, types: object, args: Any = (), kwargs: Any = None
        ) -> Any:
            return current_trace().spellings.call(function, args, kwargs or {})

    return Spelled
