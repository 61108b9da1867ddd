"""Undoes some of what tracing to ATen did to writes in place, linears, losses and tied weights.

It also makes matmuls of dense convolutions, and copies of the views between real and complex
tensors, so that they can be fused.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import torch

from compiler.frontend.torch_backend import convolutions
from compiler.frontend.torch_backend.calls import FxCall, ModelBuilder
from compiler.frontend.torch_backend.table import IN_PLACE
from compiler.ir.array_spec import ArraySpec
from compiler.ir.dtypes import DataType
from compiler.ir.graph import Operation, Tensor, Value, as_tensor
from compiler.ir.model import (
    Model,
    aliased,
    base,
    elements,
    family,
    owner,
    stored_tensor,
    strides_in_eager,
)
from compiler.ir.ops.imported import Family
from compiler.ir.sizes import dynamic
from compiler.ir.strides import dense_strides, same_strides
from compiler.nested import Nested

aten = torch.ops.aten

_SPARSE = 8  # a scatter in place gains on a table that is so many times larger than its rows
_COPYING = {
    aten.view_as_complex.default: aten.view_as_complex_copy.default,
    aten.view_as_real.default: aten.view_as_real_copy.default,
}


def rewrite(builder: ModelBuilder) -> None:
    """Rewrites a model that has just been imported. A new call takes over the old one's results."""
    model = builder.model
    _copy_complex_views(builder)
    if model.changed():
        _write_in_place(builder)
        _leave_shared_writes(builder)
    readers, returned = model.readers(), set(map(base, model.outputs))
    for op in model.take_body():
        if _generated(op, aten.addmm.default):
            own = readers.get(op.output, ())
            is_followed = op.output not in returned and {*map(family, own)} == {Family.POINTWISE}
            _add_as_linear(builder, op, is_followed and op.output.dtype is DataType.Float)
        elif op.is_extern and _aten_op(op) is aten.convolution.default:
            convolutions.add_convolution(builder, op)
        elif op.is_extern and _aten_op(op) is aten.convolution_backward.default:
            convolutions.add_gradients(builder, op)
        elif _generated(op, aten.sum.dim_IntList) and (one_hot := _one_hot_terms(op)):
            _add_one_hot_sum(builder, op, *one_hot)
        elif _generated(op, aten.add.Tensor) and (tied := _tied_gradients(op, readers, returned)):
            _add_rows_in_place(builder, op, *tied)
        else:
            builder.keep(op)


def _aten_op(op: Operation | None) -> object:
    return getattr(op and op.kind, "op", None)


def _generated(op: Operation | None, overload: object) -> bool:
    """Whether an operation is of this ATen overload, and we generate it."""
    return op is not None and _aten_op(op) is overload and not op.is_extern


def _read(model: Model) -> set[Value]:
    return {each for op in model.body for each in op.inputs}


def _shared(model: Model) -> set[Value]:
    """The values whose memory some PyTorch call returns an alias of."""
    return {owner(each) for op in model.body for each in op.outputs if aliased(each)}


def _copy_complex_views(builder: ModelBuilder) -> None:
    """Makes a copy of each view between real and complex, where that is unseen and costs nothing.

    It costs nothing in a kernel that makes the operand, or if only kernels read it.
    """
    model = builder.model
    if not any(_aten_op(op) in _COPYING for op in model.body):
        return
    changed, readers = model.changed(), model.readers()
    returned, stored = Counter(map(owner, model.outputs)), set(map(base, model.outputs))

    def may_copy(op: Operation) -> bool:
        memory, maker = owner(op.inputs[0]), base(op.inputs[0]).definition
        if memory in changed or returned[memory] > (memory.definition is not None):
            return False
        is_stored = op.output in stored or any(r.is_extern for r in readers.get(op.output, ()))
        return not is_stored or (maker is not None and not maker.is_extern)

    for op in model.take_body():
        if _aten_op(op) in _COPYING and isinstance(op.inputs[0], Tensor) and may_copy(op):
            builder.add(FxCall(_COPYING[_aten_op(op)], op.inputs), op.outputs)
        else:
            builder.keep(op)


def _write_in_place(builder: ModelBuilder) -> None:
    """Turns an update such as `cache[i] = x` back into a write in place, where that is safe.

    The trace makes it a changed copy of the whole cache, and then copies that back.
    """
    model = builder.model
    copies = dict(_changes_to_copy_back(model))
    dropped = set(copies.values())
    for op in model.take_body():
        if op in copies:
            builder.add(replace(FxCall.of(op), op=IN_PLACE[_aten_op(op)]), op.outputs)
        elif op not in dropped:
            builder.keep(op)


def _changes_to_copy_back(model: Model) -> Iterator[tuple[Operation, Operation]]:
    """Yields each change of an input that could be made in place, and the copy that then goes."""
    readers, returned = model.readers(), set(map(owner, model.outputs))
    used = {*_read(model), *model.outputs}
    places, shared = {op: place for place, op in enumerate(model.body)}, _shared(model)
    for copy in (op for op in model.body if _aten_op(op) is aten.copy_.default):
        target, changed = copy.inputs[0], copy.inputs[-1]
        change = changed.definition
        if not change or _aten_op(change) not in IN_PLACE or change.inputs[0] is not target:
            continue
        if not (isinstance(target, Tensor) and isinstance(changed, Tensor)) or copy.output in used:
            continue
        is_read_later = any(places[r] > places[change] and r is not copy for r in readers[target])
        is_operand = target in map(owner, change.inputs[1:])
        is_alike = not target.is_view and same_strides(
            target.shape, changed.strides, target.strides
        )
        if is_alike and not (
            is_read_later or is_operand or target in shared or changed in returned
        ):
            yield change, copy


def _leave_shared_writes(builder: ModelBuilder) -> None:
    """Leaves an update to PyTorch if its target has an alias, or if its result is read.

    A fusion takes its inputs for distinct tensors, and reads only their old values.
    """
    model = builder.model
    shared, read = _shared(model), _read(model)
    for op in model.take_body():
        if family(op) is Family.UPDATE and (op.inputs[0] in shared or op.output in read):
            builder.add(
                FxCall.of(op), op.outputs, "another tensor shares the memory that it writes"
            )
        else:
            builder.keep(op)


def _add_as_linear(builder: ModelBuilder, addmm: Operation, defers_bias: bool) -> None:
    """Adds an `addmm` as `linear`.

    The weight then reaches the matmul as it is stored, with no view to undo at each call. With
    `defers_bias`, the next kernel adds the bias, since cuBLAS is slower with one in float32.
    """
    bias, x, weight = addmm.tensor_inputs
    strides = strides_in_eager(weight)[::-1]
    view = stored_tensor(weight.dtype, weight.shape[::-1], strides, offset=weight.layout.offset)
    builder.add(FxCall(aten.t.default, (weight,)), [view])
    if not defers_bias:
        builder.add(FxCall(aten.linear.default, (x, view, bias)), addmm.outputs)
        return
    result = as_tensor(addmm.output)
    bare = stored_tensor(result.dtype, result.shape, strides_in_eager(result))
    builder.add(FxCall(aten.linear.default, (x, view, None)), [bare])
    builder.add(FxCall(aten.add.Tensor, (bare, bias), is_added=True), [result])


def _args_of(value: Nested, overload: object) -> Nested:
    """The arguments of the call that made a value, if we generate it and it is of this overload."""
    op = value.definition if isinstance(value, Tensor) else None
    return FxCall.of(op).args if op and _generated(op, overload) else None


def _one_hot_terms(total: Operation) -> tuple[Tensor, Tensor] | None:
    """The `where` and its `target`, if a sum is `where(arange(n) == target, g, 0).sum(1, True)`.

    Cross-entropy's gradient has this pattern.
    """
    terms, result = as_tensor(total.inputs[0]), total.output
    hits = (_args_of(terms, aten._to_copy.default) or [terms])[0]
    is_hit, value, zero = _args_of(hits, aten.where.self) or [None] * 3
    classes, target = _args_of(is_hit, aten.eq.Tensor) or [None] * 2
    shape = terms.shape
    if len(shape) != 2 or _args_of(classes, aten.arange.default) != shape[1:] or shape[1] == 1:
        return None
    if any(getattr(each, "shape", None) != (shape[0], 1) for each in (result, target, value)):
        return None
    is_zero = _args_of(zero, aten.scalar_tensor.default) == (0,)
    is_alike = target.dtype is DataType.Int and result.dtype is terms.dtype
    return (hits, target) if is_zero and is_alike else None


def _add_one_hot_sum(builder: ModelBuilder, total: Operation, hits: Tensor, target: Tensor) -> None:
    """Adds such a sum with no reduction: it is `g` wherever `target` is in range."""
    added = functools.partial(_added, builder, target.shape)
    above = added(aten.ge.Scalar, (target, dynamic(0)), DataType.Bool)
    below = added(aten.lt.Scalar, (target, dynamic(hits.shape[1])), DataType.Bool)
    is_counted = added(aten.logical_and.default, (above, below), DataType.Bool)
    picked = added(aten.where.self, (is_counted, *_args_of(hits, aten.where.self)[1:]), hits.dtype)
    cast = (picked, getattr(torch, total.output.dtype.value))
    builder.add(FxCall(torch.ops.prims.convert_element_type.default, cast), total.outputs)


def _added(
    builder: ModelBuilder, shape: Sequence[int], op: object, args: Sequence[Nested], dtype: DataType
) -> Tensor:
    """Adds a call of our own, and returns its dense result."""
    result = stored_tensor(dtype, shape, dense_strides(shape))
    builder.add(FxCall(op, tuple(args), is_added=True), [result])
    return result


def _tied_gradients(
    total: Operation, readers: Mapping[Value, Sequence[Operation]], returned: set[Value]
) -> tuple[Tensor, Sequence[Nested]] | None:
    """A linear's gradient and the arguments of an embedding's, if this sum is of those alone."""
    call, result = FxCall.of(total), as_tensor(total.output)
    for table, rows in (call.args, call.args[::-1]) if not call.kwargs else ():
        args, made = _args_of(rows, aten.embedding_dense_backward.default), base(table)
        if not (args and isinstance(made, Tensor) and _generated(made.definition, aten.mm.default)):
            continue
        is_own = readers[made] == [total] and made not in returned
        is_alike = ArraySpec.of(made) == ArraySpec.of(table) == ArraySpec.of(result)
        if is_own and is_alike and not args[4] and _SPARSE * elements(args[0]) <= elements(result):
            return made, args
    return None


def _add_rows_in_place(
    builder: ModelBuilder, total: Operation, table: Tensor, args: Sequence[Nested]
) -> None:
    """Adds such a sum as a scatter into the linear's gradient, which touches only a few rows."""
    grad, index, _, padding, _ = args
    if padding >= 0:
        column = stored_tensor(DataType.Bool, shape := (*index.shape, 1), dense_strides(shape))
        is_padding = _added(builder, index.shape, aten.eq.Scalar, (index, padding), DataType.Bool)
        builder.add(FxCall(aten.unsqueeze.default, (is_padding, -1), is_added=True), [column])
        grad = _added(builder, grad.shape, aten.masked_fill.Scalar, (grad, column, 0), grad.dtype)
    builder.add(FxCall(aten.index_put_.default, (table, [index], grad, True)), total.outputs)
