"""Everyday functions, written for NumPy, CuPy or PyTorch alone, each with its arguments' shapes.

The array functions take `xp`, which is `numpy` or `cupy`. A shape is for a length `n`.
"""

import math

import torch
from torch.nn import functional


def array_functions(xp):
    def heat_step(u):
        new = u.copy()
        new[1:-1, 1:-1] += 0.1 * (
            u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]
        )
        return new

    def periodic_laplacian(u):
        return xp.roll(u, 1, 0) + xp.roll(u, -1, 0) + xp.roll(u, 1, 1) + xp.roll(u, -1, 1) - 4 * u

    def sobel(image):
        p = xp.pad(image, 1, mode="edge")
        down = p[:-2] + 2 * p[1:-1] + p[2:]
        across = p[:, :-2] + 2 * p[:, 1:-1] + p[:, 2:]
        return xp.hypot(down[:, 2:] - down[:, :-2], across[2:] - across[:-2])

    def pairwise_distances(a, b):
        return xp.sqrt(((a[:, None, :] - b[None, :, :]) ** 2).sum(axis=-1))

    def haversine(lat1, lon1, lat2, lon2):
        rise, turn = xp.sin((lat2 - lat1) / 2), xp.sin((lon2 - lon1) / 2)
        half_chord = rise**2 + xp.cos(lat1) * xp.cos(lat2) * turn**2
        return 2 * 6371 * xp.arcsin(xp.sqrt(half_chord))

    def cosine_similarity(a, b):
        return (a * b).sum(axis=1) / (xp.linalg.norm(a, axis=1) * xp.linalg.norm(b, axis=1))

    def huber_loss(guess, truth):
        error = xp.abs(guess - truth)
        return xp.where(error < 0.5, 0.5 * error**2, 0.5 * (error - 0.25)).mean()

    def log_softmax(x):
        shifted = x - x.max(axis=-1, keepdims=True)
        return shifted - xp.log(xp.exp(shifted).sum(axis=-1, keepdims=True))

    def standardize(x):
        return (x - x.mean(axis=0)) / (x.std(axis=0) + 1e-6)

    def gumbel_sample(logits, uniform):
        return xp.argmax(logits - xp.log(-xp.log(uniform)), axis=-1)

    def normal_cdf(x):
        k = 1 / (1 + 0.2316419 * xp.abs(x))
        series = k * (
            0.3193815 + k * (-0.3565638 + k * (1.781478 + k * (-1.821256 + k * 1.330274)))
        )
        tail = series * xp.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)
        return xp.where(x > 0, 1 - tail, tail)

    def black_scholes(spot, strike, years):
        rate, volatility = 0.02, 0.3
        spread = volatility * xp.sqrt(years)
        d1 = (xp.log(spot / strike) + (rate + 0.5 * volatility**2) * years) / spread
        return spot * normal_cdf(d1) - strike * xp.exp(-rate * years) * normal_cdf(d1 - spread)

    def drawdown_of_returns(returns):
        path = xp.cumsum(xp.log1p(returns - 0.5), axis=1)
        return xp.clip(path.max(axis=1) - path[:, -1], 0, 50)

    return {
        heat_step: lambda n: [(n, n)],
        periodic_laplacian: lambda n: [(n, n)],
        sobel: lambda n: [(n, n)],
        pairwise_distances: lambda n: [(n, 3), (n + 1, 3)],
        haversine: lambda n: [(n * n,)] * 4,
        cosine_similarity: lambda n: [(8 * n, n // 8)] * 2,
        huber_loss: lambda n: [(n * n,)] * 2,
        log_softmax: lambda n: [(n, n)],
        standardize: lambda n: [(8 * n, n // 8)],
        gumbel_sample: lambda n: [(n, n)] * 2,
        black_scholes: lambda n: [(n * n,)] * 3,
        drawdown_of_returns: lambda n: [(n, n)],
    }


def rms_norm(x, weight):
    wide = x.float()
    return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-5) * weight).to(x.dtype)


def layer_norm(x, weight, bias):
    wide = x.float()
    centred = wide - wide.mean(-1, keepdim=True)
    rstd = torch.rsqrt(centred.square().mean(-1, keepdim=True) + 1e-5)
    return (centred * rstd * weight + bias).to(x.dtype)


def swiglu(gate, up):
    return functional.silu(gate) * up


def rope(q, k, cos, sin):
    def rotated(x):
        first, second = x.chunk(2, dim=-1)
        return x * cos + torch.cat((-second, first), dim=-1) * sin

    return rotated(q), rotated(k)


def cross_entropy(logits, labels):
    wide = logits.float()
    return (wide.logsumexp(-1) - wide.gather(-1, labels[:, None]).squeeze(-1)).mean()


def focal_loss(logits, targets):
    p = logits.sigmoid()
    loss = functional.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    return (loss * (1 - (p * targets + (1 - p) * (1 - targets))) ** 2).mean()


def contrastive_loss(a, b):
    scores = functional.normalize(a, dim=-1) @ functional.normalize(b, dim=-1).T / 0.07
    return functional.cross_entropy(scores, torch.arange(a.size(0), device=a.device))


def nucleus(logits):
    ordered, order = logits.sort(dim=-1, descending=True)
    p = ordered.softmax(-1)
    ordered = ordered.masked_fill(p.cumsum(-1) - p > 0.8, -math.inf)
    return torch.zeros_like(logits).scatter(-1, order, ordered.softmax(-1))


def box_overlaps(a, b):
    def area(boxes):
        return boxes[:, 2:].prod(-1)

    low = torch.max(a[:, None, :2], b[:, :2])
    high = torch.min(a[:, None, :2] + a[:, None, 2:], b[:, :2] + b[:, 2:])
    width, height = (high - low).clamp(min=0).unbind(-1)
    return width * height / (area(a)[:, None] + area(b) - width * height)


def total_variation(image):
    across = (image[..., 1:] - image[..., :-1]).abs().mean()
    return across + image.diff(dim=-2).abs().mean()


TORCH_FUNCTIONS = {  # a number in place of a shape stands for that many labels
    rms_norm: lambda n: [(n, 2 * n), (2 * n,)],
    layer_norm: lambda n: [(n, 2 * n), (2 * n,), (2 * n,)],
    swiglu: lambda n: [(n, n)] * 2,
    rope: lambda n: [(2, 4, n, 8), (2, 1, n, 8), (n, 8), (n, 8)],
    cross_entropy: lambda n: [(n, 3 * n), n],
    focal_loss: lambda n: [(n, n)] * 2,
    contrastive_loss: lambda n: [(n, 12)] * 2,
    nucleus: lambda n: [(3, n)],
    box_overlaps: lambda n: [(n, 4), (n + 2, 4)],
    total_variation: lambda n: [(2, 3, n, n)],
}
