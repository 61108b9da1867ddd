"""What it costs that sizes vary: `python -m tests.benchmarks.varying_sizes`, on a GPU.

It times kernels for symbolic sizes beside those for fixed ones, and a call at a size that is new.
"""

import functools
import os
import random
import statistics
import time

import torch

from autotune.measure import timing
from autotune.measure.rotation import rotation
from compiler import fuse, ops
from compiler.runtime.arrays import PyTorch

TOKENS = [1400, 4099, 9000, 16384]
ROWS = [200, 333, 768, 1101, 2000, 4096]


def rms_norm(x, weight):
    return x * ops.rsqrt(ops.sum(x * x, -1, True) / x.shape[-1] + 1e-6) * weight


def layer_norm(x, weight):
    variance, mean = ops.var_mean(x, -1, 0, True)
    return (x - mean) * ops.rsqrt(variance + 1e-5) * weight


def norm_gradients(grad, x, weight):
    scaled = grad * weight
    return scaled - x * ops.sum(scaled * x, -1, True) / x.shape[-1], ops.sum(grad * x, 0)


def rope(x, cos, sin):
    return x * cos + ops.cat([-x[..., 64:], x[..., :64]], -1) * sin


def heads_last(x):
    return x.permute(0, 2, 1, 3).contiguous()


# For each: the function, its arguments' shapes for a length, and the lengths.
PROGRAMS = {
    "bias and GELU": (lambda x, b: ops.gelu(x + b), lambda n: [(n, 3072), (3072,)], TOKENS),
    "RMSNorm": (rms_norm, lambda n: [(n, 4096), (4096,)], TOKENS),
    "LayerNorm": (layer_norm, lambda n: [(n, 768), (768,)], TOKENS),
    "a norm's gradients": (norm_gradients, lambda n: [(n, 1024), (n, 1024), (1024,)], TOKENS),
    "column sums": (lambda x: ops.sum(x, 0), lambda n: [(n, 2048)], TOKENS),
    "RoPE": (rope, lambda n: [(2, 8, n, 128), (n, 128), (n, 128)], TOKENS),
    "heads last": (heads_last, lambda n: [(2, 12, n, 64)], TOKENS),
    "a cache's growth": (
        lambda a, b: ops.cat([a, b], 2),
        lambda n: [(4, 8, n, 128), (4, 8, 1, 128)],
        TOKENS,
    ),
    "a linear with GELU": (
        lambda x, w: ops.gelu(ops.linear(x, w)),
        lambda n: [(n, 1024), (4096, 1024)],
        TOKENS,
    ),
    "a weight's gradient": (lambda g, x: g.T @ x, lambda n: [(n, 1024), (n, 1024)], TOKENS),
    "softmax of scores": (
        lambda x, m: ops.softmax(x + m, -1),
        lambda n: [(8, 1024, n), (n,)],
        ROWS,
    ),
    "RMSNorm of rows": (rms_norm, lambda n: [(8192, n), (n,)], ROWS),
    "row sums": (lambda x: ops.sum(x, 1), lambda n: [(16384, n)], ROWS),
    "a transpose": (lambda x: x.T.contiguous(), lambda n: [(n, 8192)], ROWS),
}


def arrays(shapes):
    return [torch.randn(each, device="cuda", dtype=torch.bfloat16) for each in shapes]


def slowdown(function, shapes, length):
    """The device time of the variant for a length's bucket, over that of a plan for it alone."""
    library, given = PyTorch(0), arrays(shapes(length))
    fixed, symbolic = fuse(function), fuse(function)
    symbolic(*arrays(shapes(40)))
    torch.testing.assert_close(symbolic(*given), fixed(*given), rtol=0.02, atol=0.02 * length**0.5)
    copies = rotation(given, library, sum(each.nbytes for each in given))
    timers = [timing.device_timer(library, each, copies) for each in (symbolic, fixed)]
    times = timing.interleave(dict(enumerate(timers)), 9).values()
    timing.release_memory(library)
    return statistics.median(a / b for a, b in zip(*times, strict=True))


def host_microseconds(function, shapes):
    """The median host time of a call at a new length in a known bucket, and at a seen one."""
    fused = fuse(function)
    for length in (40, 1001, 1000):
        fused(*arrays(shapes(length)))
    calls = [arrays(shapes(n)) for n in random.Random(0).sample(range(769, 1000), 200)]

    def timed(given):
        torch.cuda.synchronize()
        start = time.perf_counter()
        fused(*given)
        return (time.perf_counter() - start) * 1e6

    return [statistics.median(map(timed, calls)) for _ in range(2)]


def main():
    os.environ["FUSETUNE_BACKGROUND_BUILDS"] = "0"  # so that each bucket has its own variant
    ratios = []
    print("| program | time over that for fixed sizes | µs at a new size | µs at a seen one |")
    for name, (function, shapes, lengths) in PROGRAMS.items():
        own = list(map(functools.partial(slowdown, function, shapes), lengths))
        new, seen = host_microseconds(function, shapes)
        print(f"| {name} | {' '.join(f'{each:.2f}' for each in own)} | {new:.1f} | {seen:.1f} |")
        ratios += own
    print(f"geometric mean of {len(ratios)}: {statistics.geometric_mean(ratios):.3f}")


if __name__ == "__main__":
    main()
