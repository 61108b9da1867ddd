"""The hardware's limit for a fusion: its bare matmuls by the library, or a copy of its bytes."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from autotune.measure.data import random_array
from autotune.measure.rotation import rotation
from autotune.measure.timing import Timer, device_timer
from autotune.workloads.workload import Workload, dense, least_bytes
from compiler.heuristics.problem import HOST, Problem
from compiler.heuristics.schedulers import expr_eval
from compiler.ir.array_spec import ArraySpec
from compiler.ir.dtypes import DataType
from compiler.ir.graph import Fusion, Operation, as_tensor
from compiler.ir.ops.matmuls import multiplications_of, operand_orders
from compiler.ir.replay import extract
from compiler.ir.tf32 import Tf32
from compiler.runtime.arguments import device_of
from compiler.runtime.arrays import Array, Library, PyTorch
from compiler.runtime.runner import link


@dataclass(frozen=True)
class Limit:
    """The work whose time is the hardware's limit for one fusion, and how to time it."""

    name: str
    description: str  # of the work, so that equal descriptions mean equal work
    timers: Callable[[], list[Timer]]  # makes its timers, on fresh memory each time
    combine: Callable[[Sequence[float]], float]  # makes one time of the timers' readings


def limit_of(fusion: Fusion, library: Library) -> Limit:
    """The limit of a concretized fusion: its floating-point matmuls, or else a copy.

    Integer matmuls do not count, since no BLAS has them.
    """
    floating = (op for op in fusion.operations() if op.outputs[0].dtype.is_floating)
    matmuls = [_bare(op) for op in floating if op.is_matmul]
    return _multiplying(matmuls, library) if matmuls else copying(least_bytes(fusion), library)


def operations_of(fusion: Fusion) -> int:
    """The number of multiplications and additions in a fusion's matmuls."""
    return 2 * sum(multiplications_of(op) for op in fusion.operations() if op.is_matmul)


def likely_us(fusion: Fusion) -> float:
    """A fusion's time, estimated from its bytes and matmuls at an H100's rates, to rank it."""
    return 2 + max(least_bytes(fusion) / 3e6, operations_of(fusion) / 7e8)


def copying(traffic: int, library: Library) -> Limit:
    """The limit for moving `traffic` bytes: the faster of a memcpy and a one-op kernel."""
    half = random_array(dense(max(traffic // 8, 1), dtype=DataType.Float), library)
    memcpy = operator.methodcaller("clone" if isinstance(library, PyTorch) else "copy")

    def timers() -> list[Timer]:
        sets = rotation([half], library, traffic)
        return [device_timer(library, each, sets) for each in (memcpy, operator.neg)]

    return Limit("copy", f"a copy that moves {traffic:,} bytes", timers, min)


def _multiplying(matmuls: Sequence[Workload], library: Library) -> Limit:
    """The limit for some matmuls: the sum of the array library's times for them."""
    target, makers = device_of(library).target, []
    for job in (job for matmul in matmuls for job in matmul.jobs(target)):
        specs = (each for each in job.arguments if isinstance(each, ArraySpec))
        operands = [random_array(spec, library) for spec in specs]
        makers.append(functools.partial(_matmul_timer, job.problem.fusion, operands, library))
    name = "cuBLAS" if target.arch else "BLAS"
    if target.arch and isinstance(library, PyTorch) and all(each.name for each in matmuls):
        name = "cuDNN"
    work = "; ".join(map(_in_words, matmuls))
    description = f"{name} of {library.name} {library.module.__version__} on {work}"
    return Limit(name, description, lambda: [make() for make in makers], sum)


def _in_words(matmul: Workload) -> str:
    strides = (list(each.strides) for each in matmul.arguments if isinstance(each, ArraySpec))
    words = f"{matmul.name} {matmul.summary} with strides {' and '.join(map(str, strides))}".strip()
    return f"{words} in TF32" if matmul.allows_tf32 else words


def _matmul_timer(fusion: Fusion, operands: Sequence[Array], library: Library) -> Timer:
    sets = rotation(operands, library, least_bytes(fusion))
    whole = expr_eval.schedule(Problem(fusion, HOST), {})  # in one call, as eager code makes it
    return device_timer(library, link(whole, library), sets)


def _operands(matmul: Operation) -> list[ArraySpec]:
    """A matmul's two operands, with their axes in the order that `torch.matmul` takes.

    8-bit floats count as bfloat16, and groups as a batch of equal matmuls.
    """
    a, b, *others = matmul.tensor_inputs
    dtype = DataType.BFloat16 if a.dtype.is_float8 else a.dtype
    if matmul.is_grouped:
        (m, k), n, count = a.shape, b.shape[-1], others[0].size
        if b.rank == 3:
            count = min(count, m)
        m, k = (m // count, k) if b.rank == 3 else (m, max(k // count, 1))
        return [dense(count, m, k, dtype=dtype), dense(count, k, n, dtype=dtype)]
    specs = []
    for each, order in zip((a, b), operand_orders(matmul), strict=True):
        shape, strides = (tuple(part[n] for n in order) for part in (each.shape, each.strides))
        specs.append(replace(ArraySpec.of(each), dtype=dtype, shape=shape, strides=strides))
    return specs


def _bare(matmul: Operation) -> Workload:
    if matmul.is_convolution:
        operands = matmul.tensor_inputs
        fusion = extract(operands, [as_tensor(matmul.output)])
        name = f"convolution by {matmul.numbers}"
        bare = Workload(name, fusion, tuple(map(ArraySpec.of, operands)))
    else:
        bare = Workload.of("", operator.matmul, *_operands(matmul))
    is_tf32 = matmul.is_approximate and not matmul.scales
    return replace(bare, allows_tf32=Tf32.EVERYWHERE) if is_tf32 else bare
