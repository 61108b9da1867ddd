"""The examples of docs/training.md train as eager PyTorch does, in our kernels."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.manual import ROOT


def outcomes_of_ranks(count, folder, device, names):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    shared = os.environ | {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "WORLD_SIZE": str(count),
        "LOCAL_WORLD_SIZE": str(count),
        "CUDA_VISIBLE_DEVICES": "" if device == "cpu" else "0",
        "HF_HUB_OFFLINE": "1",
        "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path[1:]]),
    }
    command = [sys.executable, "-P", Path(__file__).with_name("training_rank.py"), *names]
    ranks = [
        subprocess.Popen(command, cwd=folder, env=shared | {"RANK": rank, "LOCAL_RANK": rank})
        for rank in map(str, range(count))
    ]
    try:
        assert [rank.wait(600) for rank in ranks] == [0] * count
    finally:
        for rank in ranks:
            rank.kill()
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(count)]


@pytest.mark.parametrize(
    ("device", "names"),
    [
        pytest.param("cpu", ["fsdp2", "ddp", "trainer"], id="cpu"),  # ranks are slow to start
        pytest.param("cuda", ["fsdp2", "ddp"], id="cuda", marks=pytest.mark.gpu),
        pytest.param("cuda", ["trainer"], id="cuda-trainer", marks=pytest.mark.gpu),
    ],
)
def test_an_example_gives_eagers_losses_and_weights(device, names, tmp_path):
    count = 2 if device == "cpu" else 1  # NCCL wants a GPU for each rank
    for outcomes in outcomes_of_ranks(count, tmp_path, device, names):
        assert list(outcomes) == names
        for name, outcome in outcomes.items():
            assert outcome["loss"] == pytest.approx(outcome["eager_loss"], rel=1e-4), name
            assert outcome["distance"] < 1e-4, name
            assert outcome["launches"] > outcome["eager_launches"] == 0, name
            assert outcome["fused_share"] > 0.95, name
            assert outcome["roles"].count("backward") >= 1 + (name == "ddp"), name  # in pieces
