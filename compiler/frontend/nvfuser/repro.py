"""Writes a whole script that repeats one call of a definition, on random data."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from compiler.errors import ArgumentTypeError
from compiler.frontend.nvfuser.script import Script, spell_number
from compiler.ir.array_spec import ArraySpec
from compiler.ir.dtypes import Category, DataType, Number
from compiler.runtime.arrays import Library, PyTorch, library_of

Input = tuple[Library, ArraySpec] | Number


def described(arguments: Sequence[object]) -> list[Input]:
    """A call's arguments, with a library and a spec for each array, so that none is kept alive."""
    inputs: list[Input] = []
    for argument in arguments:
        if kind := library_of(type(argument)):
            inputs.append((library := kind.holding(argument), library.describe(argument)))
        elif isinstance(argument, Number | np.generic):
            inputs.append(argument.item() if isinstance(argument, np.generic) else argument)
        else:
            raise ArgumentTypeError(f"an input is a tensor or a number, not {argument!r:.40}")
    return inputs


def repro_script(script: Script, inputs: list[Input] | None) -> str:
    arrays = [each for each in inputs or () if isinstance(each, tuple)]
    modules = {library.name for library, _ in arrays} or {"torch"}
    if any(not isinstance(own, PyTorch) and _is_exotic(spec.dtype) for own, spec in arrays):
        modules.add("ml_dtypes")
    lines = [
        *(f"import {name}" for name in sorted(modules)),
        "from compiler import FusionDefinition, DataType",
        f"\n{script}",
        "with FusionDefinition() as fd:\n    nvfuser_fusion(fd)",
    ]
    if inputs is not None:
        made = (_array(*each) if isinstance(each, tuple) else spell_number(each) for each in inputs)
        lines += "\ninputs = [", *(f"    {each}," for each in made), "]", "fd.execute(inputs)"
    return "\n".join(lines) + "\n"


def _is_exotic(dtype: DataType) -> bool:
    return dtype.is_narrow and dtype is not DataType.Half


def _array(library: Library, spec: ArraySpec) -> str:
    """An expression for a random array with the spec's sizes, strides and alignment.

    Floats lie in [0, 1), and integers in [0, 10).
    """
    (start, count), dtype, name = spec.room, spec.dtype, library.name
    top = {Category.BOOL: 2, Category.INTEGER: 10}.get(dtype.category)
    if isinstance(library, PyTorch):
        drawn = f"randint({top}, ({count},)" if top else f"rand({count}"
        if dtype.is_complex:
            drawn += f", dtype=torch.{dtype.value}"
        memory = f"torch.{drawn}, device={str(library.device)!r}).to(torch.{dtype.value})"
        return f"{memory}.as_strided({spec.shape}, {spec.strides}, {start})"
    drawn = f"randint({top}, size={count})" if top else f"rand({count})"
    kind = f"ml_dtypes.{dtype.value}" if _is_exotic(dtype) else repr(dtype.value)
    strides = tuple(stride * dtype.itemsize for stride in spec.strides)
    memory = f"{name}.random.{drawn}.astype({kind})[{start}:]"
    return f"{name}.lib.stride_tricks.as_strided({memory}, {spec.shape}, {strides})"
