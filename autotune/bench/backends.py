"""The ways of calling `torch.compile` that whole models are timed under.

A second process imports this before its clock starts, so it must not import `compiler`.
"""

from __future__ import annotations

from autotune.workloads.models import Module

FUSETUNE = "fusetune"
NO_REPLAY = "no_replay"  # fusetune, with its CUDA graphs turned off
INDUCTOR = "inductor"
REDUCE_OVERHEAD = "reduce_overhead"  # Inductor, with its CUDA graphs turned on
DYNAMO = "dynamo"  # `backend="eager"`, which costs only what every backend pays to Dynamo
EAGER = "eager"  # no `torch.compile` at all


def compiled_by(backend: str, module: Module) -> Module:
    """A module or its forward, as a backend runs it. A fusion that fails to build is an error."""
    import torch

    if backend == EAGER:
        return module
    if backend == DYNAMO:
        return torch.compile(module, backend="eager")
    if backend == REDUCE_OVERHEAD:
        return _marking_steps(torch.compile(module, mode="reduce-overhead"))
    if backend in (FUSETUNE, NO_REPLAY):
        import compiler.frontend.torch_backend  # noqa: F401 (a bare checkout has no entry point)

        options = {"strict": True, "cudagraphs": backend == FUSETUNE}
        return torch.compile(module, backend=FUSETUNE, options=options)
    return torch.compile(module, backend=backend)


def _marking_steps(compiled: Module) -> Module:
    """Tells Inductor that each call begins a step, so that it may overwrite the last one's outputs.

    Nothing is cloned, since the harness has always finished with those outputs by then.
    """
    import torch

    def step(*arguments: object, **options: object) -> object:
        torch.compiler.cudagraph_mark_step_begin()
        return compiled(*arguments, **options)

    return step


def skipped_cuda_graphs() -> int:
    """How many graphs Inductor has declined to run as CUDA graphs in this process."""
    from torch._dynamo.utils import counters

    return int(counters["inductor"]["cudagraph_skips"])
