"""Random matmuls with sliced, paired, joined and reduced results, at ragged sizes that vary."""

import torch
from hypothesis import given, note
from hypothesis import strategies as st

from compiler import DataType, fuse, ops
from tests.matmul_cutlass.running import WAYS, assert_exact
from tests.tensors import laid_out

# Any piece of a joined operand is whole tiles of these.
_WAYS = [name for name in WAYS if "wide" not in name and name != "pingpong"]


def gate(library, c, half):
    return [library.relu(c[..., : c.shape[-1] // 2]) * c[..., c.shape[-1] // 2 :]]


def rope(library, c, half):
    heads = c.reshape(*c.shape[:-1], -1, 2 * half).permute(0, 2, 1, 3)
    return [heads * 2 + library.cat([-heads[..., half:], heads[..., :half]], -1)]


def partial_rope(library, c, half):
    heads = c.reshape(*c.shape[:-1], -1, 64)
    first, second, rest = heads[..., :8], heads[..., 8:16], heads[..., 16:]
    return [library.cat([first - second, second + first, rest], -1)]


def sections(library, c, half):
    return [c[..., :half] + 1, c[..., half + 8 :] * 2, -c]


def doubled(library, c, half):
    return [library.cat([c + 1, library.relu(c)], -1)]


def reducing(name, dims):
    def reduce(library, c, half):
        wide = c if library is torch else ops.cast(c, DataType.Float)
        reduction = torch.amax if (library, name) == (torch, "max") else getattr(library, name)
        return [reduction(wide - 3, dims), c + 1][: 1 + (half > 8)]

    return reduce


_EPILOGUES = {each.__name__: each for each in (gate, rope, partial_rope, sections, doubled)}
_EPILOGUES |= {
    f"{name} over {dims}": reducing(name, dims)
    for name in ("sum", "max")
    for dims in ([2], [0, 1], [0, 1, 2])
}


def matmuls(library, joining, xs, ws):
    if joining == "added":
        return [xs[0] @ ws[0].T + xs[1] @ ws[1].T]
    return [xs[0] @ w.T for w in ws[: 1 + (joining == "shared")]]


@given(
    epilogue=st.sampled_from(list(_EPILOGUES)),
    joining=st.sampled_from(["alone", "added", "shared"]),
    way=st.sampled_from(_WAYS),
    half=st.sampled_from([8, 16, 32]),
    width=st.sampled_from([64, 192, 320]),
    order=st.permutations([0, 1]),
    padding=st.sampled_from([0, 0, 0, 4]),  # with which CUTLASS needs a copy
    lengths=st.lists(st.integers(2, 75), min_size=3, max_size=3, unique=True),
)
def test_a_random_epilogue_at_several_lengths(
    epilogue, joining, way, half, width, order, lengths, padding, hopper, fewest_segments
):
    def program(library, xs, ws):
        results = matmuls(library, joining, xs, ws)
        return [t for c in results for t in _EPILOGUES[epilogue](library, c, half)]

    def operands(length):
        xs = [
            laid_out((2, length, 392), range(3), dtype=torch.bfloat16, device=hopper, offset=n)
            for n in (0, 8)
        ]
        ws = [
            laid_out((width, 392), order, dtype=torch.bfloat16, device=hopper, padding=n)
            for n in (8, padding)
        ]
        # Sums of so few small whole numbers are exact, however they are rounded.
        for each in (*xs, *ws):
            each.mul_(each.abs() > 7).sign_()
        return xs, ws

    fused = fuse(lambda xs, ws: program(ops, xs, ws))
    segments = fused.explain(*operands(lengths[0])).segments
    note([each.ops for each in segments])
    assert segments[0].scheduler == "matmul" or joining == "shared"
    fused = fused.with_params({0: WAYS[way]} if len(segments) == 1 else {})
    for length in lengths:
        given = operands(length)
        expected = program(torch, *([each.double() for each in own] for own in given))
        for pair in zip(fused(*given), expected, strict=True):
            assert_exact(*pair)
