"""Says to how many channels a convolution's operands are filled with zeros, for tensor cores."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from compiler.ir.graph import MAX_ALIGNMENT, Operation, Value
from compiler.ir.model import base
from compiler.ir.ops.imported import LibraryCall
from compiler.ir.sizes import is_symbolic, round_up
from compiler.ir.strides import padded_length
from compiler.ir.tf32 import Tf32
from compiler.passes.model.channels import (
    is_aligned,
    is_convolution,
    is_image,
    is_plain,
    lies_with,
    takes_planes,
    uses_tensor_cores,
)
from compiler.passes.packing import packing_of


def own_width(op: Operation, tf32: Tf32) -> int | None:
    """The channels that a convolution of ours wants last, or None if it takes any layout."""
    images = op.tensor_inputs[0]
    channels, dtype = images.shape[1], images.dtype
    if not uses_tensor_cores(dtype, tf32) or is_symbolic(channels):
        return None
    if takes_planes(op) and lies_with(images, has_channels_last=False):
        return None
    if not is_plain(op):
        packing = packing_of(op)
        return None if packing.folded else packing.channels  # the scheduler's own copy folds taps
    return channels if is_aligned(channels, dtype) else padded_length(channels, dtype.itemsize)


def library_widths(
    op: Operation, readers: Mapping[Value, Sequence[Operation]], tf32: Tf32
) -> dict[int, int]:
    """For each number of channels in a library call that has them last, an aligned one.

    cuDNN would take a pass to add the zeros, or else leave its tensor cores idle. Where one of our
    own convolutions widens the same image, the two share a copy.
    """
    assert isinstance(op.kind, LibraryCall)
    *images, filters = filter(is_image, op.inputs)
    dtype, counts = filters.dtype, [*filters.shape[:2], *(each.shape[1] for each in images)]
    if op.kind.groups != 1 or not uses_tensor_cores(dtype, tf32) or any(map(is_symbolic, counts)):
        return {}
    widths = {each: round_up(each, MAX_ALIGNMENT // dtype.itemsize) for each in counts}
    for image in (each for each in images if not is_aligned(each.shape[1], dtype)):
        for ours in filter(is_convolution, readers[base(image)]):
            if ours.inputs[0] is image and (width := own_width(ours, tf32)):
                widths[image.shape[1]] = width
    return widths
