import pytest

from compiler.runtime import executor
from compiler.runtime.cuda import cuda_device
from tests.matmul_cutlass.stand_in import HopperStandIn


@pytest.fixture
def hopper(device, monkeypatch):
    """Where to put arrays, so that they run on CUTLASS or on its stand-in."""
    if device == "cpu":
        monkeypatch.setattr(executor, "device_of", lambda _: HopperStandIn())
    elif cuda_device(0).target.arch != "sm_90a":
        pytest.skip("needs a Hopper GPU")
    return device
