"""Concretizes a fusion whose sizes vary, with all that one variant of its plan may assume."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from compiler.ir.dtypes import PACKED_INTEGERS
from compiler.ir.graph import Fusion, Operation, Tensor, as_tensor, operations_for
from compiler.ir.guards import ALIGNED, Guards
from compiler.ir.operations import viewed
from compiler.ir.ops.matmuls import depth_of
from compiler.ir.sizes import equal, is_symbolic
from compiler.ir.symbols import Formula, Symbol, symbols_of, value_at
from compiler.passes.concretize import concretize

# A tensor's alignment matters little if it has so few elements, or another so many times more.
_FEW, _MINOR = 2**16, 8
_FEW_TOKENS = 256  # with more, a matmul unpacks its weights into memory in any case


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
    _fix_quantized_weights(concrete, guards)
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


def _fix_quantized_weights(fusion: Fusion, guards: Guards) -> None:
    """Gives each shape of quantized weights its own variant, if the lengths of their rows vary.

    Weights stay packed only if planning can see which word and which scale each element has. A
    function that serves all of a model's linears meets only a few such shapes.
    """
    for matmul in (op for op in fusion.operations() if op.is_matmul):
        for weights in matmul.tensor_inputs[:2]:
            sources = _dequantized_from(weights)
            sizes = [n for each in sources for n in (*each.shape, *each.strides)]
            lengths = [depth_of(matmul), *(n for each in sources for n in each.strides)]
            if (
                sources
                and any(map(is_symbolic, lengths))
                and _has_few_tokens(matmul, weights, guards)
            ):
                for name in sorted(symbols_of(*sizes)):
                    guards.fix(Formula.of(Symbol(name)))


def _dequantized_from(matrix: Tensor) -> list[Tensor]:
    """The inputs behind a 16-bit matrix of scaled integers or 8-bit floats, and else nothing."""
    operations = operations_for([matrix]) if matrix.rank == 2 and matrix.dtype.is_float16 else []
    inputs = [each for op in operations for each in op.tensor_inputs if not each.definition]
    is_packed = any(e.dtype.is_float8 or e.dtype in PACKED_INTEGERS for e in inputs if e.rank > 1)
    return inputs if is_packed and any(op.name == "mul" for op in operations) else []


def _has_few_tokens(matmul: Operation, weights: Tensor, guards: Guards) -> bool:
    results, depth = as_tensor(matmul.output).size, depth_of(matmul)
    return guards.example(results * depth) <= _FEW_TOKENS * guards.example(weights.size)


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
