"""Concretizes a fusion whose sizes vary, with all that one variant of its plan may assume."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from compiler.ir.graph import Fusion, Tensor
from compiler.ir.guards import ALIGNED, Guards
from compiler.ir.operations import viewed
from compiler.ir.sizes import equal
from compiler.ir.symbols import symbols_of, value_at
from compiler.passes.concretize import concretize

# A tensor's alignment matters little if it has so few elements, or another so many times more.
_FEW, _MINOR = 2**16, 8


def specialize(fusion: Fusion, arguments: Sequence[object], guards: Guards) -> Fusion:
    """A concretized copy of a fusion. It also chooses the bucket that `guards` stand for.

    Where the ops need two sizes to be equal, they become one formula. A symbol that decides whether
    rows are aligned becomes a multiple of 8 if the example is one. That is the only guard on a
    symbol's alignment, so it costs at most two variants.
    """
    concrete = concretize(fusion, arguments)
    if not guards.examples:
        return concrete
    _guard_returned_copies(concrete)
    if known := guards.solved():
        concrete = concretize(fusion, arguments, sizes=known)
    ragged = _misaligning(concrete.tensors(), guards)
    if aligned := guards.aligned(sorted(ragged)):
        known = {name: value_at(size, aligned) for name, size in known.items()} | aligned
        concrete = concretize(fusion, arguments, sizes=known)
    sizes = (size for tensor in concrete.tensors() for size in tensor.shape)
    guards.choose_bucket(symbols_of(*sizes), ragged - aligned.keys())
    return concrete


def _guard_returned_copies(fusion: Fusion) -> None:
    """Guards the strides that decide whether an output is a view of an input, or a copy.

    The caller can tell the two apart. `x.reshape(-1)` copies rows of `s0` with a stride of `s1`,
    but must be a view in a call where those are equal.
    """
    for result in map(viewed, fusion.outputs):
        if (op := result.definition) and op.may_view and result.size:
            (operand,) = op.tensor_inputs
            if viewed(operand).definition is None:
                layout = zip(operand.shape, operand.strides, strict=True)
                axes = [(size, stride) for size, stride in layout if size != 1]
                for (_, outer_stride), (size, stride) in itertools.pairwise(axes):
                    equal(outer_stride, size * stride)


def _misaligning(tensors: Sequence[Tensor], guards: Guards) -> frozenset[str]:
    """The symbols that keep the rows of some large tensor from being aligned in every call."""
    sizes = {tensor: guards.example(tensor.size) for tensor in tensors}
    least = max([_FEW, *(size // _MINOR for size in sizes.values())])
    strides = (n for each in tensors if sizes[each] > least for n in each.strides)
    found: frozenset[str] = frozenset()
    # With rows of s0, a stride of s0*s1 is no reason to ask about s1.
    groups = dict.fromkeys(symbols_of(each) for each in strides if each % ALIGNED != 0)
    for names in sorted(groups, key=len):
        found |= names if found.isdisjoint(names) else found
    return found
