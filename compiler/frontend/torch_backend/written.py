"""Keeps a graph's writes to its inputs from changing what it reads of other inputs.

AOTAutograd sees to inputs that overlap in the call that it traces, but not in later ones.
"""

from __future__ import annotations

import itertools

import torch
from torch import fx

from compiler.frontend.torch_backend.steps import copied
from compiler.frontend.torch_backend.symbols import is_plain
from compiler.ir.graph import span_of
from compiler.runtime.arrays import Array
from compiler.runtime.overlap import overlapping

_REMEMBERED = 64  # sets of addresses


class Written:
    def __init__(self, tensors: list[bool], written: set[int], is_static: bool) -> None:
        self._tensors, self._written, self._is_static = tensors, written, is_static
        self._apart: set[object] = set()

    @staticmethod
    def of(module: fx.GraphModule) -> Written | None:
        inputs = module.graph.find_nodes(op="placeholder")
        copies = module.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
        targets = {node.args[0] for node in copies}
        written = {place for place, node in enumerate(inputs) if node in targets}
        traced = [node.meta.get("val") for node in inputs]
        is_static = not any(isinstance(each, torch.SymInt) for each in traced)
        return Written(list(map(is_plain, traced)), written, is_static) if written else None

    def separate(self, arguments: list[Array]) -> None:
        """Replaces each input that is only read, and may share memory with a written one."""
        tensors = list(itertools.compress(arguments, self._tensors))
        key: object = tuple(map(torch.Tensor.data_ptr, tensors))
        key = key if self._is_static else (key, *(each.shape for each in tensors))
        if key in self._apart:
            return
        places = itertools.compress(itertools.count(), self._tensors)
        ranges = ((*_range(arguments[n]), n) for n in places if arguments[n].numel())
        unwritten = (set(pair) - self._written for pair in overlapping(ranges))
        readers = {each.pop() for each in unwritten if len(each) == 1}
        for place in readers:
            arguments[place] = copied(arguments[place], arguments[place].stride())
        if not readers:
            self._apart = self._apart | {key} if len(self._apart) < _REMEMBERED else {key}


def _range(tensor: torch.Tensor) -> tuple[int, int]:
    _, length = span_of(tensor.shape, tensor.stride())
    return tensor.data_ptr(), tensor.data_ptr() + length * tensor.itemsize
