import numpy as np
import pytest
import torch
from torch.nn import functional

from compiler import DataType, FusionDefinition, FusionError, counters, fuse, ops
from tests.tensors import laid_out, randn

X = randn(4, 6)
INDEX = torch.tensor([[2, 0, 5], [1, 1, 3]])


@pytest.mark.parametrize(
    "key",
    [
        np.s_[1],
        np.s_[-1, 2, ::3],
        np.s_[..., 1::2, None],
        np.s_[None, 2:, :-2, 3],
        np.s_[:, 4:100],
        np.s_[:, 7:],
        np.s_[3:1],
        np.s_[-100:, -3:],
        np.s_[0, 0, 0],
    ],
    ids=str,
)
def test_indexing_is_pythons(key, device):
    x = randn(4, 6, 8, device=device)
    view, computed = fuse(lambda x: (x[key], (x * 2)[key] + 1))(x)
    torch.testing.assert_close((view, computed), (x[key], x[key] * 2 + 1))
    assert view.numel() == 0 or view.data_ptr() == x[key].data_ptr()
    np.testing.assert_array_equal(fuse(lambda x: x[key])(x.cpu().numpy()), x.cpu().numpy()[key])


def test_indexing_with_a_tensor_is_pytorchs(device):
    def program(x, index):
        return x[:, index], x[1, index[0], None, 2:], x[..., index[0, 0]], x[index[1], :, -1]

    x, index = randn(4, 6, 8, device=device), INDEX.to(device)
    torch.testing.assert_close(fuse(program)(x, index), program(x, index))


@pytest.mark.parametrize("half", [8, 9, 33])
def test_rope_is_one_kernel(half, device):
    def rope(x, cos, sin, cat):
        return x * cos + cat([-x[..., half:], x[..., :half]], -1) * sin

    x = laid_out((2, 3, 5, 2 * half), [0, 2, 1, 3], dtype=torch.bfloat16, device=device)
    cos, sin = (
        laid_out((5, 2 * half), [0, 1], offset=n, dtype=x.dtype, device=device) for n in (0, 1)
    )
    before = counters().launches
    result = fuse(lambda *tensors: rope(*tensors, ops.cat))(x, cos, sin)
    torch.testing.assert_close(result, rope(x, cos, sin, torch.cat), check_stride=True)
    assert counters().launches == before + 1


def test_a_reshape_shares_memory_exactly_when_pytorchs_does(device):
    x = randn(4, 6, 10, device=device)
    for source in (x, x[:, :, :4], x[:, :3], x.transpose(0, 1), x[:1].expand(4, 6, 10)):
        for shape in ((-1,), (2, 2, -1), (-1, source.shape[2]), (*source.shape[:2], 2, -1)):
            result, expected = fuse(lambda x, s: x.reshape(s))(source, shape), source.reshape(shape)
            torch.testing.assert_close(result, expected)
            assert (result.data_ptr() == x.data_ptr()) == (expected.data_ptr() == x.data_ptr())


def test_views_of_one_result_share_its_memory_and_an_expansion_stays_one(device):
    @fuse
    def program(x):
        y = x + 1
        return y[:, :3], y[:, 3:], y, ops.expand(ops.neg(x)[:1], [5, -1])

    x = randn(4, 6, dtype=torch.bfloat16, device=device)
    left, right, whole, expanded = program(x)
    assert left.data_ptr() == whole.data_ptr() == right.data_ptr() - 6
    torch.testing.assert_close(expanded, (-x)[:1].expand(5, -1), check_stride=True)


@pytest.mark.parametrize("as_numpy", [False, True])
@pytest.mark.parametrize(("order", "strides"), [([0, 1, 2], (1, 2, 2)), ([1, 0, 2], (1, 1, 2))])
def test_stride_order_gives_dense_strides_to_axes_of_size_one_too(order, strides, as_numpy):
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.stride_order(fd.define_tensor([-1, 1, -1]), order))
    x = randn(2, 1, 3)
    (result,) = fd.execute([x.numpy() if as_numpy else x])
    torch.testing.assert_close(torch.as_tensor(result), x)
    assert torch.as_tensor(result).stride() == strides


def test_pad_and_cat_keep_channels_last(device):
    x = randn(2, 6, 5, 4, device=device).contiguous(memory_format=torch.channels_last)
    results = fuse(lambda x: (ops.pad(x, [1, 1]), ops.cat([x, x], 1)))(x)
    expected = functional.pad(x, [1, 1]), torch.cat([x, x], 1)
    torch.testing.assert_close(results, expected, check_stride=True)


def test_a_pads_value_is_not_touched_by_what_came_before(device):
    x = randn(3, 5, dtype=torch.half, device=device)
    result = fuse(lambda x, v: (ops.pad(ops.cos(x), [2, 0], v), ops.pad(x, [0, 1], v)))(x, -0.1)
    expected = functional.pad(x.cos(), [2, 0], value=-0.1), functional.pad(x, [0, 1], value=-0.1)
    torch.testing.assert_close(result, expected)


def test_cat_promotes_and_takes_empty_parts_and_hundreds_of_them(device):
    x, nothing = randn(2, 3, device=device), randn(0, device=device)
    result = fuse(lambda x, e: ops.cat([x[:, :0], x > 0, e, x, x[:, 3:]], 1))(x, nothing)
    torch.testing.assert_close(result, torch.cat([x > 0, x], 1))
    parts = [x[:, n % 3 :] + n for n in range(150)]
    torch.testing.assert_close(fuse(lambda *parts: ops.cat(parts, 1))(*parts), torch.cat(parts, 1))


def test_a_cat_whose_first_part_is_the_whole_row(device):
    x = laid_out((3, 40), [0, 1], device=device)
    torch.testing.assert_close(fuse(lambda x: ops.sum(ops.cat([x, x[:, :0]], 1), 1))(x), x.sum(1))


def test_cat_overlays_parts_that_are_padded_already():
    with FusionDefinition() as fd:
        a, b = fd.define_tensor([2]), fd.define_tensor([3])
        fd.add_output(fd.ops.cat([fd.ops.pad(a, [0, 3]), fd.ops.pad(b, [2, 0])], 0, True))
    assert fd.execute([torch.ones(2), torch.full((3,), 2.0)])[0].tolist() == [1, 1, 2, 2, 2]


def test_broadcast_in_dim_and_squeeze_undo_each_other():
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1])
        wide = fd.ops.broadcast_in_dim(x, [3, x.size(0), 1], [1])
        fd.add_output(fd.ops.neg(wide))
        fd.add_output(fd.ops.squeeze(wide, [0, -1], squeeze_expanded=True))
    wide, back = fd.execute([X[0]])
    torch.testing.assert_close((wide, back), (-X[0, :, None].expand(3, 6, 1), X[0]))


@pytest.mark.parametrize("width", [16, 5])
@pytest.mark.parametrize("max_norm", [None, 2.0])
def test_embedding(width, max_norm, device):
    index, table = INDEX.to(device), randn(6, width, device=device)
    embed = fuse(lambda index, table: ops.embedding_fwd(index, table, None, max_norm) * 2)
    expected = functional.embedding(index, table.clone(), max_norm=max_norm) * 2
    torch.testing.assert_close(embed(index, table), expected)
    assert len(embed.explain(index, table).segments) == 1


@pytest.mark.parametrize("power", [1.0, 0.0, float("inf"), float("-inf")])
def test_an_embeddings_norm_may_be_any_constant_or_scalar(power):
    table = randn(6, 5) * 3
    expected = functional.embedding(INDEX, table.clone(), max_norm=0.5, norm_type=power)

    def embed(index, table, p=power):
        return ops.embedding_fwd(index, table, None, 0.5, p)

    torch.testing.assert_close(fuse(embed)(INDEX, table), expected)
    torch.testing.assert_close(fuse(embed)(INDEX, table, power), expected)


def test_positions_may_be_computed_and_gathered_in_the_same_kernel(device):
    x, order = randn(6, 8, device=device), torch.tensor([3, 0, 5, 1, 1, 2], device=device)
    twice = fuse(lambda x, i: ops.index_select(x, ops.index_select(i, 5 - ops.iota(6), 0), 0))
    torch.testing.assert_close(twice(x, order), x[order.flip(0)])
    assert len(twice.explain(x, order).segments) == 1
    best = fuse(lambda x: ops.gather(x * 2, ops.argmax(x, 1, True), 1))(x)
    torch.testing.assert_close(best, x.amax(1, True) * 2)


def test_a_definition_needs_no_tensor_input(device):
    with FusionDefinition() as fd:
        n, fill = fd.define_scalar(DataType.Int), fd.define_scalar()
        fd.add_output(fd.ops.iota(n, 0.5, -2.0, DataType.Float))
        fd.add_output(fd.ops.full([2, n], fill, DataType.BFloat16))
    steps, filled = fd.execute([3, 1.5], device=device)
    assert (steps.tolist(), filled.tolist()) == ([0.5, -1.5, -3.5], [[1.5] * 3] * 2)
    assert (filled.device.type, filled.dtype) == (device, torch.bfloat16)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x[4], r"index 4 is out of range for axis 0 of \(4, 6\)"),
        (lambda x: x[::0], "step"),
        (lambda x: x[x > 0], "a mask would select .* use where"),
        (lambda x: x[0, 0, 0], "too many indices"),
        (lambda x: x.reshape(5, -1), r"cannot reshape \(4, 6\) to \(5, -1\): it has 24"),
        (lambda x: x.reshape(-1, -1), "only one size may be -1"),
        (lambda x: ops.expand(x, [4, 12]), "only a size of 1 stretches"),
        (lambda x: ops.squeeze(x, [0]), "to have size 1"),
        (lambda x: ops.pad(x, [1]), "a pair of widths"),
        (lambda x: ops.pad(x, [-4, -3]), "with a size of -1"),
        (lambda x: ops.cat([x, x.T]), r"equal sizes on axis 1, but got \(4, 6\) and \(6, 4\)"),
        (lambda x: ops.cat([x, x[0]]), "one rank"),
        (lambda x: ops.gather(x, x, 0), "int64 or int32, not float32"),
        (lambda x: ops.gather(x, ops.full([5, 1], 0, DataType.Int), 1), "larger than its source"),
        (lambda x: ops.index_select(x[:0], ops.iota(2), 0), "which is empty"),
        (lambda x: ops.stride_order(x, [1, 1]), "not a permutation"),
        (lambda x: ops.full([2**40, 2**40], 0, x.dtype), r"over 2\^62 elements"),
        (lambda x: ops.pad(ops.iota(3), [1, 0], float("nan")), "nan does not fit in int64"),
        (lambda x: ops.normal(0, -1, [3]), "std is -1, which is below 0"),
        (lambda x: ops.iota(3, 0, 0), "step cannot be 0"),
    ],
)
def test_a_mistake_is_named_at_the_users_line(function, message):
    line = function.__code__.co_firstlineno
    with pytest.raises(FusionError, match=f"test_movement.py:{line}: .*{message}"):
        fuse(function)(X)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda o, x: o.slice(x, [0], [4], [2]), "only the constant 1 as a stride"),
        (lambda o, x: o.slice(x, [3], [2]), "0 <= start <= end"),
        (lambda o, x: o.cat([x, o.cast(x, DataType.Half)]), "one dtype throughout"),
        (lambda o, x: o.pad(o.cast(x, DataType.Int), [1, 1], 0.5), "cannot pad"),
    ],
)
def test_a_definition_keeps_to_nvfusers_rules(mistake, message):
    fd = FusionDefinition()
    with pytest.raises(FusionError, match=message):
        mistake(fd.ops, fd.define_tensor([-1]))


def test_a_tensor_unpacks_along_its_first_axis():
    def program(x):
        first, second = x.reshape(2, len(x), 3)
        return first - second

    torch.testing.assert_close(fuse(program)(X), program(X))


def test_a_result_too_large_to_store_is_refused():
    with pytest.raises(FusionError, match=r"\(1048576, 1048576\) is over 2\^36 elements"):
        fuse(lambda x: ops.expand(x[0, :1], [2**20, 2**20]) + 1)(X)
