"""The key of a trace: all that decides what AOTAutograd makes of one of Dynamo's graphs.

AOTAutograd has a key of its own, but that hashes all of PyTorch's source and imports Inductor's
code generator, and it leaves out the choice of attention.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import fx
from torch._dynamo.symbolic_convert import TensorifyState
from torch.fx.experimental import _config as shapes_config
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from compiler.frontend.torch_backend.snapshot import Reference
from compiler.frontend.torch_backend.spelling import TORCH_VERSION, Speller, is_foreign
from compiler.frontend.torch_backend.symbols import TracedNumber, TracedTensor, is_plain, symbols_in
from compiler.nested import Nested
from compiler.runtime.disk.keys import key_of
from compiler.runtime.disk.pickling import UncacheableError

# The higher-order ops whose meaning is all in their bodies, which are graphs.
_TRANSPARENT = {
    *("autograd_function_apply", "tag_activation_checkpoint", "wrap"),
    *("cond", "while_loop", "invoke_subgraph", "flex_attention"),
}
_NODE_NOTES = ("custom", "recompute")  # what the partitioner reads in a node's `meta`


def trace_key(
    module: fx.GraphModule, inputs: Sequence[object], shapes: ShapeEnv, options: object
) -> str:
    """The key for Dynamo's graph as it is now. Raises `UncacheableError` if none is safe."""
    spell = Speller(_check_op)
    parts = (
        _graph(module, held=[*held_tensors(module)]),
        [*_inputs(module, inputs)],
        _known_of_sizes(shapes),
        sorted(_aliases()),
        _settings(),
        _configuration(),
    )
    return key_of("trace", TORCH_VERSION, spell(parts), _gpus(), options)


def held_tensors(module: fx.GraphModule) -> dict[str, torch.Tensor]:
    """The tensors that a graph holds, as an optimizer's does. They go before its inputs."""
    parameters = module.named_parameters(remove_duplicate=False)
    return dict(parameters) | dict(module.named_buffers(remove_duplicate=False))


def _check_op(op: Nested) -> None:
    """Refuses an op whose fake kernel, gradient or decomposition is not PyTorch's own code."""
    if isinstance(op, torch._ops.HigherOrderOperator):
        if op.name() not in _TRANSPARENT:
            raise UncacheableError(f"it has the higher-order op {op.name()}")
    elif str(op).partition(".")[0] not in ("aten", "prims"):
        raise UncacheableError(f"it calls the custom op {op}, whose code may change")


def _aliases() -> Iterator[tuple[str, str, str]]:
    """PyTorch's functions and methods that go by another name. Refuses any that is not its code.

    A graph does not show such a call if PyTorch makes it, as `nn.MultiheadAttention` calls
    `functional.scaled_dot_product_attention`, and as `a @ b` calls `Tensor.__matmul__`.
    """
    for space in (torch, torch.Tensor, torch.nn.functional):
        for name, value in [*vars(space).items()]:
            is_public = not name.startswith("_") or name.endswith("__")
            if not (is_public and callable(value)) or isinstance(value, type):
                continue
            if is_foreign(value):
                raise UncacheableError(f"{space.__name__}.{name} is not PyTorch's own code")
            if (own := getattr(value, "__name__", name)) != name:
                yield space.__name__, name, own


def _graph(module: fx.GraphModule, held: Sequence[str] = ()) -> Nested:
    """A graph's nodes without their names. A body is given whole, and a `held` tensor by place."""
    if module.meta.get("_checkpoint_context_fn"):
        raise UncacheableError("a function chooses what it checkpoints")
    references = {node: Reference(number) for number, node in enumerate(module.graph.nodes)}

    def target(node: fx.Node) -> Nested:
        if node.op == "get_attr" and node.target in held:
            return held.index(node.target)
        if node.op in ("get_attr", "call_module"):
            if not isinstance(body := getattr(module, node.target, None), fx.GraphModule):
                raise UncacheableError(f"it holds the object {node.target}")
            return _graph(body)
        return None if node.op == "placeholder" else node.target

    nodes = [
        (
            node.op,
            target(node),
            fx.node.map_arg((node.args, node.kwargs), references.__getitem__),
            *map(node.meta.get, _NODE_NOTES),
        )
        for node in references
    ]
    # The hooks for saved tensors are graphs that no node names.
    children = dict(module.named_children())
    return nodes, [_graph(each) for name, each in children.items() if "saved_tensors_hooks" in name]


def _inputs(module: fx.GraphModule, inputs: Sequence[Nested]) -> Iterator[Nested]:
    """What tracing reads of each input. A size that varies is given by its expression."""
    notes = (node.meta for node in module.graph.find_nodes(op="placeholder"))
    held = ((dict[str, Nested](), each) for each in held_tensors(module).values())
    owners: dict[int, int] = {}
    for meta, real in (*held, *zip(notes, inputs, strict=True)):
        if isinstance(real, torch.SymInt):
            yield TracedNumber.of(real)
            continue
        if type(real) not in (torch.Tensor, torch.nn.Parameter) or not is_plain(real):
            raise UncacheableError(f"an input is a {type(real).__name__}, and no plain tensor")
        fake, base = meta.get("example_value"), real._base
        is_first = (storage := real.untyped_storage()._cdata) not in owners
        yield (
            TracedTensor.of(fake if symbols_in(fake, with_numbers=False) else real),
            (type(real), real.requires_grad, real.is_leaf, real.is_inference()),
            base is not None and (base.requires_grad, is_first or TracedTensor.of(base)),
            owners.setdefault(storage, len(owners)),
            meta.get("tensor_dict", {}).get("_dynamo_static_input_type"),
        )


def _known_of_sizes(shapes: ShapeEnv) -> Nested:
    """All that Dynamo has established of its symbols, on which tracing may rely with no guard."""
    asserts = (each for group in shapes.deferred_runtime_asserts.values() for each in group)
    return (
        [each.expr for each in shapes.guards],
        [each.expr for each in asserts],
        shapes.replacements,
        {symbol: (each.lower, each.upper) for symbol, each in shapes.var_to_range.items()},
        sorted(map(str, shapes.size_like)),
        sorted(TensorifyState.force_specializations),
        repr(shapes.settings),
        # These sway what is saved and what is computed again, and so the last bits of a gradient.
        torch.are_deterministic_algorithms_enabled() and shapes.backed_var_to_val,
    )


def _settings() -> Nested:
    """The switches that decide which ATen ops a call becomes."""
    core, backends = torch._C, torch.backends
    if core._functorch.peek_interpreter_stack() or torch.autograd.forward_ad._current_level >= 0:
        raise UncacheableError("it is traced under a transform, such as vmap")
    if core._len_torch_dispatch_stack():
        raise UncacheableError("it is traced under a dispatch mode")
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.get_default_dtype(),
        torch.get_default_device(),
        [(torch.is_autocast_enabled(d), torch.get_autocast_dtype(d)) for d in ("cpu", "cuda")],
        torch.is_autocast_cache_enabled(),
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
        torch.utils.deterministic.fill_uninitialized_memory,
        core._is_view_replay_enabled(),
        backends.cuda.matmul.fp32_precision,
        (backends.cudnn.enabled, backends.cudnn.deterministic, backends.mkldnn.enabled),
        backends.mha.get_fastpath_enabled(),
        backends.cuda.flash_sdp_enabled(),
        backends.cuda.mem_efficient_sdp_enabled(),
        backends.cuda.cudnn_sdp_enabled(),
        backends.cuda.math_sdp_enabled(),
        backends.cuda.fp16_bf16_reduction_math_sdp_allowed(),
        core._get_overrideable_sdp_enabled(),
        core._get_sdp_priority_order(),
    )


def _configuration() -> Nested:
    """The settings of `torch.compile`. Of Dynamo's, the others are paths and sets of functions."""
    dynamos = torch._dynamo.config.get_config_copy().items()
    return (
        torch._functorch.config.get_config_copy(),
        shapes_config.get_config_copy(),
        {name: value for name, value in dynamos if isinstance(value, int)},
        torch._inductor.config.enable_auto_functionalized_v2,
        torch.compiler.config.cache_key_tag,
    )


def _gpus() -> object:
    """The GPUs and the cuDNN that are in use, by which PyTorch chooses among its kernels."""
    if not torch.cuda.is_initialized():
        return None
    names = {torch.cuda.get_device_name(each) for each in range(torch.cuda.device_count())}
    return sorted(names), torch.cuda.current_device(), torch.backends.cudnn.version()
