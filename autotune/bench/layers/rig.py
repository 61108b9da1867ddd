"""Compiles, checks, times and profiles one subject, in a process that takes one after another."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any

from autotune.bench.backends import EAGER, FUSETUNE, INDUCTOR, NO_REPLAY, compiled_by
from autotune.bench.contender import distance
from autotune.bench.layers.peers import SDPA_KERNELS, by_sdpa_kernel, liger_timer, matmuls_of
from autotune.bench.peers import Peer, inductor_in_turns
from autotune.errors import RunError, errors_as_text
from autotune.locks import gpu_turn
from autotune.measure import timing
from autotune.measure.profile import KernelTime, profile, with_bytes
from autotune.measure.rotation import rotation
from autotune.workloads import layers
from compiler.runtime.arrays import Array, PyTorch
from compiler.runtime.cuda import cuda_device

# An error passes if it is within this factor of the worst peer's, or is under the floor for its
# dtype.
_OVER_PEERS, _FLOORS = 3, {2: 2e-2, 4: 3e-3}
_MATMULS = "matmuls"


@dataclass(frozen=True)
class LayerComparison:
    """One subject's row of `layers.csv`. Times are the best of the rounds, in microseconds."""

    workload: str
    description: str
    has_convolution: bool
    fusetune_us: float
    eager_us: float | None
    inductor_us: float | None
    speed: float | None  # Inductor's time over fusetune's
    eager_speed: float | None
    fusetune_error: float  # the relative L2 distance from eager in exact float32
    inductor_error: float | None
    library: str
    matmuls_us: float | None = None  # of a block: eager's matmuls, with nothing between them
    over_matmuls: float | None = None  # fusetune's time over that
    liger_us: float | None = None
    cudnn_us: float | None = None  # of attention: eager's step under each of SDPA's kernels
    flash_us: float | None = None
    efficient_us: float | None = None
    sdpa_speed: float | None = None  # the least of those over fusetune's time
    kernels: list[KernelTime] = field(default_factory=list)  # of our step, which are not stored


class LayerRig:
    def __init__(self, on_gpu: bool, peers: Collection[str], rounds: int) -> None:
        import torch

        self._torch, self._rounds = torch, rounds
        self._library = PyTorch(0 if on_gpu else None)
        self._names = [FUSETUNE, *(each for each in (EAGER, INDUCTOR) if each in peers)]
        self._has_liger = on_gpu and Peer.liger in peers and bool(find_spec("liger_kernel"))
        self._turn = functools.partial(gpu_turn, cuda_device(0).uuid if on_gpu else None)
        if on_gpu:  # the profiler is slow to start, so that is done outside any turn
            profile(lambda: None)

    @errors_as_text()
    def compare(self, name: str) -> LayerComparison:
        from compiler.frontend.torch_backend import summaries

        torch, library = self._torch, self._library
        torch.compiler.reset()
        timing.release_memory(library)
        on_gpu = library.gpu is not None
        subject = layers.make(name, "cuda" if on_gpu else "cpu", is_small=not on_gpu)
        with self._alone(subject), torch.no_grad():
            outputs = layers.as_list(copy.deepcopy(subject.eager)(subject.input))
            gradients, outputs = list(map(torch.randn_like, outputs)), []
            timing.release_memory(library)
        steps = {each: self._step(subject, each) for each in dict.fromkeys([*self._names, EAGER])}
        errors = self._errors(subject, gradients, steps)

        given = [subject.input, *gradients * subject.is_training]
        sets = rotation(given, library, sum(each.nbytes for each in (subject.input, *gradients)))
        sets = [[x.requires_grad_(subject.input.requires_grad), *rest] for x, *rest in sets]
        timing.release_memory(library)
        with self._turn():
            timers = {each: timing.device_timer(library, steps[each], sets) for each in self._names}
            if name.startswith(layers.BLOCKS_SUITE):
                timers[_MATMULS] = timing.device_timer(
                    library, matmuls_of(steps[EAGER], sets[0]), [[]]
                )
            if subject.has_sdpa and EAGER in self._names:
                for kernel, step in by_sdpa_kernel(steps[EAGER], sets[0]):
                    timers[kernel] = timing.device_timer(library, step, sets)
            if subject.by_liger and self._has_liger:
                timers[Peer.liger] = liger_timer(subject, sets[0])
            samples = timing.interleave(timers, self._rounds)
            kernels = profile(lambda: steps[FUSETUNE](*sets[0])) if on_gpu else []
            del timers
            timing.release_memory(library)
        # The first calls of other workers take no turn, so they disturb some rounds.
        times = {each: min(own) for each, own in samples.items()}
        speeds = {each: own / times[FUSETUNE] for each, own in times.items()}
        return LayerComparison(
            workload=name,
            description=subject.description,
            has_convolution=bool(_convolutions_in(subject.module)),
            fusetune_us=times[FUSETUNE],
            eager_us=times.get(EAGER),
            inductor_us=times.get(INDUCTOR),
            speed=speeds.get(INDUCTOR),
            eager_speed=speeds.get(EAGER),
            fusetune_error=errors[FUSETUNE],
            inductor_error=errors.get(INDUCTOR),
            library=f"torch {torch.__version__}",
            matmuls_us=times.get(_MATMULS),
            over_matmuls=1 / speeds[_MATMULS] if _MATMULS in speeds else None,
            liger_us=times.get(Peer.liger),
            cudnn_us=times.get("cudnn"),
            flash_us=times.get("flash"),
            efficient_us=times.get("efficient"),
            sdpa_speed=min(filter(None, map(speeds.get, SDPA_KERNELS)), default=None),
            kernels=with_bytes(kernels, summaries.programs()),
        )

    def _step(self, subject: layers.Subject, name: str) -> Callable[..., list[Array]]:
        """A contender's step, on a module of its own. The timer makes the only CUDA graphs."""
        own = copy.deepcopy(subject.eager if name == EAGER else subject.module)
        module = compiled_by(NO_REPLAY if name == FUSETUNE else name, own)
        return functools.partial(subject.step, module)

    def _alone(self, subject: layers.Subject) -> contextlib.AbstractContextManager[object]:
        """Several large subjects' eager steps would not fit in the GPU's memory at once."""
        return self._turn() if subject.is_large else contextlib.nullcontext()

    def _errors(
        self, subject: layers.Subject, gradients: list[Array], steps: dict[str, Callable[..., Any]]
    ) -> dict[str, float]:
        """Makes each contender's first call, and raises if our results are too far off.

        The output is judged apart from the gradients, whose norm would hide its errors. A
        contender's error is the larger of the two.
        """
        parts = {"output": slice(len(gradients)), "gradients": slice(len(gradients), None)}
        wide, itemsize = (
            [each.float() for each in gradients],
            min(t.itemsize for t in (subject.input, *gradients)),
        )
        exactly = self._torch.backends.cudnn.flags(enabled=True, allow_tf32=False)
        with self._alone(subject), exactly:
            exact = copy.deepcopy(subject.eager).float()
            x = subject.input.detach().float().requires_grad_(subject.input.requires_grad)
            expected, errors = subject.step(exact, x, *wide), {}

            def measure(name: str, results: list[Array]) -> None:
                errors[name] = {n: distance(results[at], expected[at]) for n, at in parts.items()}

            if itemsize == 4:
                measure("TF32", subject.step(_with_tf32_operands(exact), x, *wide))
            del exact
            timing.release_memory(self._library)
        with inductor_in_turns(self._turn):
            for name, step in steps.items():
                measure(name, step(subject.input, *gradients))
                timing.release_memory(self._library)
        for part, own in errors[FUSETUNE].items():
            worst_peer = max(each[part] for name, each in errors.items() if name != FUSETUNE)
            if not own <= max(_OVER_PEERS * worst_peer, _FLOORS[itemsize]):
                raise RunError(
                    f"it is not timed, because the error of its {part} is {own:.2%}, and no "
                    f"peer's is over {worst_peer:.2%}"
                )
        return {name: max(each.values()) for name, each in errors.items()}


def _convolutions_in(module: Any) -> list[Any]:
    import torch

    return [each for each in module.modules() if isinstance(each, torch.nn.modules.conv._ConvNd)]


def _with_tf32_operands(module: Any) -> Any:
    """Makes a float32 module round its convolutions' operands to TF32, and returns it.

    That is one more peer, since cuDNN is allowed TF32 but does not use it at every size. Where a
    clamp or a max pool follows, the rounding flips some of its choices, and so whole gradients.
    """
    import torch

    def rounded(x: Array) -> Array:
        bits = (x.detach().view(torch.int32) + 2**12) & -(2**13)
        return x + (bits.view(torch.float32) - x.detach())

    for each in _convolutions_in(module):
        each.weight.data = rounded(each.weight.data)
        each.register_forward_pre_hook(lambda _, given: rounded(*given))
    return module
