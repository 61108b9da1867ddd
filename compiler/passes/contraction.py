"""Finds the matmul in a sum of products, and picks the named op for it if there is one.

The named ops are `matmul`, `batch_matmul` and their forms with one operand transposed.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from compiler.ir.dtypes import DataType
from compiler.ir.graph import Tensor, Value, operations_for
from compiler.ir.operations import apply_to_tensors, cast_tensor
from compiler.ir.ops.matmuls import UNNAMED
from compiler.ir.sizes import typical

Loops: TypeAlias = Sequence[int]  # for each axis of a tensor, the loop that runs along it


@dataclass(frozen=True)
class Roles:
    """The loops of a contraction `a, b -> c`, sorted by their roles in a matmul."""

    batch: list[int]
    m: list[int]
    n: list[int]
    k: list[int]
    others: list[int]

    @staticmethod
    def of(a: Loops, b: Loops, c: Loops) -> Roles:
        batch = [loop for loop in c if loop in a and loop in b]
        m = [loop for loop in c if loop in a and loop not in b]
        n = [loop for loop in c if loop in b and loop not in a]
        k = [loop for loop in a if loop in b and loop not in c]
        return Roles(batch, m, n, k, sorted({*a, *b, *c} - {*batch, *m, *n, *k}))


def why_unnamed(a: Loops, b: Loops, c: Loops) -> str | None:
    """Why the contraction `a, b -> c` is none of the named matmuls, or None if it is one."""
    roles = Roles.of(a, b, c)
    if len(roles.k) != 1:  # mkl, kln -> mn
        return f"it has {len(roles.k) or 'no'} reductions that both inputs share, and not one"
    if roles.others:  # mkl, kn -> mn
        return "one of its loops is in only one operand"
    for role, loops in (("m", roles.m), ("n", roles.n)):
        if len(loops) != 1:  # mk, k -> m
            return f"it has {len(loops)} {role} axes" if loops else f"it has no {role} axis"
    if len(roles.batch) > 1:  # abmk, abkn -> abmn
        return f"it has {len(roles.batch)} batch axes"
    if roles.batch and not a[0] == b[0] == c[0]:  # mbk, bkn -> bmn
        return "its batch axis does not lead in every operand"
    if c[-1] in roles.m:  # mk, kn -> nm
        return "its output is flipped"
    if a[-1] in roles.m and b[-1] in roles.k:  # km, nk -> mn
        return "both operands are transposed"
    return None


def factors_of(term: Value) -> Sequence[Value]:
    """The two factors of a term that is a product, or else nothing.

    This looks through a cast of a float product to float64. It does not look through a cast of an
    integer product, which may already have wrapped.
    """
    op = term.definition
    if (
        op
        and op.name == "cast"
        and term.dtype is DataType.Double
        and op.inputs[0].dtype.is_floating
    ):
        op = op.inputs[0].definition
    return op.inputs if op and op.name == "mul" and term.dtype is not DataType.Bool else ()


def unnamed_note(reason: str) -> str:
    return f"this is no named matmul, because {reason}"


@dataclass(frozen=True)
class _Factor:
    tensor: Tensor
    loops: list[int]


def as_matmul(
    term: Tensor,
    summed: Sequence[int],
    dtype: DataType,
    operands: Collection[Value] = (),
    reason: str | None = None,
) -> Tensor | None:
    """The sum of `term` over the axes `summed` as one matmul, or None if it should stay a sum.

    A matmul needs an m, an n and a k. A generic passes its `operands`, whose own definitions are
    not looked through, and any `reason` why it is no named matmul.
    """
    factors = [_factor(x, term, operands) for x in factors_of(term) if isinstance(x, Tensor)]
    if len(factors) != 2:
        return None
    kept = [loop for loop in range(term.rank) if loop not in summed]
    roles = Roles.of(factors[0].loops, factors[1].loops, kept)
    if roles.others or not (roles.m and roles.n and roles.k) or len(roles.k) < len(summed):
        return None
    room = math.prod(term.shape[loop] for loop in kept)
    if any(_outgrows_its_sources(factor.tensor, room) for factor in factors):
        return None
    if kept.index(roles.n[0]) < kept.index(roles.m[0]):
        factors.reverse()
    a, b = factors
    reason = reason or why_unnamed(a.loops, b.loops, kept)
    # A factor that is only a vector gains nothing from tensor cores, and a sum fuses better.
    has_vector = any(all(term.shape[loop] == 1 for loop in side) for side in (roles.m, roles.n))
    return None if reason and has_vector else _matmul(a, b, kept, term, dtype, reason)


def _factor(tensor: Tensor, term: Tensor, operands: Collection[Value]) -> _Factor:
    """A factor without the views that line it up with `term`, and the loop for each axis."""
    loops, casts = list(range(term.rank - tensor.rank, term.rank)), list[DataType]()
    while (op := tensor.definition) is not None and tensor not in operands:
        if op.name == "cast":
            casts.append(tensor.dtype)
        elif op.name == "broadcast":
            loops = [loop for place, loop in enumerate(loops) if place not in op.dims]
        elif op.name == "permute":
            loops = [loops[op.dims.index(place)] for place in range(len(loops))]
        elif op.name != "expand":
            break
        tensor = op.tensor_inputs[0]
    if stretched := [n for n, loop in enumerate(loops) if tensor.shape[n] == 1 != term.shape[loop]]:
        tensor = apply_to_tensors("squeeze", [tensor], tensor.dtype, stretched)
        loops = [loop for place, loop in enumerate(loops) if place not in stretched]
    for dtype in [*reversed(casts), term.dtype]:
        tensor = cast_tensor(tensor, dtype)
    return _Factor(tensor, loops)


def _outgrows_its_sources(tensor: Tensor, room: int) -> bool:
    """Whether a computed factor has more elements than `room`, and than each stored source.

    A matmul would have to store such a factor, like the exp(x - y) of all pairs. A sum need not.
    """

    def is_stored(value: Value) -> bool:
        op = value.definition
        return op is None or op.is_opaque or (isinstance(value, Tensor) and value.is_collective)

    if typical(tensor.size) <= typical(room) or is_stored(tensor):
        return False
    read = (value for op in operations_for([tensor], is_stored) for value in op.tensor_inputs)
    return not any(
        is_stored(value) and typical(value.size) >= typical(tensor.size) for value in read
    )


def _matmul(
    a: _Factor, b: _Factor, kept: Loops, term: Tensor, dtype: DataType, reason: str | None
) -> Tensor:
    """Adds the matmul of two factors: a named op, or if there is a `reason`, one between views."""
    roles = Roles.of(a.loops, b.loops, kept)
    operands = [_before_widening(factor.tensor) for factor in (a, b)]
    if operands[0].dtype is not operands[1].dtype:
        operands = [a.tensor, b.tensor]
    computed = dtype if dtype is operands[0].dtype else term.dtype
    if reason is None:
        suffix = "_transpose_a" if a.loops[-1] in roles.m else ""
        suffix += "_transpose_b" if b.loops[-1] in roles.k else ""
        name = f"{'batch_' if roles.batch else ''}matmul{suffix}"
        return cast_tensor(apply_to_tensors(name, operands, computed), dtype)

    sizes, batch = [axis.known_size for axis in term.axes], [[loop] for loop in roles.batch]
    left = _regroup(operands[0], a.loops, [*batch, roles.m, roles.k], sizes)
    right = _regroup(operands[1], b.loops, [*batch, roles.k, roles.n], sizes)
    matmul = apply_to_tensors(UNNAMED, [left, right], computed)
    assert matmul.definition is not None
    matmul.definition.note = unnamed_note(reason)
    loops = [*roles.batch, *roles.m, *roles.n]
    if len(loops) > matmul.rank:
        matmul = apply_to_tensors("reshape", [matmul], computed, (), [sizes[n] for n in loops])
    return cast_tensor(_regroup(matmul, loops, [[loop] for loop in kept], sizes), dtype)


def _before_widening(tensor: Tensor) -> Tensor:
    """The 16-bit float tensor that this float32 one was cast from, or else the tensor itself.

    Dropping the cast loses nothing: tensor cores multiply 16-bit floats exactly, and add in
    float32.
    """
    op = tensor.definition
    if (
        op
        and op.name == "cast"
        and tensor.dtype is DataType.Float
        and op.inputs[0].dtype.is_float16
    ):
        return op.tensor_inputs[0]
    return tensor


def _regroup(tensor: Tensor, loops: Loops, groups: Sequence[Loops], sizes: Sequence[int]) -> Tensor:
    """Permutes and reshapes a tensor so that it has one axis for each group of loops."""
    order = [loops.index(loop) for group in groups for loop in group]
    if order != sorted(order):
        tensor = apply_to_tensors("permute", [tensor], tensor.dtype, order)
    if len(groups) == tensor.rank:
        return tensor
    shape = [math.prod(sizes[loop] for loop in group) for group in groups]
    return apply_to_tensors("reshape", [tensor], tensor.dtype, (), shape)
