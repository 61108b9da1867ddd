"""Calls a script's own function, or one pass of it, with the arguments of its fusion."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable

from autotune.measure.data import Draw
from compiler.frontend.fuse.packing import unpack
from compiler.ir.array_spec import ArraySpec
from compiler.pipeline import prepare
from compiler.runtime.arrays import Array, Library
from compiler.runtime.originals import Original


def as_peer(
    original: Original, function: Callable[..., Array], library: Library
) -> Callable[..., Array]:
    """An original's `function`, or a compiled one, as a function of the fusion's arguments."""
    flat = _with_flat_arguments(original, function)
    return _pass_of(original, flat, library) if original.training else flat


def _pass_of(
    original: Original, function: Callable[..., Array], library: Library
) -> Callable[..., Array]:
    """A function that takes the fusion's arguments, and runs the same pass by `function`.

    Each library saves its own choice of values. So the peer has inputs of its own for each set of
    arguments, and a backward pass runs again and again after one forward pass.
    """
    from torch._functorch import config

    torch, training = library.module, original.training
    assert training is not None
    draw = Draw(prepare(training.whole, original.arguments), original.arguments, 0, positive=True)

    @functools.cache
    def inputs(_: Hashable) -> list[Array]:
        made = draw.on(library)
        return [
            e.detach().requires_grad_() if n in training.tracked else e for n, e in enumerate(made)
        ]

    @functools.cache
    def recorded(key: Hashable) -> tuple[list[Array], ...]:
        returned: list[Array] = []
        with config.patch(donated_buffer=False):  # or it could run only once
            unpack([function(*inputs(key))], returned)
        results = [each for each in returned if each.requires_grad]
        tracked = [inputs(key)[place] for place in training.tracked]
        return results, tracked, [*map(torch.randn_like, results)]

    def run(*given: Array) -> Array:
        # A backward pass runs on the stream of its forward pass.
        key = id(given[0]), library.gpu is not None and torch.cuda.current_stream(library.gpu)
        if not training.is_backward:
            return function(*inputs(key))
        return torch.autograd.grad(*recorded(key), retain_graph=True, allow_unused=True)

    return run


def _with_flat_arguments(
    original: Original, function: Callable[..., Array]
) -> Callable[..., Array]:
    is_array = [isinstance(each, ArraySpec) for each in original.arguments]
    if all(is_array) and original.arrange(original.arguments) == (original.arguments, {}):
        return function

    def run(*given: object) -> Array:
        triples = zip(is_array, given, original.arguments, strict=True)
        args, kwargs = original.arrange([new if is_so else own for is_so, new, own in triples])
        return function(*args, **kwargs)

    return run
