"""Makes one kernel of many launches that differ only in their arguments and their grids.

Its one parameter is a table of all their arguments. The grids lie end to end, and each block finds
its launch by a binary search. The table has the layout of ordinary arguments, 8 bytes for each
input, output and size in turn, so it is launched as any kernel is.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Hashable, Sequence
from dataclasses import replace

from compiler.codegen.kernel import Kernel, Parameter
from compiler.codegen.limits import MAX_ARGUMENTS
from compiler.ir.sizes import ceil_power, larger

_GRID = (Parameter("unsigned", "grid_x"), Parameter("unsigned", "grid_y"))


def merging_key(kernel: Kernel) -> Hashable:
    """A key that is equal for kernels which can be merged.

    It is None if a header reads the block's place, since only the body is given a member's own.
    """
    if "blockIdx" in kernel.preamble or "gridDim" in kernel.body:
        return None
    return kernel.preamble, kernel.parameters, kernel.body, kernel.block, kernel.cluster


def most_members(kernel: Kernel) -> int:
    return max(MAX_ARGUMENTS // (len(kernel.parameters) + len(_GRID) + 1), 1)


def merged(kernels: Sequence[Kernel]) -> Kernel:
    """The kernel for these launches. It takes the inputs of each, and then the outputs of each."""
    kernel, count, cluster = kernels[0], len(kernels), kernels[0].cluster
    inputs, outputs = len(kernel.fusion.inputs), len(kernel.fusion.outputs)
    is_linear = all(each.grid[1:] == (cluster, 1) for each in kernels)
    groups = {
        "inputs": kernel.parameters[:inputs],
        "outputs": kernel.parameters[inputs : inputs + outputs],
        "sizes": kernel.parameters[inputs + outputs :] + (() if is_linear else _GRID),
    }
    fields = [
        f"  struct {{ {' '.join(f'alignas(8) {p.type} {p.name};' for p in own)} }} {name}[{count}];"
        for name, own in groups.items()
        if own
    ]
    place = (
        "number, blockIdx.y, 0"
        if is_linear
        else (
            f"number % grid_x, number / grid_x % grid_y * {cluster} + blockIdx.y, "
            "number / grid_x / grid_y"
        )
    )
    lines = [
        "  unsigned member = 0;",
        "  #pragma unroll",
        f"  for (unsigned step = {ceil_power(count) // 2}; step; step /= 2)",
        f"    if (member + step < {count} && table.starts[member + step].block <= blockIdx.x)",
        "      member += step;",
        *(f"  {p} = table.{name}[member].{p.name};" for name, own in groups.items() for p in own),
        "  const unsigned number = blockIdx.x - table.starts[member].block;",
        f"  const struct {{ unsigned x, y, z; }} place = {{{place}}};",
        kernel.body.replace("blockIdx.", "place."),
    ]
    table = [
        "struct Table {",
        *fields,
        f"  struct {{ alignas(8) unsigned block; }} starts[{count}];",
        "};",
    ]
    *starts, blocks = itertools.accumulate(
        (math.prod(k.grid) // cluster for k in kernels), initial=0
    )
    sizes = (
        (*k.integers, *(() if is_linear else (k.grid[0], k.grid[1] // cluster))) for k in kernels
    )
    return replace(
        kernel,
        preamble="\n".join([kernel.preamble, *table, "", ""]),
        parameters=(Parameter("const Table __grid_constant__", "table"),),
        body="\n".join(lines),
        grid=(blocks, cluster, 1),
        integers=(*itertools.chain(*sizes), *starts),
        shared_bytes=functools.reduce(larger, (each.shared_bytes for each in kernels)),
        may_overwrite=(),
        early_inputs=(),
        members=count,
    )
