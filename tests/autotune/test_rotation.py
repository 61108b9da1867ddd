import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from autotune.measure.rotation import rotation
from compiler.runtime.arguments import describe_call
from compiler.runtime.arrays import PyTorch

SLICES = st.builds(slice, st.integers(0, 5), st.integers(0, 12), st.integers(1, 3))


@given(st.lists(st.tuples(SLICES, SLICES, st.booleans()), min_size=1, max_size=3), st.booleans())
def test_copies_keep_their_values_strides_alignment_and_overlaps(views, is_torch):
    memory = np.arange(144, dtype=np.float16).reshape(12, 12)
    memory = torch.from_numpy(memory) if is_torch else memory[::-1]
    arrays = [memory[a, b].T if flip else memory[a, b] for a, b, flip in views]
    call, before = describe_call([*arrays, 0.5]), np.array(memory.tolist())
    (copies,) = rotation([*arrays, 0.5], call.library, 1)
    assert describe_call(copies).arguments == call.arguments
    copies[0][...] = -1
    assert memory.tolist() == before.tolist()
    arrays[0][...] = -1
    assert [each.tolist() for each in copies[:-1]] == [each.tolist() for each in arrays]


def test_expanded_and_0_d_tensors_and_parameters_are_copied(device):
    weight = torch.arange(4.0, device=device, requires_grad=True)
    arrays = [weight.expand(3, 4), torch.tensor(True, device=device)]
    for copies in rotation(arrays, describe_call(arrays).library, 1):
        assert [each.tolist() for each in copies] == [[[0, 1, 2, 3]] * 3, True]
        assert copies[0].stride() == (0, 1)


@pytest.mark.gpu
def test_a_pass_over_the_sets_moves_twice_the_cache():
    cache_bytes = torch.cuda.get_device_properties(0).L2_cache_size
    sets = rotation([torch.ones(999, device="cuda")], PyTorch(0), cache_bytes // 4)
    assert len({each[0].data_ptr() for each in sets}) == 8
