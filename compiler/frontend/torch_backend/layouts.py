"""Gives some tensors other strides than eager PyTorch would, where no one can tell.

Convolutions on tensor cores want their channels last, and matmuls want aligned rows. Whatever
reaches the user or another PyTorch call has eager's strides, by a copy if need be.
"""

from __future__ import annotations

from dataclasses import replace

import torch

from compiler.frontend.torch_backend.program import (
    Call,
    Kind,
    Program,
    Strides,
    Var,
    map_vars,
    order_of,
    readers_of,
)
from compiler.frontend.torch_backend.rewrites import added
from compiler.ir.sizes import is_symbolic
from compiler.matmul_cutlass.tma import padded_length

aten = torch.ops.aten

_CHANNELS_LAST = (0, 2, 3, 1)
_GROUPS = {aten.convolution.default: 8, aten.convolution_backward.default: 9}  # where `groups` is
# These take either order, and give their results in the same one.
_RESAMPLERS = ("max_pool2d", "avg_pool2d", "upsample_nearest2d", "upsample_bilinear2d")
_SHORTEST_PADDED = 1024  # elements in a row
_WORTH_PADDING = 2**20  # elements


def arrange(program: Program) -> None:
    """Chooses the strides of a program's results, and inserts the copies that this takes."""
    _Arranger(program).run()


def _is_image(var: Var) -> bool:
    return var.eager is not None and len(var.eager.shape) == 4 and var.size > 0


def _has_channels_last(var: Var) -> bool:
    if not _is_image(var) or (var.viewed and not var.is_as_eager):
        return False
    stored = replace(var.geometry, strides=var.strides)
    return stored.matches(stored.in_order(_CHANNELS_LAST))


def _is_turned(var: Var) -> bool:
    """Whether we have put a tensor's channels last, where eager PyTorch would not."""
    return not var.is_as_eager and _has_channels_last(var.base)


def _wants_channels_last(call: Call) -> bool:
    """Whether a call is a 16-bit 2-d convolution with one group, or its gradient."""
    if call.op not in _GROUPS or call.args[_GROUPS[call.op]] != 1:
        return False
    return all(map(_is_image, call.operands[:2])) and call.args[0].geometry.dtype.itemsize == 2


def _takes_channels_last(call: Call) -> bool:
    return _wants_channels_last(call) or any(name in call.name for name in _RESAMPLERS)


def _padded(var: Var) -> Strides | None:
    """Strides with aligned rows for a large 16-bit matrix that lacks them, or else None.

    A vocabulary's logits are the usual case.
    """
    geometry = var.geometry
    if var.size < _WORTH_PADDING or geometry.dtype.itemsize != 2 or len(geometry.shape) < 2:
        return None
    *outer, row = geometry.shape
    is_ragged = not is_symbolic(row) and row % 8 and row > _SHORTEST_PADDED
    if not is_ragged or not geometry.matches(geometry.contiguous(geometry.shape).strides):
        return None
    return geometry.contiguous([*outer, padded_length(row, geometry.dtype.itemsize)]).strides


class _Arranger:
    def __init__(self, program: Program) -> None:
        self._program, self._readers = program, readers_of(program.calls)
        self._returned = {each.base for each in program.returned()}
        self._visible = {each.base for each in program.returned(visible_only=True)}
        self._copies: dict[tuple[Var, Strides], Var] = {}

    def run(self) -> None:
        program = self._program
        calls, program.calls = program.calls, []
        for call in calls:
            if call.kind is Kind.PYTORCH:
                self._arrange_operands(call)
            elif call.kind is Kind.MATMUL:
                call.substitute(self._with_aligned_rows)
            elif call.kind not in (Kind.VIEW, Kind.UPDATE):
                for result in (each for each in call.results if each.size):
                    result.strides = self._strides_for(result, call)
            program.calls.append(call)
        visible, saved = program.outputs[: program.visible], program.outputs[program.visible :]
        program.outputs = map_vars(visible, self._as_eager)
        program.outputs += map_vars(saved, lambda v: self._as_eager(v) if v.viewed else v)

    def _arrange_operands(self, call: Call) -> None:
        """Gives a PyTorch call channels-last operands if it gains by them, and else eager's."""
        is_led = _takes_channels_last(call) and any(map(_is_turned, call.operands))
        if not (is_led or _wants_channels_last(call)):
            if not all(each.is_as_eager for each in call.operands):
                call.substitute(self._as_eager)
            return
        call.substitute(lambda v: self._channels_last(v) if _is_image(v) else self._as_eager(v))
        for result in filter(_is_image, call.results):
            result.strides = result.geometry.in_order(_CHANNELS_LAST)

    def _strides_for(self, result: Var, call: Call) -> Strides:
        """The strides to store one of our results with, chosen by the calls that read it."""
        readers, geometry = self._readers.get(result, []), result.geometry
        outside = [each for each in readers if each.kind is Kind.PYTORCH]
        if _is_image(result) and result not in self._visible:
            is_wanted = any(_wants_channels_last(r) and result in r.operands for r in outside)
            is_led = any(_is_turned(each) and _is_image(each) for each in call.operands)
            if (is_wanted or is_led) and all(map(_takes_channels_last, outside)):
                return geometry.in_order(_CHANNELS_LAST)
        is_factor = not outside and any(each.kind is Kind.MATMUL for each in readers)
        return (is_factor and result not in self._returned and _padded(result)) or geometry.strides

    def _with_aligned_rows(self, var: Var) -> Var:
        """A matmul's operand, from a padded copy if several matmuls read its unaligned rows.

        Each matmul would otherwise pad a copy of its own.
        """
        base = var.base
        matmuls = [each for each in self._readers.get(base, ()) if each.kind is Kind.MATMUL]
        if len(matmuls) < 2 or not base.is_as_eager or not (strides := _padded(base)):
            return var
        if var.viewed is None:
            copy = self._copy(var, var.geometry.strides)
            copy.strides = strides
            return copy
        view, operand = var.call, self._with_aligned_rows(var.viewed)
        assert view is not None
        results = [Var(each.eager, viewed=operand) for each in view.results]
        twin = replace(view, args=(operand, *view.args[1:]), results=results)
        self._program.calls.append(twin)
        return results[view.results.index(var)]

    def _as_eager(self, var: Var) -> Var:
        """The variable, or a copy of it, with the strides that eager PyTorch gives it."""
        if var.is_as_eager:
            return var
        base = var.base.geometry
        if not base.is_dense:  # a gradient that came with other strides than in the trace
            return self._copy(var, var.geometry.in_order(order_of(var.geometry.strides)))
        copy = self._copy(var.base, base.strides)
        if var.viewed is None:
            return copy
        return Var(replace(var.geometry, offset=var.geometry.offset - base.offset), viewed=copy)

    def _channels_last(self, var: Var) -> Var:
        if _has_channels_last(var):
            return var
        return self._copy(var, var.geometry.in_order(_CHANNELS_LAST))

    def _copy(self, var: Var, strides: Strides) -> Var:
        if (var, strides) not in self._copies:
            geometry = replace(var.geometry, strides=strides, offset=0)
            self._copies[var, strides] = added(self._program, aten.clone.default, (var,), geometry)
        return self._copies[var, strides]
