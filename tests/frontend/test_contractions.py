"""The forms that `einsum` and `generic` take, and what they say of a mistake."""

import pytest
import torch

from compiler import FusionDefinition, FusionError, fuse, ops
from tests.tensors import randn

MAPS = [lambda m, n, k: (m, k), lambda m, n, k: (k, n), lambda m, n, k: (m, n)]


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("ij,jk", [(2, 3), (3, 4)]),
        ("bA, Ac", [(2, 3), (3, 4)]),
        ("aZ", [(2, 3)]),
        ("ii", [(3, 3)]),
        ("...ij,...jk->...ik", [(2, 1, 2, 3), (5, 3, 4)]),
        ("i...j,j", [(2, 5, 6, 3), (3,)]),
        ("...i->i", [(2, 5, 3)]),
        ("bn,anm,bm->ba", [(2, 5), (3, 5, 4), (2, 4)]),
        (",i->i", [(), (3,)]),
    ],
)
def test_an_equation_means_what_it_does_in_pytorch(equation, shapes):
    operands = [randn(*shape) for shape in shapes]
    result = fuse(lambda *xs: ops.einsum(equation, xs))(*operands)
    torch.testing.assert_close(result, torch.einsum(equation, *operands))


@pytest.mark.parametrize(
    ("equation", "message"),
    [
        ("ij->i", "names 1 operands, but einsum got 2"),
        ("ijk,jk", "names 3 axes of operand 0, which has 2"),
        ("i1,jk", "'i1' in 'i1,jk' is not letters"),
        ("ij,jk->iz", "has z but no operand has it"),
        ("ij,jk->ii", "has i twice"),
        ("ij,ik", r"\(2, 3\) and \(3, 4\): i runs over 2 on one side and 3"),
        ("ii,jk", "i repeats on axes of sizes 2 and 3"),
    ],
)
def test_a_bad_equation_says_what_is_wrong(equation, message):
    with pytest.raises(FusionError, match=rf"test_contractions.py:\d+: .*{message}"):
        fuse(lambda a, b: ops.einsum(equation, a, b))(randn(2, 3), randn(3, 4))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"indexing_maps": MAPS[1:]}, "a map for each of 2 inputs and one for the output"),
        ({"iterator_types": ["parallel", "parallel", "window"]}, "not 'window'"),
        ({"iterator_types": ["parallel", "parallel"]}, "map 0 must take 2 arguments"),
        ({"first": lambda m, n, k: (m,)}, "map 0 gives 1 indices for 2 axes"),
        ({"first": lambda m, n, k: (k, m)}, "d0 runs over 300 on one side and 2"),
        ({"first": lambda m, n, k: (m, k + 1)}, r"reaches index 300 on axis 1 of \(2, 300\)"),
        ({"first": lambda m, n, k: (m - n, k)}, "reaches index -3 on axis 0"),
        ({"first": lambda m, n, k: (k % 3, k)}, "reaches index 2 on axis 0"),
        ({"first": lambda m, n, k: (2, k)}, "reaches index 2 on axis 0"),
        ({"first": lambda m, n, k: (m / 2, k)}, "must be an int, not float64"),
        ({"indexing_maps": [lambda m, n, k: (0, 0)] * 3}, "loop d0 has no size"),
        ({"indexing_maps": [*MAPS[:2], lambda m, n, k: (m, n // 2)]}, "a loop or a constant"),
        ({"body": lambda x, y: x * y}, "body must take 3 arguments"),
        ({"body": lambda x, y, acc: None}, "must return one element"),
        ({"body": lambda x, y, acc: acc + ops.sum(x)}, "only elementwise ops"),
        ({"body": lambda x, y, acc: acc + ops.rand_like(x)}, "one number for all elements"),
        ({"body": lambda x, y, acc: acc if x > y else x}, "cannot branch"),
        (
            {"body": lambda x, y, acc: acc * x + y},
            "at most 256 steps are allowed, and this has 300",
        ),
    ],
)
def test_a_bad_generic_says_what_is_wrong(change, message):
    options = {
        "indexing_maps": [change.get("first", MAPS[0]), *MAPS[1:]],
        "iterator_types": ["parallel", "parallel", "reduction"],
        "body": lambda x, y, acc: acc + x * y,
    } | {name: value for name, value in change.items() if name != "first"}
    fused = fuse(lambda a, b, c: ops.generic([a, b], c, **options))
    with pytest.raises(FusionError, match=rf"test_contractions.py:\d+: .*{message}"):
        fused(randn(2, 300), randn(300, 4), randn(2, 4))


def test_a_definition_checks_its_indices_at_each_call():
    with FusionDefinition() as fd:
        x, w, out = (fd.define_tensor([-1]) for _ in range(3))
        maps = [lambda i, k: (i + k,), lambda i, k: (k,), lambda i, k: (i,)]
        kinds = ["parallel", "reduction"]
        fd.add_output(fd.ops.generic([x, w], out, maps, kinds, lambda x, w, acc: acc + x * w))
    x, w = torch.arange(5.0), torch.tensor([1.0, 10.0])
    assert fd.execute([x, w, torch.zeros(4)])[0].tolist() == [10, 21, 32, 43]
    with pytest.raises(FusionError, match=r"reaches index 5 on axis 0 of \(5,\)"):
        fd.execute([x, w, torch.zeros(5)])
    with pytest.raises(FusionError, match="only execute can schedule generic"):
        fd.manual_explain([x, w, torch.zeros(4)])
