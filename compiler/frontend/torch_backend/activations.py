"""Has the backward pass compute some operands of matmuls again, so that they need not be saved.

In `down(silu(gate) * up)`, only the gradient of `down`'s weight needs the product. The gradients of
`gate` and `up` read both of those anyway, in a matmul's epilogue, which can store the product too.
The partitioner would never do that, since it takes any operand of a matmul for a pass of its own.
The same goes for the tokens that a layer of experts gathers, which a matmul does as it loads them,
and for its results in the tokens' order, which the kernel that weighs them gathers likewise.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils.checkpoint import CheckpointPolicy

from compiler.frontend.torch_backend.attention.cones import is_backward, is_view
from compiler.frontend.torch_backend.table import family_in_table
from compiler.ir.ops.imported import Family

aten = torch.ops.aten

# The model's width, which is that matmul's K. A shorter one cannot hide its epilogue's extra store.
LEAST_WIDTH = 2048
_GROUPED = aten._grouped_mm.default
_STORES = (aten.index_copy.default, aten.index_put.default)
_GATHERS = (aten.index.Tensor, aten.index_select.default, aten.gather.default)


def recompute_activations(joint: fx.Graph) -> None:
    """Marks each such activation for the partitioner, and delays the matmul that needs it."""
    elementwise = _following_matmuls(joint)
    matmuls = joint.find_nodes(op="call_function", target=aten.mm.default)
    for matmul in filter(is_backward, matmuls):
        for operand, width in zip(matmul.args, matmul.meta["val"].shape[::-1], strict=True):
            views = [*_views_to(operand)]
            is_wide = statically_known_true(width >= LEAST_WIDTH)
            if not (is_wide and elementwise.get(activation := views[-1])):
                continue
            if all(map(_is_matmul, _readers(activation))) and (work := _redone(activation)):
                _mark_for_recomputing([*views, *work])
                sources = (each for node in work for each in node.all_input_nodes)
                _delay(matmul, {each for node in sources for each in _gradients_reading(node)})


def recompute_gathers(joint: fx.Graph) -> None:
    """Marks each gather of rows that only grouped matmuls read, and each that unsorts a result."""
    for matmul in joint.find_nodes(op="call_function", target=_GROUPED):
        for unsorted in (each for each in matmul.users if _only_reorders(each, matmul)):
            _mark_for_recomputing([unsorted, unsorted.args[0]])
        for operand in matmul.args[:2] if is_backward(matmul) else ():
            *_, rows = views = [*_views_to(operand)]
            is_gathered = rows.target in _GATHERS and _may_be_saved(rows.args[0])
            if is_gathered and all(each.target is _GROUPED for each in _readers(rows)):
                _mark_for_recomputing(views)


def _may_be_saved(table: fx.Node) -> bool:
    """Whether nothing may write to a tensor later: it is no input, or eager saves it too."""
    *_, base = _views_to(table)
    if base.target is aten.clone.default:  # which stands for an input that the graph writes to
        return _may_be_saved(base.args[0])
    return base.op != "placeholder" or any(map(is_backward, filter(_is_matmul, _readers(base))))


def _only_reorders(node: fx.Node, rows: fx.Node) -> bool:
    """Whether a node stores some rows into a fresh tensor, which no matmul reads."""
    is_store = node.target in _STORES and rows in node.args[1:] and not is_backward(node)
    is_fresh = is_store and family_in_table(node.args[0].target) is Family.SOURCE
    return is_fresh and True not in node.args[3:] and not any(map(_is_matmul, _readers(node)))


def _mark_for_recomputing(nodes: list[fx.Node]) -> None:
    for node in (each for each in nodes if not is_backward(each)):
        node.meta.setdefault("recompute", CheckpointPolicy.MUST_RECOMPUTE)
        node.meta.setdefault("ac_graph_id", 0)


def _is_matmul(node: fx.Node) -> bool:
    return family_in_table(node.target) is Family.MATMUL


def _is_elementwise(node: fx.Node) -> bool:
    return is_view(node) or family_in_table(node.target) is Family.POINTWISE


def _following_matmuls(joint: fx.Graph) -> dict[fx.Node, bool]:
    """The results of elementwise work on inputs and matmuls, each with whether it has a matmul."""
    found: dict[fx.Node, bool] = {}
    for node in (each for each in joint.nodes if not is_backward(each)):
        operands = [each for each in node.all_input_nodes if _is_tensor(each)]
        if _is_matmul(node) or not operands:
            found[node] = _is_matmul(node)
        elif _is_elementwise(node) and all(each in found for each in operands):
            found[node] = any(map(found.__getitem__, operands))
    return found


def _is_tensor(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor | list | tuple)


def _views_to(node: fx.Node) -> Iterator[fx.Node]:
    """Yields a node, and then what it is a view of."""
    yield node
    if is_view(node):
        yield from _views_to(node.args[0])


def _readers(node: fx.Node) -> Iterator[fx.Node]:
    """Yields the nodes that read a tensor's values, through any views."""
    for user in node.users:
        if is_view(user):
            yield from _readers(user)
        elif user.op == "output" or _is_tensor(user):
            yield user


def _gradients_reading(node: fx.Node) -> list[fx.Node]:
    return [each for each in _readers(node) if is_backward(each) and _is_elementwise(each)]


def _redone(activation: fx.Node) -> list[fx.Node]:
    """The work that gives an activation from what the gradients read anyway, if there is any."""
    work = [activation]
    for node in work:
        if not _is_elementwise(node):
            return []
        operands = filter(_is_tensor, node.all_input_nodes)
        work += [each for each in operands if not (each in work or _gradients_reading(each))]
    return work


def _delay(matmul: fx.Node, gradients: set[fx.Node]) -> None:
    """Moves a matmul and what follows from it behind all of `gradients`, unless those need it."""
    moved, waiting, node = [matmul], {each for each in gradients if each > matmul}, matmul
    while waiting:
        waiting.discard(node := node.next)
        if any(each in moved for each in node.all_input_nodes):
            if node in gradients:
                return
            moved.append(node)
    for each in reversed(moved if node is not matmul else []):
        node.append(each)
