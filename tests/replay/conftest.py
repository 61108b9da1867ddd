import weakref

import pytest
import torch

import compiler.frontend.torch_backend  # noqa: F401 (it registers the backend, if not installed)
from compiler.runtime.arrays import PyTorch
from compiler.runtime.replay import store
from compiler.runtime.replay.recording import Recording
from tests.replay.stand_in import HostRecorder, caching_allocator, draw_seed


@pytest.fixture(autouse=True)
def own_store(request, monkeypatch):
    """Each test starts with no graphs. On the CPU, a stand-in records them."""
    torch.compiler.reset()
    monkeypatch.setattr(store, "_lanes", weakref.WeakValueDictionary())
    monkeypatch.setattr(store, "_tables", weakref.WeakValueDictionary())
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr(store, "RECORDER", HostRecorder)
        monkeypatch.setattr(PyTorch, "_allocate", caching_allocator())
        monkeypatch.setattr(PyTorch, "draw_seed", draw_seed)


@pytest.fixture
def replays(monkeypatch):
    """A list that gets the `id` of each recording as it runs."""
    ran, run = [], Recording.run

    def noting(recording, *arguments):
        ran.append(id(recording))
        return run(recording, *arguments)

    monkeypatch.setattr(Recording, "run", noting)
    return ran
