"""Concretizes a fusion whose sizes vary, with all that one variant of its plan may assume."""

from __future__ import annotations

from collections.abc import Sequence

from compiler.ir.graph import Fusion, Tensor
from compiler.ir.guards import ALIGNED, Guards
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
    if known := guards.solved():
        concrete = concretize(fusion, arguments, sizes=known)
    ragged = _misaligning(concrete.tensors(), guards)
    if aligned := guards.aligned(sorted(ragged)):
        known = {name: value_at(size, aligned) for name, size in known.items()} | aligned
        concrete = concretize(fusion, arguments, sizes=known)
    sizes = (size for tensor in concrete.tensors() for size in tensor.shape)
    guards.choose_bucket(symbols_of(*sizes), ragged - aligned.keys())
    return concrete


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
