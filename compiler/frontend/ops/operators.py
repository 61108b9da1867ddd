"""All the ops that both frontends offer."""

from __future__ import annotations

import math

from compiler.errors import ShapeError
from compiler.frontend.ops.attention import AttentionOps
from compiler.frontend.ops.elementwise import Handle
from compiler.frontend.ops.matmuls import MatmulOps
from compiler.frontend.ops.ordering import OrderingOps
from compiler.frontend.ops.rearranging import RearrangingOps
from compiler.frontend.ops.scatter import ScatterOps
from compiler.frontend.ops.windows import WindowOps
from compiler.ir.dtypes import Number


class Operators(
    AttentionOps[Handle],
    WindowOps[Handle],
    OrderingOps[Handle],
    ScatterOps[Handle],
    RearrangingOps[Handle],
    MatmulOps[Handle],
):
    def embedding_fwd(
        self,
        input: Handle,
        weight: Handle,
        padding_idx: Handle | int | None = None,
        max_norm: Handle | Number | None = None,
        norm_type: Handle | Number | None = None,
        scale_grad_by_freq: Handle | bool | None = None,
        sparse: Handle | bool | None = None,
    ) -> Handle:
        """Looks up the rows of `weight` that `input` names.

        Of the options, only `max_norm` and `norm_type` change a value. Unlike in PyTorch,
        `max_norm` never writes to `weight`.
        """
        rank, table_rank = (self._tensor("embedding_fwd", each).rank for each in (input, weight))
        if rank < 1 or table_rank != 2:
            raise ShapeError(
                f"embedding_fwd needs indices with 1 or more axes and a weight with 2, but they "
                f"have {rank} and {table_rank}"
            )
        rows = self._take(weight, input, 0)
        if max_norm is None:
            return rows
        dtype = self._operand(weight).dtype
        wide, power = self.cast(rows, dtype.widened), 2.0 if norm_type is None else norm_type
        norm = self._norm(self.abs(wide), power)
        scale = self.where(self.gt(norm, max_norm), self.truediv(max_norm, self.add(norm, 1e-7)), 1)
        return self.cast(self.mul(wide, scale), dtype)

    def _norm(self, sizes: Handle, power: Handle | Number) -> Handle:
        """The p-norm of absolute values, along the last axis.

        The powers 0, inf and -inf are limits, which the general formula does not give.
        """
        limits: dict[Number | None, Handle] = {
            math.inf: self.max(sizes, -1, True),
            -math.inf: self.min(sizes, -1, True),
            0: self.sum(self.sign(sizes), -1, True),
        }
        if (known := self._scalar("norm_type", power).constant) in limits:
            return limits[known]
        norm = self.pow(self.sum(self.pow(sizes, power), -1, True), self.truediv(1.0, power))
        for special, limit in limits.items() if known is None else ():
            norm = self.where(self.eq(power, special), limit, norm)
        return norm
