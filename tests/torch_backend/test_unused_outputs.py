"""A backward pass whose loss does not use every output."""

import pytest
import torch
from torch._dynamo import compiled_autograd

from compiler.frontend.torch_backend import summaries, unused_outputs
from compiler.launch.program import Launch
from tests.tensors import randn
from tests.torch_backend.comparing import strict


@pytest.fixture(autouse=True)
def _any_output_is_large(monkeypatch):
    monkeypatch.setattr(unused_outputs, "LEAST_BYTES", 0)


def head(x, w):
    logits = (x @ w).tanh()
    return logits.square().mean(), logits, logits.argmax(1)


def operands(device, rows=5):
    return [randn(*shape, device=device).requires_grad_() for shape in ((rows, 7), (7, 9))]


def assert_same_gradients(function, compiled, arguments, used):
    def gradients(own):
        outputs = own(*arguments)
        loss = sum(outputs[place].sin().sum() for place in used)
        return torch.autograd.grad(loss, arguments, materialize_grads=True)

    torch.testing.assert_close(gradients(compiled), gradients(function))


def test_no_kernel_reads_zeros_for_an_unused_output(device):
    def large_inputs():
        launch = next(s for s in summaries.programs()[-1].steps if isinstance(s, Launch))
        return sum(each.spec.shape == (5, 9) for each in launch.inputs)

    compiled, counts = strict(head), []
    for used in ([0], [0, 1]):
        assert_same_gradients(head, compiled, operands(device), used)
        counts.append(large_inputs())
    assert counts == [1, 2]


@pytest.mark.parametrize("dynamic", [False, True])
def test_each_call_may_use_other_outputs(dynamic, device):
    compiled = strict(head, dynamic=dynamic)
    for turn, used in enumerate([[0], [1], [0], [0, 1], [1], [0]]):
        assert_same_gradients(head, compiled, operands(device, 5 + turn * dynamic), used)


PROGRAMS = {
    "a gradient that is only passed on": lambda x, w: (x.sin(), w + 1),
    "a gradient that a matmul reads": lambda x, w: (x.sin(), x @ w),
    "a gradient that PyTorch reads": lambda x, w: (x.sin(), torch.fft.rfft(w).abs()),
    "a transposed output": lambda x, w: (x.sin(), (w.T * 2).exp()),
    "views of one result": lambda x, w: (x.sin(), (y := x @ w)[1:], y.T),
    "a size that data decides": lambda x, w: (x.sin(), w[w > 0].exp()),
    "such a size between": lambda x, w: (x.sin(), w * w[w > 0].sum() / 32),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_an_unused_output_adds_nothing_to_the_gradients(name, device):
    compiled = strict(PROGRAMS[name], fullgraph=True, dynamic=True)
    for used in ([0], [1]):
        assert_same_gradients(PROGRAMS[name], compiled, operands(device), used)


def test_an_input_that_is_returned_keeps_its_own_functions_zeros():
    class Twice(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: (x * 2, x * 3))
        backward = staticmethod(lambda ctx, a, b: a * 2 + b * 3)

    x = torch.ones(4, requires_grad=True)
    _, y, _ = strict(lambda t: (t.contiguous(), t + 1, t.exp()))(Twice.apply(x)[0])
    y.sum().backward()
    assert x.grad.tolist() == [2.0] * 4


def test_compiled_autograd_still_gets_zeros():
    arguments = operands("cpu")
    loss = strict(head)(*arguments)[0]
    with compiled_autograd._enable(torch.compile(backend="eager")):
        loss.backward()
    expected = torch.autograd.grad(head(*arguments)[0], arguments)
    torch.testing.assert_close([each.grad for each in arguments], list(expected))
