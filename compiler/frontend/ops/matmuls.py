"""`scaled_mm` and `grouped_mm`, for both frontends."""

from __future__ import annotations

from compiler.errors import ArgumentTypeError, DTypeError, MissingError, ShapeError
from compiler.frontend.ops.elementwise import Handle, accumulated_type
from compiler.frontend.ops.movement import MovementOps
from compiler.ir.building import (
    along,
    counting,
    looked_up,
    moved,
    padded,
    pointwise,
    reshaped,
    sliced,
)
from compiler.ir.dtypes import DataType, Number
from compiler.ir.graph import Amount, Tensor
from compiler.ir.operations import apply_to_tensors, cast_tensor, size_of
from compiler.ir.shapes import format_shape
from compiler.runtime.arrays import as_dtype


class MatmulOps(MovementOps[Handle]):
    def scaled_mm(
        self,
        mat1: Handle,
        mat2: Handle,
        scale1: Handle,
        scale2: Handle,
        alpha: Handle | Number | None = None,
        bias: Handle | None = None,
        beta: Handle | Number | None = None,
        dtype: object = DataType.BFloat16,
        output_block_scale_size: int = 0,
        output_block_scale_dtype: object = DataType.BFloat16,
        output_gamma: bool = False,
        *,
        fast_accum: bool = False,
    ) -> tuple[Handle, None, None]:
        """nvFuser's: `alpha` times the matmul of scaled 8-bit floats, plus `beta` times `bias`."""
        wanted = _result_type("scaled_mm", dtype, output_block_scale_size, output_gamma)
        operands = [self._stored("scaled_mm", each) for each in (mat1, mat2)]
        operands += (_as_matrix(self._scales("scaled_mm", each)) for each in (scale1, scale2))
        is_whole = alpha is None and beta is None
        if is_whole and bias is not None and self._tensor("scaled_mm", bias).rank == 1:
            operands, bias = [*operands, self._stored("scaled_mm", bias)], None
        is_rounded = is_whole and bias is None and wanted.is_float16
        sums = apply_to_tensors("scaled_matmul", operands, wanted if is_rounded else DataType.Float)
        assert sums.definition is not None
        sums.definition.is_approximate = bool(fast_accum)
        return self._with_bias(self._result(sums), alpha, bias, beta, wanted), None, None

    def grouped_mm(
        self,
        mat1: Handle,
        mat2: Handle,
        offsets: Handle,
        scale1: Handle | None = None,
        scale2: Handle | None = None,
        alpha: Handle | Number | None = None,
        bias: Handle | None = None,
        beta: Handle | Number | None = None,
        dtype: object = DataType.BFloat16,
        output_block_scale_size: int = 0,
        output_block_scale_dtype: object = DataType.BFloat16,
        output_gamma: bool = False,
        *,
        fast_accum: bool = False,
    ) -> Handle | tuple[Handle, None, None]:
        """`torch._grouped_mm`. With scales, it takes and returns what `scaled_mm` does."""
        a, b = (self._stored("grouped_mm", each) for each in (mat1, mat2))
        if not ({a.rank, b.rank} <= {2, 3} and a.rank + b.rank < 6):
            raise ShapeError(
                f"grouped_mm needs a matrix, and a matrix or a batch of them, but got sizes "
                f"{format_shape(a.axes)} and {format_shape(b.axes)}: use matmul for two batches"
            )
        if not (a.dtype.is_floating and b.dtype.is_floating):
            raise DTypeError(f"grouped_mm takes floats, not {a.dtype.value} and {b.dtype.value}")
        if is_flipped := a.rank == 3:  # its groups are of columns, which are the transpose's rows
            a, b = moved("permute", b, [1, 0]), moved("permute", a, [0, 2, 1])
            scale1, scale2 = scale2, scale1
        ends = _checked(self._indices("grouped_mm", offsets), a, dim=int(b.rank == 2))
        sums = apply_to_tensors("grouped_matmul", [a, b, ends], accumulated_type(a.dtype))
        assert sums.definition is not None
        sums.definition.is_approximate = bool(fast_accum) and a.dtype.is_float8
        if scale1 is None or scale2 is None:
            if any(each is not None for each in (scale1, scale2, alpha, bias, beta)):
                raise ArgumentTypeError("grouped_mm takes both scales, or only its first three")
            return self._accumulated(_laid_out(sums, is_flipped), a.dtype)
        wanted = _result_type("grouped_mm", dtype, output_block_scale_size, output_gamma)
        scales = (self._scales("grouped_mm", each) for each in (scale1, scale2))
        scaled = self._result(_laid_out(_scaled(sums, ends, *scales), is_flipped))
        return self._with_bias(scaled, alpha, bias, beta, wanted), None, None

    def _scales(self, name: str, scales: Handle) -> Tensor:
        if not (tensor := self._stored(name, scales)).dtype.is_floating:
            raise DTypeError(f"{name}'s scales must be floats, not {tensor.dtype.value}")
        return cast_tensor(tensor, DataType.Float)

    def _with_bias(
        self,
        sums: Handle,
        alpha: Handle | Number | None,
        bias: Handle | None,
        beta: Handle | Number | None,
        dtype: DataType,
    ) -> Handle:
        sums = sums if alpha is None else self.mul(sums, alpha)
        if bias is not None:
            wide = self.cast(bias, DataType.Float)
            sums = self.add(sums, wide if beta is None else self.mul(wide, beta))
        return self.cast(sums, dtype)


def _result_type(name: str, dtype: object, block_size: int, gives_gamma: bool) -> DataType:
    if block_size or gives_gamma:
        raise MissingError(
            f"{name} gives no block scales or gamma of its result: compute them with other ops"
        )
    if not (wanted := as_dtype(dtype)).is_floating:
        raise DTypeError(f"{name}'s result is a float, and not {wanted.value}")
    return wanted


def _as_matrix(scales: Tensor) -> Tensor:
    """A lone scale may have fewer than two axes. Any vector of them is refused as ambiguous."""
    is_lone = scales.rank < 2 and all(axis.size in (1, None) for axis in scales.axes)
    return reshaped(scales, [1, 1]) if is_lone else scales


def _checked(offsets: Tensor, divided: Tensor, dim: int) -> Tensor:
    """The offsets as int32, from a kernel that reports any which decrease or pass an axis's end."""
    if offsets.rank != 1:
        raise ShapeError(f"grouped_mm's offsets are a vector, not {format_shape(offsets.axes)}")
    ends = cast_tensor(offsets, DataType.Int)
    operands = ends, padded(ends, 0, 1, -1, 0), size_of(divided, dim)
    return cast_tensor(apply_to_tensors("group_end", operands, ends.dtype), DataType.Int32)


def _scaled(sums: Tensor, ends: Tensor, of_rows: Tensor, of_columns: Tensor) -> Tensor:
    """A grouped matmul times a scale for each row, and one for each column of each group."""
    axes = (ends, 0), (sums, sums.rank - 2), (sums, sums.rank - 1)
    count, height, width = (1 if x.axes[dim].size == 1 else size_of(x, dim) for x, dim in axes)
    if sums.rank == 3:
        of_rows = reshaped(of_rows, [count, height, 1])
        of_columns = reshaped(of_columns, [count, 1, width])
    else:
        of_rows = reshaped(of_rows, [height, 1])
        of_columns = looked_up(reshaped(of_columns, [count, width]), _groups_of_rows(ends, height))
    return pointwise(
        "mul", pointwise("mul", cast_tensor(sums, DataType.Float), of_rows), of_columns
    )


def _groups_of_rows(ends: Tensor, height: Amount) -> Tensor:
    """Each row's group. The rows after the last one count as its own."""
    have_ended = pointwise("le", along(sliced(ends, 0, 0, -1), 1, 2), counting(height, 0, 2))
    return moved("sum", cast_tensor(have_ended, DataType.Int32), [1])


def _laid_out(sums: Tensor, is_flipped: bool) -> Tensor:
    return moved("contiguous", moved("permute", sums, [1, 0])) if is_flipped else sums
