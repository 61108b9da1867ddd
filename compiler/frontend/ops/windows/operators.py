"""The pools, `interpolate` and the convolutions of both frontends, with PyTorch's arguments."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from compiler.errors import ArgumentTypeError, DTypeError, ProgramError, ShapeError
from compiler.frontend.ops import lengths as n
from compiler.frontend.ops.contraction import ContractionOps
from compiler.frontend.ops.creation import CreationOps
from compiler.frontend.ops.elementwise import Handle
from compiler.frontend.ops.movement import Size
from compiler.frontend.ops.promotion import require_order
from compiler.frontend.ops.windows import depthwise, pools
from compiler.frontend.ops.windows.bands import tapped
from compiler.frontend.ops.windows.resampling import Resampling, resampled
from compiler.ir.dtypes import DataType
from compiler.ir.graph import Amount, Scalar, Tensor
from compiler.ir.operations import apply_to_tensors, cast_tensor, compute, constant
from compiler.ir.sizes import equal, is_size

Ints: TypeAlias = int | Sequence[int]
_MODES = {
    "nearest": None,
    "nearest-exact": None,
    "linear": 1,
    "bilinear": 2,
    "trilinear": 3,
    "bicubic": 2,
}


def each_axis(role: str, given: Ints, axes: int, least: int = 1) -> list[int]:
    """A setting for each axis of a window, from one for all or a list."""
    values = list(given) if isinstance(given, Sequence) else [given]
    if len(values) not in (1, axes) or not all(hasattr(each, "__index__") for each in values):
        raise ArgumentTypeError(f"{role} must be an int or {axes} of them, not {given!r}")
    if any(each < least for each in values):
        raise ProgramError(f"{role} must be at least {least}, not {given!r}")
    return list(map(int, values * (axes // len(values))))


def sliding(
    sizes: Sequence[Amount],
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> list[pools.Sliding]:
    """A pool's windows along axes of these sizes."""
    count, stride = len(sizes), kernel_size if stride in (None, [], ()) else stride
    assert stride is not None
    settings = (
        each_axis("kernel_size", kernel_size, count),
        each_axis("stride", stride, count),
        each_axis("padding", padding, count, least=0),
        each_axis("dilation", dilation, count),
    )
    axes = [
        pools.Sliding(*own, ceil_mode, count_include_pad)
        for own in zip(sizes, *settings, strict=True)
    ]
    for axis in axes:
        if 2 * axis.padding > axis.span:
            raise ProgramError(f"a pool's padding of {axis.padding} is over half of its window")
        _require_results(axis.count, axis.size)
    return axes


def _require_results(count: Amount, size: Amount) -> None:
    if is_size(count) and count < 1:
        raise ShapeError(f"an axis of size {size} is too short for its window")


def _of_rank(method: Callable[..., Any], axes: int) -> Callable[..., Any]:
    """The op for images with so many axes, such as `max_pool2d`."""
    return lambda self, *args, **kwargs: method(self, axes, *args, **kwargs)


class WindowOps(CreationOps[Handle], ContractionOps[Handle]):
    def _max_pool(
        self,
        axes: int,
        arg: Handle,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Ints = 0,
        dilation: Ints = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Handle | tuple[Handle, Handle]:
        sizes = self._image_sizes("max_pool", arg, axes)
        return self._peaks(
            arg, sliding(sizes, kernel_size, stride, padding, dilation, ceil_mode), return_indices
        )

    def _avg_pool(
        self,
        axes: int,
        arg: Handle,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Ints = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Handle:
        if divisor_override == 0:
            raise ProgramError("avg_pool's divisor_override cannot be 0")
        sizes = self._image_sizes("avg_pool", arg, axes)
        windows = sliding(sizes, kernel_size, stride, padding, 1, ceil_mode, count_include_pad)
        x, dtype = self._real_floats("avg_pool", arg)
        return self._result(pools.average_pool(x, windows, dtype, divisor_override))

    def _adaptive_max_pool(
        self, axes: int, arg: Handle, output_size: object, return_indices: bool = False
    ) -> Handle | tuple[Handle, Handle]:
        return self._peaks(arg, self._adaptive(arg, axes, output_size), return_indices)

    def _adaptive_avg_pool(self, axes: int, arg: Handle, output_size: object) -> Handle:
        windows, (x, dtype) = (
            self._adaptive(arg, axes, output_size),
            self._real_floats("avg_pool", arg),
        )
        return self._result(pools.average_pool(x, windows, dtype))

    def _conv(
        self,
        axes: int,
        x: Handle,
        weight: Handle,
        bias: Handle | None = None,
        stride: Ints = 1,
        padding: Ints = 0,
        dilation: Ints = 1,
        groups: int = 1,
    ) -> Handle:
        """A convolution. A depthwise one is a window, and a grouped one a matmul of patches."""
        x, weight, bias = (
            self._factor(x),
            self._factor(weight),
            None if bias is None else self._factor(bias),
        )
        sizes, given = (
            self._image_sizes("conv", x, axes),
            [x, weight, *([] if bias is None else [bias])],
        )
        if self._tensor("conv", x).rank == axes + 1:
            batch = self.broadcast(x, [True, *[False] * (axes + 1)])
            return self.squeeze(
                self._conv(axes, batch, weight, bias, stride, padding, dilation, groups), [0]
            )
        (image, dtype), (filters, _), *biases = (self._real_floats("conv", each) for each in given)
        if len({self._operand(each).dtype for each in given}) > 1:
            raise DTypeError(
                "conv needs one dtype for its input, its weight and its bias: cast them"
            )
        if filters.rank != image.rank or any(each.rank != 1 for each, _ in biases):
            raise ShapeError(
                f"conv{axes}d needs a weight with {axes + 2} axes, and any bias with one"
            )
        (groups,), width, count = (
            each_axis("groups", groups, 1),
            *(n.length_of(filters, k) for k in (1, 0)),
        )
        channels = n.length_of(image, 1)
        if (is_size(width) and is_size(channels) and not equal(channels, width * groups)) or (
            is_size(count) and not equal(count % groups, 0)
        ):
            raise ShapeError(
                f"a weight for {count} results of {width} channels each does not fit {channels} "
                f"channels in {groups} groups"
            )
        settings = (
            each_axis("stride", stride, axes),
            each_axis("padding", padding, axes, 0),
            each_axis("dilation", dilation, axes),
        )
        taps = [n.fixed(n.length_of(filters, 2 + k)) for k in range(axes)]
        slides = [depthwise.Filtering(*own) for own in zip(sizes, taps, *settings, strict=True)]
        for each in slides:
            _require_results(each.band().count, each.size)
        if width == 1 and groups > 1 and is_size(count):
            initial = biases[0][0] if biases else None
            return self._result(
                depthwise.convolved(image, filters, initial, slides, int(count // groups), dtype)
            )
        stored = [self._stored("conv", each) for each in (x, weight)]
        if groups == 1:
            amounts = [each for own in settings for each in own]
            result = self._result(apply_to_tensors("convolution", stored, dtype, (), amounts))
        else:
            patches = self._result(tapped(stored[0], [each.band() for each in slides], 0.0))
            result = self._grouped_matmul(patches, weight, groups)
        if bias is None:
            return result
        return self.cast(
            self.add(result, self.broadcast(bias, [True, False, *[True] * axes])), dtype
        )

    max_pool1d, max_pool2d, max_pool3d = (
        _of_rank(_max_pool, 1),
        _of_rank(_max_pool, 2),
        _of_rank(_max_pool, 3),
    )
    avg_pool1d, avg_pool2d, avg_pool3d = (
        _of_rank(_avg_pool, 1),
        _of_rank(_avg_pool, 2),
        _of_rank(_avg_pool, 3),
    )
    adaptive_max_pool1d, adaptive_avg_pool1d = (
        _of_rank(_adaptive_max_pool, 1),
        _of_rank(_adaptive_avg_pool, 1),
    )
    adaptive_max_pool2d, adaptive_avg_pool2d = (
        _of_rank(_adaptive_max_pool, 2),
        _of_rank(_adaptive_avg_pool, 2),
    )
    adaptive_max_pool3d, adaptive_avg_pool3d = (
        _of_rank(_adaptive_max_pool, 3),
        _of_rank(_adaptive_avg_pool, 3),
    )
    conv1d, conv2d, conv3d = _of_rank(_conv, 1), _of_rank(_conv, 2), _of_rank(_conv, 3)

    def interpolate(
        self,
        arg: Handle,
        size: Size[Handle] | Sequence[Size[Handle]] | None = None,
        scale_factor: float | Sequence[float] | None = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
    ) -> Handle:
        """Resamples all of an image's axes after its batch and its channels."""
        axes = self._tensor("interpolate", arg).rank - 2
        if mode not in _MODES:
            raise ProgramError(f"interpolate's mode is one of {[*_MODES]}, not {mode!r}")
        if not 1 <= axes <= 3 or _MODES[mode] not in (None, axes):
            raise ShapeError(
                f"interpolate's mode {mode!r} does not suit a tensor with {axes + 2} axes"
            )
        if (size is None) == (scale_factor is None):
            raise ProgramError("interpolate needs either a size or a scale_factor")
        if align_corners is not None and not _MODES[mode]:
            raise ProgramError("align_corners is only for the linear and cubic modes")
        sizes, factors = self._image_sizes("interpolate", arg, axes), _for_each(scale_factor, axes)
        if size is None:
            counts = list(map(_scaled, sizes, factors))
        else:
            counts = self._amounts(_for_each(size, axes))
        for count, length in zip(counts, sizes, strict=True):
            _require_results(count, length)
        x, dtype = self._stored("interpolate", arg), self._operand(arg).dtype
        x = self._real_floats("interpolate", arg)[0] if _MODES[mode] else x
        kind = mode.removeprefix("bi").removeprefix("tri")
        precision = x.dtype if _MODES[mode] else DataType.Float
        own = zip(sizes, counts, factors, strict=True)
        plans = [
            Resampling(a, b, kind, factor, bool(align_corners), precision) for a, b, factor in own
        ]
        return self._result(resampled(x, plans, dtype))

    def _grouped_matmul(self, patches: Handle, weight: Handle, groups: int) -> Handle:
        (batch, _, *others), (_, width, *taps) = self._sizes_of(patches), self._sizes_of(weight)
        places, letters = others[: len(taps)], ("xyz"[: len(taps)], "uvw"[: len(taps)])
        patches = self._move("reshape", patches, amounts=[batch, groups, width, *others])
        weight = self._move("reshape", weight, amounts=[groups, -1, width, *taps])
        equation = "ngc{0}{1},goc{1}->ngo{0}".format(*letters)
        return self._move(
            "reshape", self.einsum(equation, patches, weight), amounts=[batch, -1, *places]
        )

    def _peaks(
        self, arg: Handle, axes: Sequence[pools.Axis], with_positions: bool
    ) -> Handle | tuple[Handle, Handle]:
        stored, dtype = self._stored("max_pool", arg), self._operand(arg).dtype
        require_order("max_pool", dtype)
        peaks, taps = pools.max_pool(cast_tensor(stored, dtype.widened), axes, dtype)
        if not with_positions:
            return self._result(peaks)
        return self._result(peaks), self._result(pools.positions_of(taps, axes))

    def _adaptive(self, arg: Handle, axes: int, output_size: object) -> list[pools.Axis]:
        sizes = self._image_sizes("an adaptive pool", arg, axes)
        wanted = zip(sizes, _for_each(output_size, axes), strict=True)
        counts = [size if count is None else self._amount(count) for size, count in wanted]
        if any(is_size(each) and each < 1 for each in (*sizes, *counts)):
            raise ShapeError(
                "an adaptive pool needs at least one element, and one result, on each axis"
            )
        return list(map(pools.Adaptive.of, sizes, counts))

    def _image_sizes(self, name: str, arg: Handle, axes: int) -> list[Amount]:
        image = self._tensor(name, arg)
        if image.rank - axes not in (1, 2):
            raise ShapeError(
                f"{name} needs a tensor with {axes + 1} or {axes + 2} axes, not {image.rank}"
            )
        return [n.length_of(image, dim) for dim in range(image.rank - axes, image.rank)]

    def _real_floats(self, name: str, arg: Handle) -> tuple[Tensor, DataType]:
        """A tensor in the type of its arithmetic, and its own dtype."""
        if not (dtype := self._operand(arg).dtype).is_floating:
            raise DTypeError(f"{name} takes real floats, not {dtype.value}: cast them")
        return cast_tensor(self._tensor(name, arg), dtype.widened), dtype


def _for_each(given: Any, axes: int) -> list[Any]:
    values = list(given) if isinstance(given, Sequence) else [given] * axes
    if len(values) != axes:
        raise ShapeError(f"{given!r} does not have one value for each of {axes} axes")
    return values


def _scaled(size: Amount, factor: object) -> Amount:
    """The size of an axis after resampling by a factor."""
    if not isinstance(factor, int | float) or not 0 < factor < math.inf:
        raise ArgumentTypeError(f"a scale_factor must be a constant above 0, not {factor!r}")
    if factor == int(factor):
        return n.times(size, int(factor))
    if not isinstance(size, Scalar):
        return math.floor(int(size) * factor)
    product = compute("mul", n.as_scalar(size, DataType.Double), constant(float(factor)))
    assert isinstance(product, Scalar)
    return n.as_scalar(product)
