"""Takes ATen's convolutions apart, into what our kernels compute and what stays cuDNN's.

A bias is added by the next kernel, and its gradient is a sum like any other. A dense convolution is
a matmul. So is a transposed one of stride 1, and the input's gradient of either.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from compiler.frontend.torch_backend import patch_embeddings
from compiler.frontend.torch_backend.calls import FxCall, ModelBuilder
from compiler.frontend.torch_backend.table import why_unfit
from compiler.ir.dtypes import DataType
from compiler.ir.graph import Operation, Tensor, Value
from compiler.ir.model import Foreign, stored_tensor, strides_in_eager
from compiler.ir.ops.convolutions import Slide
from compiler.ir.sizes import equal, is_size
from compiler.ir.strides import dense_strides
from compiler.ir.symbols import symbols_of
from compiler.nested import Nested

aten = torch.ops.aten

_DTYPES = (DataType.BFloat16, DataType.Half, DataType.Float)


@dataclass(frozen=True)
class _Dense:
    """A convolution in one group, with no bias."""

    images: Tensor
    filters: Tensor
    slides: tuple[Slide, ...]
    is_transposed: bool

    @staticmethod
    def of(images: Value, filters: Value, settings: Sequence[Nested]) -> _Dense | None:
        """From ATen's arguments after the bias, or None if no kernel of ours could take them."""
        *amounts, is_transposed, _, groups = settings
        if not (isinstance(images, Tensor) and isinstance(filters, Tensor)):
            return None
        numbers = [groups, *(n for each in amounts for n in each), *filters.shape[2:]]
        if not all(map(is_size, numbers)) or symbols_of(*numbers) or groups != 1:
            return None
        if why_unfit(images) or why_unfit(filters) or images.dtype not in _DTYPES:
            return None
        rank = images.rank - 2
        axes = zip(*([*map(int, each)] * (rank // len(each)) for each in amounts), strict=True)
        return _Dense(images, filters, tuple(Slide(*each) for each in axes), is_transposed)

    def plain_slides(self) -> list[Slide]:
        """The slides that it has, once a transposed one's filters are flipped."""
        if not self.is_transposed:
            return list(self.slides)
        pairs = zip(self.slides, self.filters.shape[2:], strict=True)
        return [replace(s, padding=s.dilation * (int(n) - 1) - s.padding) for s, n in pairs]

    def gives(self, result: Value) -> bool:
        """Whether it can be a plain convolution, and then has the sizes of `result`."""
        slides = self.plain_slides()
        if not isinstance(result, Tensor) or why_unfit(result):
            return False
        if self.is_transposed and any(each.stride > 1 or each.padding < 0 for each in slides):
            return False
        counts = map(Slide.count, slides, self.images.shape[2:], self.filters.shape[2:])
        return all(map(equal, counts, result.shape[2:]))

    def add(self, builder: ModelBuilder, result: Value) -> None:
        filters = _flipped(builder, self.filters) if self.is_transposed else self.filters
        slides = self.plain_slides()
        amounts = ([getattr(s, name) for s in slides] for name in ("stride", "padding", "dilation"))
        op = getattr(aten, f"conv{len(slides)}d").default
        builder.add(FxCall(op, (self.images, filters, None, *amounts)), [result])


def without_bias(x: torch.Tensor, weight: torch.Tensor, bias: Nested, *settings: Nested) -> Nested:
    """The decomposition of `convolution`. A backward pass may then add the bias again."""
    if bias is None and patch_embeddings.cuts_patches(x, weight, settings):
        return patch_embeddings.embedded(x, weight, settings)
    if bias is None or not x.is_floating_point():
        return NotImplemented
    return aten.convolution(x, weight, None, *settings) + bias.reshape(-1, *[1] * (x.ndim - 2))


def without_bias_gradient(grad: torch.Tensor, *arguments: Nested) -> Nested:
    """The decomposition of `convolution_backward`."""
    *others, wanted = arguments
    if not wanted[2] and patch_embeddings.cuts_patches(others[0], others[1], others[3:]):
        return *patch_embeddings.gradients(grad, *arguments), None
    if not wanted[2] or not grad.is_floating_point():
        return NotImplemented
    of_bias, rest = grad.sum([0, *range(2, grad.ndim)]), (None, None)
    if any(wanted[:2]):
        rest = aten.convolution_backward(grad, *others, [*wanted[:2], False])[:2]
    return *rest, of_bias


def add_convolution(builder: ModelBuilder, op: Operation) -> None:
    """Adds a convolution that would be PyTorch's as a matmul, if it is one."""
    images, filters, bias, *settings = FxCall.of(op).args
    dense = _Dense.of(images, filters, settings) if bias is None else None
    if dense and dense.gives(op.output):
        dense.add(builder, op.output)
    else:
        builder.keep(op)


def add_gradients(builder: ModelBuilder, op: Operation) -> None:
    """Adds a convolution's gradients, of which the input's is a matmul where it can be."""
    call, (of_input, *others) = FxCall.of(op), op.outputs
    grad, _, filters, _, *settings, wanted = call.args
    forward = _Dense.of(grad, filters, settings) if wanted[0] else None
    backward = forward and replace(forward, is_transposed=not forward.is_transposed)
    if not (backward and backward.gives(of_input)):
        builder.keep(op)
        return
    if any(wanted[1:]):
        rest = replace(call, args=(*call.args[:-1], [False, *wanted[1:]]))
        builder.add(rest, [Foreign(), *others], "it is a weight's gradient")
    backward.add(builder, of_input)


def _flipped(builder: ModelBuilder, filters: Tensor) -> Tensor:
    """A transposed convolution's filters, as those of the plain one that is equal to it."""
    order = (1, 0, *range(2, filters.rank))
    shape, strides = ([own[n] for n in order] for own in (filters.shape, strides_in_eager(filters)))
    view = stored_tensor(filters.dtype, shape, strides, offset=filters.layout.offset)
    builder.add(FxCall(aten.transpose.int, (filters, 0, 1), is_added=True), [view])
    if not (taps := [n for n in order[2:] if shape[n] > 1]):
        return view
    flipped = stored_tensor(filters.dtype, shape, dense_strides(shape))
    builder.add(FxCall(aten.flip.default, (view, taps), is_added=True), [flipped])
    return flipped
