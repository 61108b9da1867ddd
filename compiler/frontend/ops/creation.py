"""The ops of both frontends that make a tensor from numbers, random ones among them."""

from __future__ import annotations

import math
from collections.abc import Sequence

from compiler.errors import DTypeError, ProgramError
from compiler.frontend.ops.elementwise import Handle
from compiler.frontend.ops.movement import MovementOps, Size
from compiler.ir.dtypes import Category, DataType, Number
from compiler.ir.graph import Amount, Value
from compiler.ir.operations import apply, cast, compute, constant, size_of
from compiler.runtime.arrays import as_dtype


class CreationOps(MovementOps[Handle]):
    def full(
        self, shape: Sequence[Size[Handle]], fill_value: Handle | Number, dtype: object
    ) -> Handle:
        wanted = as_dtype(dtype)
        fill = cast(cast(self._fill("full's value", fill_value, wanted), wanted), wanted.widened)
        return self._result(
            cast(apply("full", [fill], fill.dtype, (), self._amounts(shape)), wanted)
        )

    def iota(
        self,
        length: Size[Handle],
        start: Handle | Number | None = None,
        step: Handle | Number | None = None,
        dtype: object = DataType.Int,
    ) -> Handle:
        wanted = as_dtype(dtype)
        if wanted is DataType.Bool or wanted.is_complex:
            raise DTypeError(f"iota counts in integers or floats, not in {wanted.value}")
        if (
            given_type := self._scalar("iota's length", length).dtype
        ).category is not Category.INTEGER:
            raise DTypeError(f"iota's length must be an integer, not {given_type.value}")
        working = wanted.widened if wanted.is_floating else DataType.Int
        values = cast(apply("iota", [], DataType.Int, amounts=[self._amount(length)]), working)
        for name, role, given in (("mul", "step", step), ("add", "start", start)):
            if given is None:
                continue
            scalar = self._scalar(f"iota's {role}", given)
            if not self._suits(given, wanted):
                kind = "a float" if scalar.dtype.is_floating else scalar.dtype.value
                raise DTypeError(f"iota's {role} is {kind}, and its dtype is {wanted.value}")
            number = 1 if scalar.constant is None else scalar.constant.real
            if not math.isfinite(number) or (role, number) == ("step", 0):
                raise ProgramError(f"iota's {role} cannot be {number}")
            values = apply(name, [values, cast(scalar, working)], working)
        return self._result(cast(values, wanted))

    def uniform(
        self,
        minval: Handle | Number,
        maxval: Handle | Number,
        shape: Sequence[Size[Handle]],
        *,
        rng_seed: Handle | int | None = None,
        rng_offset: Handle | int | None = None,
        dtype: object = DataType.Float,
    ) -> Handle:
        stream = self._stream(rng_seed, rng_offset)
        return self._uniform(minval, maxval, self._amounts(shape), stream, as_dtype(dtype))

    def normal(
        self,
        mean: Handle | Number,
        std: Handle | Number,
        shape: Sequence[Size[Handle]],
        *,
        rng_seed: Handle | int | None = None,
        rng_offset: Handle | int | None = None,
        dtype: object = DataType.Float,
    ) -> Handle:
        stream = self._stream(rng_seed, rng_offset)
        return self._normal(mean, std, self._amounts(shape), stream, as_dtype(dtype))

    def rand_like(self, arg: Handle) -> Handle:
        return self._uniform(0, 1, self._sizes_of(arg), [], self._operand(arg).dtype)

    def randn_like(self, arg: Handle) -> Handle:
        return self._normal(0, 1, self._sizes_of(arg), [], self._operand(arg).dtype)

    def _uniform(
        self, low: object, high: object, shape: list[Amount], stream: list[Value], dtype: DataType
    ) -> Handle:
        self._require_order("uniform's minval", low, high, "uniform's maxval")
        (draws,) = _draws(1, shape, stream, dtype)
        lowest, highest = (cast(self._scalar("a bound", each), draws.dtype) for each in (low, high))
        values = compute("add", compute("mul", draws, compute("sub", highest, lowest)), lowest)
        # Rounding may reach the upper bound, which is not to be drawn.
        values, highest = (cast(cast(each, dtype), draws.dtype) for each in (values, highest))
        is_top = apply("eq", [values, highest], DataType.Bool)
        return self._result(cast(compute("where", is_top, lowest, values), dtype))

    def _normal(
        self, mean: object, std: object, shape: list[Amount], stream: list[Value], dtype: DataType
    ) -> Handle:
        """Normal random numbers, by the Box-Muller transform."""
        self._require_order("0", 0, std, "normal's std")
        first, second = _draws(2, shape, stream, dtype)
        centre, spread, one, minus_two, turn = (
            cast(self._scalar("a mean or a deviation", each), first.dtype)
            for each in (mean, std, 1, -2, math.tau)
        )
        radius = compute(
            "sqrt", compute("mul", compute("log", compute("sub", one, first)), minus_two)
        )
        standard = compute("mul", radius, compute("cos", compute("mul", second, turn)))
        return self._result(cast(compute("add", compute("mul", standard, spread), centre), dtype))

    def _require_order(self, low_name: str, low: object, high: object, high_name: str) -> None:
        lower, higher = self._scalar(low_name, low).constant, self._scalar(high_name, high).constant
        if lower is not None and higher is not None and not lower.real <= higher.real:
            raise ProgramError(f"{high_name} is {higher}, which is below {lower}")

    def _stream(self, seed: object, offset: object) -> list[Value]:
        """The operands of a `philox` op: the user's seed and offset, or none."""
        if (seed is None) != (offset is None):
            raise ProgramError("give both rng_seed and rng_offset, or neither")
        given = [self._scalar("a seed or an offset", n) for n in (seed, offset) if n is not None]
        if any(scalar.dtype.category is not Category.INTEGER for scalar in given):
            raise DTypeError("rng_seed and rng_offset must be integers")
        return [cast(scalar, DataType.Int) for scalar in given]

    def _sizes_of(self, arg: object) -> list[Amount]:
        tensor = self._tensor("a random op", arg)
        sizes = enumerate(axis.size for axis in tensor.axes)
        return [size_of(tensor, place) if size is None else size for place, size in sizes]


def _draws(count: int, shape: list[Amount], stream: list[Value], dtype: DataType) -> list[Value]:
    """Independent tensors, uniform in [0, 1). A float32 has 24 random bits, and a float64 48."""
    if not dtype.is_floating:
        raise DTypeError(f"a random op makes floats, not {dtype.value}")
    total = count * (2 if dtype is DataType.Double else 1)
    if total == 1:
        return [apply("philox", stream, DataType.Float, (), shape)]
    stacked = apply("philox", stream, DataType.Float, (), [total, *shape])
    draws = [
        cast(apply("select", [stacked], DataType.Float, [0], [n]), dtype.widened)
        for n in range(total)
    ]
    if dtype is not DataType.Double:
        return draws
    fine = [compute("mul", each, constant(2.0**-24)) for each in draws[count:]]
    return [compute("add", *pair) for pair in zip(draws, fine, strict=False)]
