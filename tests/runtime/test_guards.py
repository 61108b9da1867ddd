"""A call that differs from the one before it in one way must not take that one's plan."""

import pytest
import torch

from compiler import FusionError, fuse
from compiler.runtime.arguments import describe_call
from compiler.runtime.guards import call_guard
from compiler.runtime.patterns import Pattern


def program(x, number=2, flag=True):
    return x * number if flag else x - number


CHANGES = {
    "size": lambda x: (x[:4], 2, True),
    "strides": lambda x: (x.T, 2, True),
    "rank": lambda x: (x[None], 2, True),
    "dtype": lambda x: (x.float(), 2, True),
    "alignment": lambda x: (x.as_strided((8, 8), (8, 1), 1), 2, True),
    "device": lambda x: (x.cpu(), 2, True),
    "the number's type": lambda x: (x, 2.5, True),
    "a tensor for the number": lambda x: (x, x, True),
    "flag": lambda x: (x, 2, False),
    "count": lambda x: (x, 3),
}


def square(device):
    return torch.arange(72, dtype=torch.int32, device=device)[:64].view(8, 8)


@pytest.mark.parametrize("change", CHANGES)
def test_each_change_is_noticed(change, device):
    fused, x = fuse(program), square(device)
    for arguments in [(x, 2, True), CHANGES[change](x), (x, 2, True)]:
        torch.testing.assert_close(fused(*arguments), program(*arguments))


def test_a_refused_tensor_is_refused_after_one_that_looks_like_it():
    fused, z = fuse(program), torch.tensor([1j, 2j])
    fused(z.real)
    for bad in (torch._neg_view(z.real), z.real.to("meta"), z.real.to_sparse()):
        with pytest.raises(FusionError):
            fused(bad)


def test_this_pytorch_can_recognize_a_repeat(device):
    first = square(device), 2, True
    call = describe_call(first)
    assert call_guard(first, Pattern(call.library, {0: call.arguments[0]}, {}))(
        (square(device), 7, True)
    )


def test_a_tensor_that_is_given_twice_is_recognized_only_as_such(device):
    x, y = square(device), square(device)
    call = describe_call((x, x))
    guard = call_guard((x, x), Pattern(call.library, dict(enumerate(call.arguments)), {}))
    assert (guard((y, y)), guard((x, y.T))) == (True, False)
