"""`torch.compile`'s modes and options, ours and Inductor's."""

import pytest
import torch
from torch._inductor import list_mode_options

from compiler.frontend.torch_backend.options import Options, read_options


def doubled(**settings):
    return torch.compile(lambda x: x * 2, backend="fusetune", **settings)(torch.ones(2)).tolist()


@pytest.mark.filterwarnings("error:fusetune")
@pytest.mark.parametrize("mode", list_mode_options())
def test_each_of_inductors_modes_is_accepted(mode):
    assert doubled(mode=mode) == [2, 2]


@pytest.mark.filterwarnings("error:fusetune")
def test_inductors_options_are_accepted():
    options = {"max_autotune": True, "epilogue-fusion": True, "triton.cudagraphs": True}
    assert doubled(options=options | {"shape_padding": True, "fallback_random": False}) == [2, 2]


def test_an_option_that_asks_for_other_results_gets_a_warning():
    with pytest.warns(UserWarning, match="ignores 'fallback_random': its random numbers"):
        assert doubled(options={"fallback_random": True}) == [2, 2]


@pytest.mark.parametrize(
    ("mode", "options", "replays"),
    [
        (None, None, True),
        ("reduce-overhead", None, True),
        ("max-autotune-no-cudagraphs", None, False),
        (None, {"cudagraphs": False}, False),
        (None, {"triton.cudagraphs": False}, False),
        (None, {"cudagraphs": True, "triton.cudagraphs": False}, True),
    ],
)
def test_a_request_for_no_cuda_graphs_is_honoured(mode, options, replays):
    assert read_options(mode, options) == Options(cudagraphs=replays)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"options": {"strct": True}}, "has the option 'strct': did you mean 'strict'"),
        ({"options": {7: True}}, "has the option '7': ours are strict, cudagraphs"),
        ({"options": {"strict": "yes"}}, "'strict' takes True or False, not 'yes'"),
        ({"mode": "fastest"}, "no mode 'fastest': use one of default"),
    ],
)
def test_a_wrong_setting_is_refused(settings, message):
    with pytest.raises(RuntimeError, match=message):
        doubled(**settings)
