"""A Llama decoder layer's two passes as one `FusionDefinition`, in the ops that Thunder prints.

Attention is left out: its result and its three gradients are inputs, and its operands are outputs.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from autotune.workloads.workload import Workload, dense
from compiler import DataType, FusionDefinition, Val
from compiler.ir.array_spec import ArraySpec
from compiler.runtime.arrays import Array

SUITE = "definition"
_EPSILON = 1e-5


@dataclass(frozen=True)
class Layer:
    """The sizes and the dtype of one decoder layer."""

    batch: int
    tokens: int
    width: int
    hidden: int
    heads: int
    kv_heads: int
    dtype: DataType = DataType.BFloat16

    @property
    def depth(self) -> int:
        return self.width // self.heads

    def arguments(self) -> list[ArraySpec]:
        """The arguments of `in_pytorch`. Attention's are stored with heads inside tokens."""
        batch, tokens, width, hidden = self.batch, self.tokens, self.width, self.hidden
        shared = self.kv_heads * self.depth
        weights = [(width,), (width, width), (shared, width), (shared, width), (width, width)]
        weights += [(width,), (hidden, width), (hidden, width), (width, hidden)]
        shapes = [(batch, tokens, width)] * 2 + [(batch, tokens, self.depth)] * 2 + weights
        by_head = ArraySpec(
            self.dtype,
            (batch, self.heads, tokens, self.depth),
            (tokens * width, self.depth, width, 1),
        )
        return [by_head] * 4 + [dense(*shape, dtype=self.dtype) for shape in shapes]


LAYERS = {
    "llama_1b_layer": Layer(2, 2048, 2048, 8192, 32, 8),
    "llama_1b_layer_short": Layer(1, 512, 2048, 8192, 32, 8),
    "llama_8b_layer": Layer(1, 4096, 4096, 14336, 32, 8),
}


def suite() -> list[Workload]:
    return [
        Workload(name, define(layer)._fusion, tuple(layer.arguments()), peer=in_pytorch)
        for name, layer in LAYERS.items()
    ]


def in_pytorch(*arguments: Array) -> tuple[Array, ...]:
    """The forward pass as transformers has it, and the gradients by PyTorch's own rules."""
    import torch
    from torch.nn.functional import linear, silu

    attended, d_q, d_k, d_v, x, d_y, cos, sin, *weights = arguments
    (batch, heads, tokens, depth), cos, sin = attended.shape, cos[:, None], sin[:, None]

    def normalized(x: Array, weight: Array) -> Array:
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        return weight * (wide * (wide.pow(2).mean(-1, True) + _EPSILON).rsqrt()).to(x.dtype)

    def rotated(x: Array) -> Array:
        return x * cos + torch.cat([-x[..., depth // 2 :], x[..., : depth // 2]], -1) * sin

    def repeated(x: Array) -> Array:
        return x[:, :, None].expand(-1, -1, heads // x.shape[1], -1, -1).reshape(attended.shape)

    def forward(attended: Array, x: Array, *weights: Array) -> tuple[Array, ...]:
        first, *qkv, out, second, gate, up, down = weights
        h = normalized(x, first)
        q, k, v = (linear(h, each).view(batch, tokens, -1, depth).transpose(1, 2) for each in qkv)
        x = x + linear(attended.transpose(1, 2).reshape(x.shape), out)
        h = normalized(x, second)
        y = x + linear(silu(linear(h, gate)) * linear(h, up), down)
        return rotated(q), repeated(rotated(k)), repeated(v), y

    results, backward = torch.func.vjp(forward, attended, x, *weights)
    return *results, *backward((d_q, d_k, d_v, d_y))


def define(layer: Layer) -> FusionDefinition:
    """The layer's forward and backward passes, with the arguments and results of `in_pytorch`."""
    with FusionDefinition() as fd:
        attended, d_q, d_k, d_v, x, d_y, cos, sin, *weights = (
            fd.define_tensor(
                sizes=each.shape, strides=each.strides, dtype=each.dtype, static_sizes=True
            )
            for each in layer.arguments()
        )
        first, w_q, w_k, w_v, w_out, second, w_gate, w_up, w_down = weights
        p, ops = _Primitives(fd, layer), fd.ops

        h, rstd = p.rms_norm(x, first)
        q, k, v = (p.split_heads(ops.linear(h, each)) for each in (w_q, w_k, w_v))
        q, k, v = p.rope(q, cos, sin), p.repeat(p.rope(k, cos, sin)), p.repeat(v)
        joined = p.join_heads(attended)
        middle = p.rounded("add", x, ops.linear(joined, w_out))
        g, middle_rstd = p.rms_norm(middle, second)
        gate, up = ops.linear(g, w_gate), ops.linear(g, w_up)
        sigmoid = ops.reciprocal(ops.add(1.0, ops.exp(ops.neg(p.wide(gate)))))
        activated = p.rounded("mul", gate, sigmoid)
        gated = p.rounded("mul", activated, up)
        y = p.rounded("add", middle, ops.linear(gated, w_down))

        d_gated, d_down = p.linear_backward(d_y, gated, w_down)
        slope = ops.mul(sigmoid, ops.add(1.0, ops.mul(p.wide(gate), ops.sub(1.0, sigmoid))))
        d_gate = p.rounded("mul", p.rounded("mul", d_gated, up), slope)
        by_gate, d_w_gate = p.linear_backward(d_gate, g, w_gate)
        by_up, d_w_up = p.linear_backward(p.rounded("mul", d_gated, activated), g, w_up)
        d_g = p.rounded("add", by_gate, by_up)
        by_norm, d_second = p.rms_norm_backward(d_g, middle, second, middle_rstd)
        d_middle = p.rounded("add", d_y, by_norm)
        d_joined, d_out = p.linear_backward(d_middle, joined, w_out)
        turned = [p.rope_backward(each, cos, sin) for each in (d_q, p.repeat_backward(d_k))]
        (by_q, d_w_q), (by_k, d_w_k), (by_v, d_w_v) = (
            p.linear_backward(p.join_heads(grad), h, weight)
            for grad, weight in zip([*turned, p.repeat_backward(d_v)], (w_q, w_k, w_v), strict=True)
        )
        d_h = p.rounded("add", p.rounded("add", by_v, by_k), by_q)
        by_norm, d_first = p.rms_norm_backward(d_h, x, first, rstd)
        d_x = p.rounded("add", d_middle, by_norm)

        d_weights = d_first, d_w_q, d_w_k, d_w_v, d_out, d_second, d_w_gate, d_w_up, d_down
        for output in (q, k, v, y, p.split_heads(d_joined), d_x, *d_weights):
            fd.add_output(output)
    return fd


def _shape(tensor: Val) -> list[int]:
    return [axis.known_size for axis in tensor._value.axes]  # type: ignore[union-attr]


class _Primitives:
    """The layer's parts, spelled out as Thunder would.

    Each operand is broadcast and widened explicitly, and the result of each PyTorch op is rounded.
    """

    def __init__(self, fd: FusionDefinition, layer: Layer) -> None:
        self._ops, self._layer = fd.ops, layer
        self._rows = [layer.batch, layer.tokens, layer.width]

    def wide(self, x: Val) -> Val:
        return self._call("cast", x, self._layer.dtype.widened)

    def rounded(self, name: str, *operands: Val) -> Val:
        return self._call("cast", self._call(name, *map(self.wide, operands)), self._layer.dtype)

    def rms_norm(self, x: Val, weight: Val) -> tuple[Val, Val]:
        ops = self._ops
        mean = ops.mul(self._row_sum(ops.pow(self.wide(x), 2.0)), ops.reciprocal(self._layer.width))
        rstd = ops.rsqrt(ops.add(mean, _EPSILON))
        unit = self.rounded("mul", x, self._stretch(rstd, self._rows))
        return self.rounded("mul", ops.broadcast_in_dim(weight, self._rows, [2]), unit), rstd

    def rms_norm_backward(self, grad: Val, x: Val, weight: Val, rstd: Val) -> tuple[Val, Val]:
        ops, scale = self._ops, self._stretch(rstd, self._rows)
        terms = self.rounded("mul", grad, self.rounded("mul", x, scale))
        d_weight = ops.cast(ops.sum(self.wide(terms), [0, 1]), self._layer.dtype)
        d_unit = self.wide(self.rounded("mul", grad, ops.broadcast_in_dim(weight, self._rows, [2])))
        d_rstd = self._row_sum(ops.mul(d_unit, self.wide(x)))
        d_mean = ops.mul(ops.mul(d_rstd, -0.5), ops.pow(rstd, 3.0))
        d_square = self._stretch(ops.mul(d_mean, ops.reciprocal(self._layer.width)), self._rows)
        by_mean = ops.mul(ops.mul(d_square, 2.0), self.wide(x))
        return self.rounded("add", ops.mul(d_unit, scale), by_mean), d_weight

    def linear_backward(self, grad: Val, x: Val, weight: Val) -> tuple[Val, Val]:
        ops, rows = self._ops, self._layer.batch * self._layer.tokens
        grad, flat = (ops.reshape(each, [rows, _shape(each)[-1]]) for each in (grad, x))
        d_x = ops.reshape(ops.matmul(grad, weight), _shape(x))
        return d_x, ops.matmul(ops.permute(grad, [1, 0]), flat)

    def split_heads(self, x: Val) -> Val:
        *rows, width = _shape(x)
        heads = self._call("reshape", x, [*rows, width // self._layer.depth, self._layer.depth])
        return self._call("permute", heads, [0, 2, 1, 3])

    def join_heads(self, x: Val) -> Val:
        moved = self._call("permute", x, [0, 2, 1, 3])
        return self._call("reshape", moved, [*_shape(moved)[:2], math.prod(_shape(moved)[2:])])

    def rope(self, x: Val, cos: Val, sin: Val) -> Val:
        front, back = self._halves(x)
        turned = self._ops.cat([self.rounded("neg", back), front], dim=-1)
        return self.rounded("add", self._by_table(x, cos), self._by_table(turned, sin))

    def rope_backward(self, grad: Val, cos: Val, sin: Val) -> Val:
        (front, back), half = self._halves(self._by_table(grad, sin)), self._layer.depth // 2
        total = self._by_table(grad, cos)
        for part, widths in ((back, [0, half]), (self.rounded("neg", front), [half, 0])):
            total = self.rounded("add", total, self._ops.pad(part, [*widths, *[0] * 6], 0.0))
        return total

    def repeat(self, x: Val) -> Val:
        (batch, groups, *rest), heads = _shape(x), self._layer.heads
        lone = self._ops.broadcast_in_dim(x, [batch, groups, 1, *rest], [0, 1, 3, 4])
        spread = self._stretch(lone, [batch, groups, heads // groups, *rest])
        return self._call("reshape", spread, [batch, heads, *rest])

    def repeat_backward(self, grad: Val) -> Val:
        (batch, heads, *rest), groups = _shape(grad), self._layer.kv_heads
        spread = self._ops.reshape(grad, [batch, groups, heads // groups, *rest])
        return self._call("cast", self._ops.sum(self.wide(spread), [2]), self._layer.dtype)

    def _by_table(self, x: Val, table: Val) -> Val:
        batch, *rest = _shape(table)
        lone = self._ops.broadcast_in_dim(table, [batch, 1, *rest], [0, 2, 3])
        return self.rounded("mul", x, self._stretch(lone, _shape(x)))

    def _halves(self, x: Val) -> list[Val]:
        *rows, depth = _shape(x)
        bounds = (0, depth // 2), (depth // 2, depth)
        return [self._ops.slice(x, [0, 0, 0, a], [*rows, b], [1] * 4) for a, b in bounds]

    def _row_sum(self, x: Val) -> Val:
        return self._call("broadcast_in_dim", self._ops.sum(x, [2]), [*self._rows[:2], 1], [0, 1])

    def _stretch(self, x: Val, shape: Sequence[int]) -> Val:
        return self._call("broadcast_in_dim", x, shape, list(range(len(shape))))

    def _call(self, name: str, *arguments: object) -> Val:
        result: Val = getattr(self._ops, name)(*arguments)
        return result
