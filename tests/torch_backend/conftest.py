import pytest
import torch

from compiler.frontend.torch_backend.summaries import forget


@pytest.fixture(autouse=True)
def fresh_compiler():
    """Dynamo would reuse another test's graphs, and the summary would show them."""
    torch.compiler.reset()
    forget()  # of graphs that never went through Dynamo
    torch.manual_seed(0)
