"""Plain functions under `fuse`, beside what their authors would use otherwise. It needs a GPU.

    python -m tests.benchmarks.own_kernels [training] [cupy]

`training` times ops that are written forward only, with their gradients, beside Liger-Kernel and
the suites' hand-written backward passes. `cupy` times the everyday array functions.
"""

import functools
import statistics
import sys

import torch

from autotune.measure import timing
from autotune.measure.rotation import rotation
from autotune.workloads import normalizations
from compiler import fuse
from compiler.runtime.arrays import CuPy, PyTorch
from tests import everyday

TORCH = PyTorch(0)


def medians(library, contenders, written=0):
    """The median device time of each function that is given with its arguments."""
    timers = {
        name: timing.device_timer(
            library,
            function,
            rotation(given, library, written + sum(each.nbytes for each in given)),
        )
        for name, (function, given) in contenders.items()
    }
    times = {name: statistics.median(e) for name, e in timing.interleave(timers, 11).items()}
    timers.clear()
    timing.release_memory(library)
    return times


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device="cuda", dtype=dtype)


def forward(function, inputs, tracked):
    leaves = [each.detach().requires_grad_() for each in inputs[:tracked]]
    return function(*leaves, *inputs[tracked:]), leaves


def step(function, count, tracked, keeps_forward=False):
    """A function of `count` inputs and the results' gradients, which runs both passes or one."""
    kept = {}

    def run(*given):
        made = kept.get(id(given[0])) or forward(function, given[:count], tracked)
        if keeps_forward:
            kept[id(given[0])] = made
        return made[0], torch.autograd.grad(*made, given[count:], retain_graph=keeps_forward)

    return run


def kernel_microseconds(function, given):
    """The sum of a call's kernels, for a function that waits for the GPU and so has no graph."""
    function(*given)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(10):
            function(*given)
    return sum(each.self_device_time_total for each in profile.key_averages()) / 10


def training_cases():
    """For each op and size: the function, Liger's, its inputs, how many are tracked, and ours."""
    from liger_kernel.transformers import functional as liger

    for shape in [(8192, 4096), (32768, 768), (2048, 12288), (256, 1024)]:
        x, weight, rows = randn(*shape), randn(shape[1]), randn(shape[0], 1, dtype=torch.float32)
        by_hand = normalizations.rms_norm_backward, [randn(*shape), x, weight, rows]
        peer = functools.partial(liger.liger_rms_norm, eps=1e-5)
        yield everyday.rms_norm, peer, [x, weight], 2, by_hand
        by_hand = normalizations.layer_norm_backward, [*by_hand[1], rows + 1]
        peer = functools.partial(liger.liger_layer_norm, eps=1e-5)
        yield everyday.layer_norm, peer, [x, weight, weight + 1], 3, by_hand
    for shape in [(4096, 14336), (512, 8192)]:
        yield everyday.swiglu, liger.liger_swiglu, [randn(*shape), randn(*shape)], 2, None
    for batch, tokens in [(2, 4096), (1, 512)]:
        heads = [randn(batch, tokens, count, 128).transpose(1, 2) for count in (32, 8)]
        angles = randn(1, tokens, 64).repeat(1, 1, 2)
        yield everyday.rope, liger.liger_rope, [*heads, angles.cos(), angles.sin()], 2, None
    for tokens, words in [(1024, 32000), (1024, 50257), (256, 152064), (4096, 128256)]:
        inputs = [randn(tokens, words), torch.randint(words, [tokens], device="cuda")]
        by_hand = normalizations.cross_entropy_with_gradient, inputs
        yield everyday.cross_entropy, liger.liger_cross_entropy, inputs, 1, by_hand


def training():
    print("| op | shape | step µs | Liger µs | backward µs | by hand µs |")
    for function, peer, inputs, tracked, by_hand in training_cases():
        fused, results = fuse(function), function(*inputs)
        results = results if isinstance(results, tuple) else [results]
        given = [*inputs, *(torch.randn_like(e) if e.ndim else torch.ones_like(e) for e in results)]
        ours, plain, theirs = (step(e, len(inputs), tracked) for e in (fused, function, peer))
        for found, wanted in zip(ours(*given)[1], plain(*given)[1], strict=True):
            torch.testing.assert_close(found, wanted, rtol=0.02, atol=wanted.abs().max() / 100)
        backward = step(fused, len(inputs), tracked, keeps_forward=True)
        contenders = {"step": (ours, given), "backward": (backward, given)}
        if by_hand:
            contenders["by hand"] = fuse(by_hand[0]), by_hand[1]
        if function is everyday.cross_entropy:
            times = medians(TORCH, contenders) | {"Liger": kernel_microseconds(theirs, given)}
        else:
            times = medians(TORCH, contenders | {"Liger": (theirs, given)})
        print_row(
            f"{function.__name__} | {[*inputs[0].shape]}", times, "step,Liger,backward,by hand"
        )


def cupy_functions():
    import cupy

    print("| function | n | fusetune µs | CuPy µs | cupy.fuse µs |")
    gains = []
    for n in (4096, 1000):
        for function, shapes in everyday.array_functions(cupy).items():
            given = [cupy.random.uniform(0.05, 0.95, each, cupy.float32) for each in shapes(n)]
            contenders = {"ours": fuse(function), "CuPy": function, "fuse": cupy.fuse(function)}
            try:
                contenders["fuse"](*given)
            except Exception:  # it takes only some functions, and has no error of its own
                del contenders["fuse"]
            cupy.testing.assert_allclose(contenders["ours"](*given), function(*given), 2e-3, 2e-3)
            times = medians(
                CuPy(0),
                {name: (each, given) for name, each in contenders.items()},
                function(*given).nbytes,
            )
            print_row(f"{function.__name__} | {n}", times, "ours,CuPy,fuse")
            gains.append(min(times["CuPy"], times.get("fuse", times["CuPy"])) / times["ours"])
    print(f"over the better peer: {statistics.geometric_mean(gains):.2f}, least {min(gains):.2f}")


def print_row(label, times, columns):
    cells = (f"{times[each]:.1f}" if each in times else "" for each in columns.split(","))
    print(f"| {label} | {' | '.join(cells)} |")


if __name__ == "__main__":
    for part in sys.argv[1:] or ["training", "cupy"]:
        {"training": training, "cupy": cupy_functions}[part]()
