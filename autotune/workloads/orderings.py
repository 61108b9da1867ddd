"""Programs with scans, selections and scatters, each followed by the same in PyTorch."""

from __future__ import annotations

from autotune.workloads.programs import functional, torch
from compiler import DataType, ops
from compiler.frontend.traced import Traced
from compiler.runtime.arrays import Array


def gated_cumsum(a: Traced, b: Traced, dims: tuple[int]) -> Traced:
    return ops.cumsum(a * b, *dims)


def torch_gated_cumsum(a: Array, b: Array, dims: tuple[int]) -> Array:
    return (a * b).cumsum(*dims)


def cumsum(x: Traced, dims: tuple[int]) -> Traced:
    return ops.cumsum(x, *dims)


def torch_cumsum(x: Array, dims: tuple[int]) -> Array:
    return x.cumsum(*dims)


def returns(rewards: Traced) -> Traced:
    """The sum of what is still to come, which is also a running sum's gradient."""
    return ops.flip(ops.cumsum(ops.flip(rewards, 1), 1), 1)


def torch_returns(rewards: Array) -> Array:
    return rewards.flip(1).cumsum(1).flip(1)


def ray_weights(density: Traced) -> Traced:
    return ops.cumprod(ops.sigmoid(density), 1) * density


def torch_ray_weights(density: Array) -> Array:
    return density.sigmoid().cumprod(1) * density


def drawdown(prices: Traced) -> Traced:
    return ops.cummax(prices, 1) - prices


def torch_drawdown(prices: Array) -> Array:
    return prices.cummax(1).values - prices


def log_partitions(scores: Traced) -> Traced:
    return ops.logcumsumexp(scores, 1)


def torch_log_partitions(scores: Array) -> Array:
    return scores.logcumsumexp(1)


def distribution(logits: Traced) -> Traced:
    return ops.cumsum(ops.softmax(logits, 1), 1)


def torch_distribution(logits: Array) -> Array:
    return logits.softmax(1).cumsum(1)


def routed(logits: Traced, count: tuple[int]) -> tuple[Traced, Traced]:
    shares, experts = ops.topk(ops.softmax(logits.to(DataType.Float), 1), *count)
    return (shares / ops.sum(shares, 1, True)).to(logits.dtype), experts


def torch_routed(logits: Array, count: tuple[int]) -> tuple[Array, Array]:
    shares, experts = logits.float().softmax(1).topk(*count)
    return (shares / shares.sum(1, True)).to(logits.dtype), experts


def likeliest(logits: Traced, count: tuple[int]) -> tuple[Traced, Traced]:
    best, tokens = ops.topk(logits, *count)
    return ops.softmax(best * 1.25, 1), tokens


def torch_likeliest(logits: Array, count: tuple[int]) -> tuple[Array, Array]:
    best, tokens = logits.topk(*count)
    return (best * 1.25).softmax(1), tokens


def nearest(distances: Traced, count: tuple[int]) -> tuple[Traced, Traced]:
    return ops.topk(distances, *count, largest=False)


def torch_nearest(distances: Array, count: tuple[int]) -> Array:
    return tuple(distances.topk(*count, largest=False))


def sorted_rows(x: Traced) -> tuple[Traced, Traced]:
    return ops.sort(x, 1)


def torch_sorted_rows(x: Array) -> Array:
    return tuple(x.sort(dim=1, stable=True))


def messages(nodes: Traced, sources: Traced, targets: Traced, weights: Traced) -> Traced:
    zeros = ops.full(nodes.shape, 0, nodes.dtype)
    return ops.index_add(zeros, 0, targets, nodes[sources] * weights[:, None])


def torch_messages(nodes: Array, sources: Array, targets: Array, weights: Array) -> Array:
    return torch().zeros_like(nodes).index_add(0, targets, nodes[sources] * weights[:, None])


def embedding_gradient(grad: Traced, tokens: Traced, rows: tuple[int]) -> Traced:
    return ops.index_add(ops.full([*rows, grad.shape[1]], 0, grad.dtype), 0, tokens, grad)


def torch_embedding_gradient(grad: Array, tokens: Array, rows: tuple[int]) -> Array:
    return torch().ops.aten.embedding_dense_backward(grad, tokens, *rows, -1, False)


def padded_gradient(grad: Traced, tokens: Traced, rows: tuple[int]) -> Traced:
    """The same where half of the tokens are one and the same, as padding is."""
    return embedding_gradient(grad, tokens * (tokens & 1), rows)


def torch_padded_gradient(grad: Array, tokens: Array, rows: tuple[int]) -> Array:
    return torch_embedding_gradient(grad, tokens * (tokens & 1), rows)


def combined(hidden: Traced, outputs: Traced, tokens: Traced, shares: Traced) -> Traced:
    return ops.index_add(hidden, 0, tokens, outputs * shares[:, None])


def torch_combined(hidden: Array, outputs: Array, tokens: Array, shares: Array) -> Array:
    return hidden.index_add(0, tokens, outputs * shares[:, None])


def scatter_add(x: Traced, index: Traced, values: Traced) -> Traced:
    return ops.scatter_add(x, -1, index, values)


def torch_scatter_add(x: Array, index: Array, values: Array) -> Array:
    return x.scatter_add(-1, index, values)


def largest_messages(nodes: Traced, targets: Traced, values: Traced) -> Traced:
    return ops.scatter_reduce(nodes, 0, ops.expand(targets[:, None], values.shape), values, "amax")


def torch_largest_messages(nodes: Array, targets: Array, values: Array) -> Array:
    return nodes.scatter_reduce(0, targets[:, None].expand_as(values), values, "amax")


def replaced_rows(x: Traced, index: Traced, rows: Traced) -> Traced:
    """Each index picks one of four rows, so that no two are equal."""
    return ops.index_copy(x, 0, ops.iota(index.shape[0]) * 4 + index % 4, rows)


def torch_replaced_rows(x: Array, index: Array, rows: Array) -> Array:
    return x.index_copy(0, torch().arange(len(index), device=x.device) * 4 + index % 4, rows)


def histogram(x: Traced, bins: tuple[int]) -> Traced:
    return ops.histc(x, *bins, -3, 3)


def torch_histogram(x: Array, bins: tuple[int]) -> Array:
    return x.histc(*bins, -3, 3)


def bags(table: Traced, index: Traced, length: tuple[int]) -> Traced:
    """The mean of bags that have about this `length`."""
    starts = ops.iota(index.shape[0] // length[0], 0, *length)
    return ops.embedding_bag(index, table, starts - starts * 7 % (length[0] - 1))


def torch_bags(table: Array, index: Array, length: tuple[int]) -> Array:
    starts = torch().arange(index.shape[0] // length[0], device=index.device) * length[0]
    return functional().embedding_bag(index, table, starts - starts * 7 % (length[0] - 1))
