"""Says which of PyTorch's calls a CUDA graph may hold.

A replay repeats a call's work on the GPU, and nothing else that it did. So only ops of known kinds
are captured. One of those that waits for the GPU is found out when it is first recorded.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

import torch
from torch import fx

from compiler.frontend.torch_backend.table import TABLE
from compiler.ir.graph import Value
from compiler.ir.model import Foreign
from compiler.nested import Nested

_KNOWN = re.compile(
    "convolution|attention|embedding|pool|upsample|sampler|_norm|softmax|loss|cum|sort|topk|scatter"
    "|gather|index|pad|roll|shuffle|mm$|_backward|_foreach_|_fused_|copy|fill|zero|_assert_async"
)
# These keep plans, streams or state on the CPU, which a graph would not keep alive.
_STATEFUL = re.compile("fft|linalg_(?!vector_norm)|rnn|lstm|ctc|sparse")
_KNOWN_TAGS = {torch.Tag.core, torch.Tag.pointwise, getattr(torch.Tag, "reduction", None)}
_WAITING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def why_not_captured(
    op: object, args: Sequence[Nested], kwargs: Mapping[str, Nested], operands: Sequence[Value]
) -> str | None:
    """Why a call must run outside any graph, or None."""
    if not isinstance(op, torch._ops.OpOverload) or op.namespace not in ("aten", "prims"):
        return "it is not one of ATen's ops, so it may do more than launch kernels"
    schema, name, tags = op._schema, op.overloadpacket.__name__, set(op.tags)
    given = dict(zip((each.name for each in schema.arguments), args, strict=False)) | dict(kwargs)
    if foreign := next((each for each in operands if isinstance(each, Foreign)), None):
        return foreign.reason
    if tags & _WAITING_TAGS and name != "index":  # which waits only for a mask
        return "it waits for the GPU"
    if getattr(given.get("device"), "type", "cuda") != "cuda":
        return "its result is not on the GPU"
    if torch.Tag.nondeterministic_seeded in tags and _may_draw(name, given):
        return "it draws from PyTorch's generator"
    if "efficient_attention" in name and given.get("dropout_p"):
        return "it reads its seed from the CPU"
    if not schema.is_mutable and any(each.alias_info for each in schema.returns):
        return "it gives a view that fusetune cannot follow"
    if "as_strided" in name:  # a graph may be given a copy of just the operand's elements
        return "it addresses its operand's whole storage"
    is_known = op in TABLE or bool(tags & _KNOWN_TAGS) or _KNOWN.search(name)
    return None if is_known and not _STATEFUL.search(name) else "it is not known to be safe in one"


def drop_idle_seeds(joint: fx.Graph) -> None:
    """Keeps efficient attention with no dropout from saving its seed, which is on the CPU.

    Its backward pass does not read the seed then, so any tensor that it has can stand in.
    """
    backward = torch.ops.aten._scaled_dot_product_efficient_attention_backward.default
    for node in joint.find_nodes(op="call_function", target=backward):
        if node.args[9] == 0:  # `dropout_p`, which follows the log-sum-exp, the seed and its offset
            node.args = (*node.args[:7], node.args[6], node.args[6], *node.args[9:])


def _may_draw(name: str, given: Mapping[str, Nested]) -> bool:
    """Whether a random op draws in this call. Attention's backward pass reads a saved seed."""
    return "attention" not in name or (bool(given.get("dropout_p")) and "backward" not in name)
