import copy

import torch
from torch.utils import _pytree as pytree

from compiler.frontend.torch_backend import summary


def strict(function, **settings):
    return torch.compile(function, backend="fusetune", options={"strict": True}, **settings)


def sharing(tensors):
    """Which of them share memory, as each one's first sharer."""
    places = [each.untyped_storage().data_ptr() for each in tensors]
    return [places.index(each) for each in places]


def assert_like_eager(function, *arguments, compiled=None, **tolerances):
    """In results, strides, aliasing, and what becomes of the arguments."""
    outcomes = []
    for each in (compiled or strict(function, fullgraph=True), function):
        own = copy.deepcopy(arguments)
        leaves = pytree.tree_leaves((each(*own), own))
        outcomes.append([leaf for leaf in leaves if isinstance(leaf, torch.Tensor)])
    found, expected = outcomes
    torch.testing.assert_close(found, expected, check_stride=True, equal_nan=True, **tolerances)
    assert sharing(found) == sharing(expected)


def left_to_pytorch(graphs=1):
    """The ops of the latest graphs that PyTorch ran."""
    return {name for graph in summary().graphs[-graphs:] for name, _ in graph.left}


def assert_gradients_like_eager(function, *arguments, compiled=None, **tolerances):
    """In results, and in the gradients of all floating arguments."""
    outcomes = []
    for each in (compiled or strict(function, fullgraph=True), function):
        own = [a.detach().clone().requires_grad_(a.is_floating_point()) for a in arguments]
        results = pytree.tree_leaves(each(*own))
        sum(r.float().sin().sum() for r in results if r.requires_grad).backward()
        outcomes.append((results, [a.grad for a in own]))
    torch.testing.assert_close(*outcomes, **tolerances)
