"""`autotune bench` on a user's script, whose own functions are the peers."""

from pathlib import Path

import pytest
import torch

from autotune.bench.originals import as_peer
from autotune.measure.data import Draw
from autotune.workloads.scripts import ScriptOptions, script_workloads
from compiler.runtime.arguments import device_of
from compiler.runtime.runner import link

SCRIPT = """
import sys, torch
import compiler.frontend.torch_backend
from compiler import fuse, ops
from neighbour import twice

x = torch.randn(6, 8, device=sys.argv[1])
inner = fuse(lambda x: ops.relu(x), reference=torch.relu)

@fuse
def outer(given, scale, *, flag):
    return twice(inner(given["x"])) * scale * torch.tensor(3.0) if flag else -given["x"]

outer({"x": x}, 0.5, flag=True)
torch.compile(lambda x: (x.bfloat16() + 1).sin().sum(0), backend="fusetune")(x)
fuse(lambda x, w: (x * w).softmax(-1))(x, x[0].clone().requires_grad_()).backward(x)
fuse(lambda x: ops.tanh(x))(x)
"""


@pytest.fixture
def own_script(tmp_path):
    (tmp_path / "neighbour.py").write_text("def twice(x):\n    return 2 * x\n")
    (tmp_path / "mine.py").write_text(SCRIPT)
    return tmp_path / "mine.py"


def test_each_peer_computes_what_its_fusion_does(own_script, device, monkeypatch):
    monkeypatch.syspath_prepend(own_script.parent)
    options = ScriptOptions([device], wants_originals=True)
    *plain, forward, backward, _ = script_workloads(own_script, options)

    def both(workload):
        library, original = workload.library, workload.original.load()
        given = Draw(workload.concretized(), workload.arguments, 0, positive=False).on(library)
        ours = link(workload.planned(device_of(library)).program, library)(*given)
        return ours, as_peer(original, original.function, library)(*given)

    for ours, theirs in map(both, plain):
        theirs = theirs if isinstance(theirs, list) else [theirs]
        torch.testing.assert_close([*ours], theirs, rtol=0.02, atol=0.02)
    assert len(plain) == 2
    torch.testing.assert_close(both(forward)[1].sum(-1), torch.ones(6, device=device))
    assert [each.shape for each in both(backward)[1]] == [(8,)]


def test_a_script_is_timed_beside_its_own_functions(autotune, own_script, device):
    peers = ["--peer", "eager"] + ["--peer", "inductor"] * (device == "cuda")
    status, rows, messages = autotune(
        "bench", own_script, *peers, "--rounds", 1, "--json", "--", device
    )
    assert status == 0
    assert [row["eager_us"] is not None for row in rows] == [True] * 4 + [False], messages
    assert all(row["inductor_us"] for row in rows[:4]) == (device == "cuda"), messages
    assert "reference=" in messages


@pytest.mark.parametrize("xp", ["numpy", pytest.param("cupy", marks=pytest.mark.gpu)])
def test_an_array_function_is_timed_beside_its_own_library(autotune, xp):
    Path("mine.py").write_text(
        f"import {xp} as xp\nfrom compiler import fuse\n"
        "fuse(lambda x, a: xp.exp(x) * a)(xp.ones(99, 'f'), 2.0)"
    )
    (row,) = autotune("bench", "mine.py", "--rounds", 1, "--json")[1]
    assert (row["eager_us"] > 0, row["inductor_us"]) == (True, None)
    assert (row["cupy_fuse_us"] is not None) == (xp == "cupy")
