"""Random inputs of exactly the sizes, strides and alignment that a problem has."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace

import numpy as np

from autotune.errors import RunError
from autotune.locks import Turn
from autotune.measure.rotation import flat_array
from compiler.errors import DeviceError, OutOfRangeError
from compiler.heuristics.choose import by_rule
from compiler.heuristics.fusion_rules import SchedulerRules
from compiler.heuristics.problem import HOST, Problem
from compiler.ir.array_spec import ArraySpec
from compiler.ir.dtypes import Category, DataType
from compiler.ir.evaluate import evaluate, evaluate_values, inputs_of
from compiler.ir.graph import Fusion, Operation, Tensor, Value, operations_for
from compiler.ir.operations import viewed
from compiler.ir.ops.grouped import grouped_axes
from compiler.ir.ops.indexing import checks_indices, is_in_range
from compiler.ir.ops.record import Grouping, Tabulation
from compiler.ir.reference import Values
from compiler.ir.replay import extract
from compiler.launch.assemble import assemble
from compiler.launch.memory import plan_memory
from compiler.passes.materialize import Materialization
from compiler.passes.precision import float32_matmuls
from compiler.passes.segment import segment
from compiler.passes.unsupported import widen_unsupported
from compiler.runtime.arguments import device_of
from compiler.runtime.arrays import Array, CuPy, Library, NumPy, PyTorch
from compiler.runtime.build.toolchains import GET_CUDA
from compiler.runtime.checking import Checker
from compiler.runtime.runner import link

_LARGE_MATRIX = 2**22  # elements
_PERIOD = 1_000_003  # values repeat after this many; a prime, so a wrong index still shows


def default_library(on_gpu: bool, prefer_torch: bool = False) -> Library:
    """The array library to measure with: PyTorch or else CuPy on a GPU, and NumPy on the host.

    With `prefer_torch`, the host uses PyTorch too, if it is installed.
    """
    if (on_gpu or prefer_torch) and importlib.util.find_spec("torch"):
        import torch

        if not on_gpu or torch.cuda.is_available():
            return PyTorch(0 if on_gpu else None)
    if not on_gpu:
        return NumPy(None)
    if importlib.util.find_spec("cupy"):
        return CuPy(0)
    raise DeviceError(f"measuring on a GPU needs CuPy or a CUDA build of PyTorch: {GET_CUDA}")


@dataclass(frozen=True)
class _Storage:
    """The memory behind one array: `block`, repeated to `length`. The array starts at `offset`."""

    spec: ArraySpec
    block: Values
    length: int
    offset: int

    def on(self, library: Library) -> Array:
        block, rest = library.upload(self.block), self.length % len(self.block)
        flat = flat_array(self.length, self.spec.dtype, library)
        flat[: self.length - rest].reshape(-1, len(block))[...] = block
        flat[self.length - rest :] = block[:rest]
        return library.strided(flat, self.spec, self.offset)


class Draw:
    """One draw of a fusion's arguments, which can be placed on a device many times."""

    def __init__(
        self,
        fusion: Fusion,
        arguments: Sequence[object],
        seed: int,
        positive: bool,
        reach: float = 1.0,
    ) -> None:
        """Draws the values. Each index falls within the first `reach`, a fraction, of its axis."""
        rng = np.random.default_rng(seed)
        ranges = {
            each: replace(own, below=max(int(own.below * reach), 1))
            for each, own in _index_ranges(fusion, arguments).items()
        }
        scales = {viewed(each) for op in fusion.operations() for each in op.scales}

        def drawn(value: Value, spec: ArraySpec) -> _Storage:
            # With very unequal scales, checking would take the slow bounds on rounding.
            floats = (0.75, 1.0) if value in scales else (0.1, 0.9) if positive else None
            return _draw(spec, rng, floats, ranges.get(value))

        self._seeds = [seed] if fusion.seed else []
        self._arguments = [
            drawn(value, each) if isinstance(each, ArraySpec) else each
            for value, each in zip(fusion.inputs, arguments, strict=True)
        ]

    def on(self, library: Library) -> list[Array]:
        return [a.on(library) if isinstance(a, _Storage) else a for a in self._arguments]

    def for_the_evaluator(self) -> list[object]:
        return [*self.on(NumPy(None)), *self._seeds]


class Inputs:
    """Random inputs for a fusion, and the results that are expected of them.

    If some draw gives finite results, that draw is the one used.
    """

    def __init__(
        self,
        fusion: Fusion,
        arguments: Sequence[object],
        seed: int = 0,
        library: Library | None = None,
        turn: Turn = nullcontext,
    ) -> None:
        """Draws the inputs, and computes the expected results with the NumPy evaluator.

        Large matmuls would take that too long. If a `library` is given, such a fusion runs unfused
        on the library instead, unless it draws random numbers.
        """
        self._fusion, by_library = fusion, _has_large_matmul(fusion) and not fusion.seed
        for draw in _valid_draws(fusion, arguments, seed):
            self._draw = draw
            if library and by_library:
                unfused = _unfused(fusion, library)
                with turn(), _summing_in_float32(library):
                    self._expected = unfused(*self.on(library))
                    samples = [library.download(e.reshape(-1)[:_PERIOD]) for e in self._expected]
            else:
                self._expected = evaluate(fusion, self._draw.for_the_evaluator())
                samples = [each.flat[:_PERIOD] for each in self._expected]
            if all(np.isfinite(each).all() for each in samples):
                break

    def checker(self, library: Library) -> Checker:
        """A checker that compares a program's results with the expected ones."""
        return Checker(self._fusion, self._expected, library, self._draw.for_the_evaluator)

    def on(self, library: Library) -> list[Array]:
        return self._draw.on(library)


def _valid_draws(fusion: Fusion, arguments: Sequence[object], seed: int) -> Iterator[Draw]:
    """Yields draws that keep a fusion's indices in range: a signed one, then a positive one.

    Signed values test more, and positive ones suit roots and integer divisors. A program may add to
    an index, so ever smaller indices are tried until all stay in range.
    """
    operations, is_found = fusion.operations(), False
    lookups = [op for op in operations if op.is_gather or checks_indices(op)]
    divisors = [each for op in operations if isinstance(each := op.integer_divisor, Tensor)]
    ends = [op.output for op in operations if op.name == "group_end"]  # which raise if they are bad

    def is_valid(draw: Draw, divisors: Sequence[Value]) -> bool:
        if not (needed := [*(_indices(op)[0][0] for op in lookups), *divisors, *ends]):
            return True
        try:
            values = evaluate_values(needed, inputs_of(fusion, draw.for_the_evaluator()))
        except OutOfRangeError:
            return False
        are_inside = all(map(is_in_range, lookups, values))
        return are_inside and all(each.all() for each in values[len(lookups) :][: len(divisors)])

    for positive in (False, True):
        draws = (Draw(fusion, arguments, seed, positive, reach) for reach in (1, 1 / 2, 1 / 16, 0))
        if draw := next(
            (each for each in draws if is_valid(each, [] if positive else divisors)), None
        ):
            is_found = True
            yield draw
    if not is_found:
        raise RunError(
            "it computes indices that are out of range for all the inputs that were tried"
        )


def random_array(spec: ArraySpec, library: Library) -> Array:
    return _draw(spec, np.random.default_rng(0), floats=None, own=None).on(library)


def follow_tf32(fusion: Fusion, library: Library) -> None:
    """Sets PyTorch's TF32 flag as it was in the script that ran the fusion.

    CuPy needs nothing, since it reads its setting from the environment.
    """
    if isinstance(library, PyTorch) and library.gpu is not None:
        backends = library.module.backends
        for op in float32_matmuls(fusion):
            settings = backends.cudnn if op.is_convolution else backends.cuda.matmul
            settings.allow_tf32 = op.is_approximate


@contextmanager
def _summing_in_float32(library: Library) -> Iterator[None]:
    """Stops cuBLAS from rounding a split K's partial sums to 16 bits, which PyTorch allows."""
    names = [f"allow_{kind}_reduced_precision_reduction" for kind in ("bf16", "fp16")]
    with ExitStack() as restoring:
        for name in names if isinstance(library, PyTorch) else ():
            flags = library.module.backends.cuda.matmul
            restoring.callback(setattr, flags, name, getattr(flags, name))
            setattr(flags, name, False)
        yield


def _has_large_matmul(fusion: Fusion) -> bool:
    matmuls = (op for op in fusion.operations() if op.is_matmul)
    tensors = (
        value for op in matmuls for value in (*op.inputs, op.output) if isinstance(value, Tensor)
    )
    return any(each.dtype.is_floating and each.size > _LARGE_MATRIX for each in tensors)


def _unfused(fusion: Fusion, library: Library) -> Callable[..., list[Array]]:
    """The fusion as a function that leaves each matmul to the array library.

    The work between the matmuls runs in kernels with the rules' parameters.
    """
    fusion, rules = (
        extract(fusion.inputs, fusion.outputs),
        SchedulerRules(replace(HOST, has_mma=False)),
    )
    segments = segment(Materialization(widen_unsupported(fusion, rules), rules), rules)
    target = device_of(library).target
    parts = [(each, by_rule(Problem(each.fusion, target)).program) for each in segments]
    return link(plan_memory(assemble(fusion, parts)), library)


@dataclass(frozen=True)
class _Range:
    """The values that a tensor may have, if indices, bounds or offsets come from it."""

    below: int
    ascends: bool = False
    is_covering: bool = False  # whether its last is the greatest, so that every row has a group


def _index_ranges(fusion: Fusion, arguments: Sequence[object]) -> dict[Value, _Range]:
    """Indices stay within the shortest axis that they reach. Bounds and offsets ascend."""
    operations, sizes = fusion.operations(), dict[Value, int]()
    for index, size in (each for op in operations for each in _indices(op)):
        for each in _integers_behind([index]):
            sizes[each] = min(size, sizes.get(each, size))
    ranges = {each: _Range(size) for each, size in sizes.items()}
    for op in (op for op in reversed(operations) if op.is_ragged):
        terms, *bounds = op.tensor_inputs
        for each in _integers_behind(bounds):
            size = terms.shape[op.dims[0]]
            ranges[each] = _Range(min(size, sizes.get(each, size)), ascends=True)
    given = dict(zip(fusion.inputs, arguments, strict=True))
    for offsets, size in (each for op in operations for each in _offsets(op, given)):
        for each in _integers_behind([offsets]):
            ranges[each] = _Range(
                min(size + 1, sizes.get(each, size + 1)), ascends=True, is_covering=True
            )
    factors = (each for op in operations if op.is_matmul for each in op.inputs[:2])
    for op in (each for each in operations_for(factors) if each.name == "bitwise_right_shift"):
        for each in _integers_behind(op.tensor_inputs[:1]):  # packed weights use all their bits
            ranges.setdefault(each, _Range(2 ** min(8 * each.dtype.itemsize, 32)))
    return ranges


def _offsets(op: Operation, given: Mapping[Value, object]) -> list[tuple[Tensor, int]]:
    """An op's operand that holds the ends of groups, if any, with the size of their axis."""
    if op.is_grouped:
        return [(op.tensor_inputs[2], op.tensor_inputs[0].shape[grouped_axes(op)[0]])]
    size = given.get(op.inputs[2]) if op.name == "group_end" else None
    return [(op.tensor_inputs[0], size)] if isinstance(size, int) else []


def _indices(op: Operation) -> list[tuple[Tensor, int]]:
    """An op's operands that hold positions, each with the size of the axis that those are on."""
    tensors = op.tensor_inputs
    if op.is_scatter:
        return [(each, tensors[1].shape[d]) for each, d in zip(tensors[2:], op.dims, strict=True)]
    if op.is_gather:
        return [(tensors[1], tensors[0].shape[op.dims[0]])]
    return [(tensors[-1], op.numbers[0])] if isinstance(op.kind, Grouping | Tabulation) else []


def _integers_behind(tensors: Sequence[Tensor]) -> list[Tensor]:
    earlier = (each for op in operations_for(tensors) for each in op.tensor_inputs)
    return [each for each in (*tensors, *earlier) if each.dtype.category is Category.INTEGER]


def _draw(
    spec: ArraySpec,
    rng: np.random.Generator,
    floats: tuple[float, float] | None,
    own: _Range | None,
) -> _Storage:
    """Draws one array. With `floats`, those lie between its two ends, and integers are positive."""
    offset, length = spec.room
    count = min(length, _PERIOD)
    block: Values
    if own and own.ascends:
        block = np.sort(rng.integers(0, own.below, length))
        if own.is_covering:
            block[-1:] = own.below - 1
    elif own:  # indices span their axis, since a few small ones would all hit the cache
        block = rng.integers(0, own.below, count)
    elif spec.dtype is DataType.Bool:
        block = rng.random(count) < 0.5
    elif spec.dtype.is_complex:
        block = rng.standard_normal(count) + 1j * rng.standard_normal(count)
    elif spec.dtype.is_floating:
        block = rng.uniform(*floats, count) if floats else rng.standard_normal(count)
    else:
        block = rng.integers(1 if floats or spec.dtype.numpy.kind == "u" else -9, 10, count)
    return _Storage(spec, block.astype(spec.dtype.numpy), length, offset)
