"""Which contractions get a name, which run as one product, and that all have the right values."""

import itertools
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from compiler import DataType, FusionDefinition, fuse, ops
from compiler.frontend.fuse import trace
from compiler.heuristics.registry import accepting
from compiler.heuristics.schedulers.matmul import cutlass
from compiler.runtime.arguments import describe_call
from tests.tensors import H100, laid_out, problem_for, problems_for, randn

NAMED = {
    "mk,kn->mn": "matmul",
    "km,kn->mn": "matmul_transpose_a",
    "mk,nk->mn": "matmul_transpose_b",
    "bmk,bkn->bmn": "batch_matmul",
    "bkm,bkn->bmn": "batch_matmul_transpose_a",
    "bmk,bnk->bmn": "batch_matmul_transpose_b",
}
SIZES = {"a": 2, "b": 3, "m": 8, "n": 16, "k": 24, "l": 5, "p": 4}
P, R = "parallel", "reduction"


def whole(*shape, **options):
    """Small whole numbers, whose sums of products are exact."""
    return laid_out(shape, range(len(shape)), **options)


def arrays(equation, sizes=SIZES, **options):
    terms = equation.replace("->", ",").split(",")
    return [whole(*map(sizes.get, term), offset=16 * n, **options) for n, term in enumerate(terms)]


def multiply_add(x, y, acc):
    return acc + x * y


def as_generic(equation, body=multiply_add, loops=None, ops=ops):
    terms = equation.replace("->", ",").split(",")
    loops = loops or sorted(set("".join(terms)))
    maps = [lambda *at, term=term: [at[loops.index(x)] for x in term] for term in terms]
    kinds = [P if loop in terms[-1] else R for loop in loops]
    return lambda a, b, c: ops.generic([a, b], c, maps, kinds, body)


def as_einsum(equation):
    return lambda a, b, c: ops.einsum(equation, a, b) + c


def as_sum(equation):
    *terms, output = equation.replace("->", ",").split(",")
    loops = output + "".join(sorted(set("".join(terms)) - set(output)))

    def lined_up(x, term):
        ordered = x.permute([term.index(loop) for loop in loops if loop in term])
        return ops.broadcast(ordered, [loop not in term for loop in loops])

    summed = list(range(len(output), len(loops)))
    return lambda a, b, c: ops.sum(lined_up(a, terms[0]) * lined_up(b, terms[1]), summed) + c


def names(explanation):
    return [name for each in explanation.segments for name in each.ops if "matmul" in name]


def reasons(explanation):
    return " ".join(each.fallback or "" for each in explanation.segments)


def assert_contracts(result, equation, a, b, c):
    expected = torch.einsum(equation, a.double(), b.double()) + c.double()
    torch.testing.assert_close(result, expected.to(c.dtype), rtol=0, atol=0)


@pytest.mark.parametrize("written", [as_generic, as_einsum, as_sum])
@pytest.mark.parametrize("sizes", [SIZES, SIZES | {"m": 1, "n": 1}], ids=["large", "m=n=1"])
@pytest.mark.parametrize("equation", NAMED)
def test_a_contraction_is_named_however_it_is_written(equation, sizes, written, device):
    fused, operands = fuse(written(equation)), arrays(equation, sizes, device=device)
    assert_contracts(fused(*operands), equation, *operands)
    first, second = fused.explain(*operands).segments
    assert (first.scheduler, first.ops, first.fallback) == ("expr_eval", (NAMED[equation],), None)
    assert second.ops == ("add",)


@pytest.mark.parametrize("loops", list(map("".join, itertools.permutations("bmnk"))))
def test_the_order_of_the_loops_does_not_matter(loops):
    fused, operands = fuse(as_generic("bkm,bkn->bmn", loops=loops)), arrays("bkm,bkn->bmn")
    assert_contracts(fused(*operands), "bkm,bkn->bmn", *operands)
    assert names(fused.explain(*operands)) == ["batch_matmul_transpose_a"]


@pytest.mark.parametrize(
    ("body", "given", "wanted"),
    [
        (lambda x, y, acc: y * x + acc, torch.float32, torch.float32),
        (lambda x, y, acc: acc + x.to(acc.dtype) * y.to(acc.dtype), torch.half, torch.float32),
        (lambda x, y, acc: acc + x.to(acc.dtype) * y.to(acc.dtype), torch.int8, torch.int32),
        (lambda x, y, acc: acc + x.to(acc.dtype) * y.to(acc.dtype), torch.int8, torch.float32),
        (lambda x, y, acc: acc + (x * y).to(acc.dtype), torch.bfloat16, torch.float32),
        (lambda x, y, acc: acc + x * y, torch.float32, torch.float64),
        (multiply_add, torch.int64, torch.int64),
        (multiply_add, torch.half, torch.half),
    ],
)
@pytest.mark.parametrize("equation", ["mk,nk->mn", "bkm,bkn->bmn"])
def test_commuted_bodies_casts_and_integers_are_still_named(equation, body, given, wanted, device):
    a, b, c = arrays(equation, dtype=given, device=device)
    fused, c = fuse(as_generic(equation, body)), c.to(wanted)
    assert_contracts(fused(a, b, c), equation, a, b, c)
    assert names(fused.explain(a, b, c)) == [NAMED[equation]]


def test_an_integer_product_wraps_before_it_is_widened():
    a, c = torch.full((2, 3), 100, dtype=torch.int8), torch.zeros(2, 2, dtype=torch.int32)
    assert fuse(as_generic("mk,nk->mn"))(a, a, c).tolist() == [[48, 48]] * 2  # 10,000 % 256 is 16


@pytest.mark.parametrize("written", [as_generic, as_einsum])
@pytest.mark.parametrize(
    ("equation", "reason", "is_matmul"),
    [
        ("km,nk->mn", "both operands are transposed", True),
        ("mk,kn->nm", "its output is flipped", True),
        ("mk,nk->nm", "its output is flipped", True),
        ("mkl,kln->mn", "it has 2 reductions", True),
        ("mkl,lkn->mn", "it has 2 reductions", True),
        ("m,n->mn", "it has no reductions", False),
        ("mk,k->m", "it has no n axis", False),
        ("k,kn->n", "it has no m axis", False),
        ("mpk,kn->mpn", "it has 2 m axes", True),
        ("mkp,kn->mnp", "it has 2 m axes", True),
        ("mbk,bkn->bmn", "its batch axis does not lead", True),
        ("bmk,bkn->mnb", "its batch axis does not lead", True),
        ("abmk,abkn->abmn", "it has 2 batch axes", True),
    ],
)
def test_other_maps_get_a_reason_and_no_name(equation, reason, is_matmul, written, device):
    fused, operands = fuse(written(equation)), arrays(equation, device=device)
    assert_contracts(fused(*operands), equation, *operands)
    explanation = fused.explain(*operands)
    assert not names(explanation)
    assert reason in reasons(explanation)
    used = {name for each in explanation.segments for name in each.ops}
    assert ("contraction" in used, "mul" in used) == (is_matmul, not is_matmul)


@pytest.mark.parametrize("written", [as_generic, as_einsum, as_sum])
@pytest.mark.parametrize("equation", [*NAMED, "km,nk->mn", "mk,kn->nm", "abmk,abkn->abmn"])
def test_cutlass_takes_any_matmul_up_to_views_with_no_copy(equation, written):
    described = describe_call(arrays(equation, dtype=torch.bfloat16)).arguments
    (first,) = problems_for(written(equation), described)
    (gemm,) = cutlass.schedule(first, cutlass.default(first)).kernels
    assert ({gemm.matmul.m, gemm.matmul.n}, gemm.matmul.k) == ({8, 16}, 24)


def looped(ins, out, maps, extents, body):
    """What a generic means, one element at a time."""
    ins, out = [x.cpu().numpy() for x in ins], out.cpu().numpy().copy()
    for point in itertools.product(*map(range, extents)):
        *reads, write = (tuple(each(*point)) for each in maps)
        out[write] = body(*(x[at] for x, at in zip(ins, reads, strict=True)), out[write])
    return out


MK, KN, MN = (lambda m, n, k: (m, k)), (lambda m, n, k: (k, n)), (lambda m, n, k: (m, n))
INDEXED = {
    "a constant": ([(4, 2), (3, 5), (4, 5)], [lambda m, n, k: (m, 1), KN, MN]),
    "computed from": ([(6,), (3, 5), (4, 5)], [lambda m, n, k: (m + k,), KN, MN]),
    "is computed": ([(9, 2), (3, 5), (4, 5)], [lambda m, n, k: (8 - 2 * m - k, n // 3), KN, MN]),
    "two axes": ([(4, 3, 3), (3, 5), (4, 5)], [lambda m, n, k: (m, k, k), KN, MN]),
    "is a constant": ([(4, 3), (3, 5), (4, 2, 5)], [MK, KN, lambda m, n, k: (m, 1, n)]),
    "indexes two": ([(4, 3), (3, 5), (4, 5, 4)], [MK, KN, lambda m, n, k: (m, n, m)]),
}


@pytest.mark.parametrize("reason", INDEXED)
def test_other_indices_are_computed_rightly(reason, device):
    shapes, maps = INDEXED[reason]
    a, b, c = (whole(*shape, device=device) for shape in shapes)
    fused = fuse(lambda a, b, c: ops.generic([a, b], c, maps, [P, P, R], multiply_add))
    expected = looped([a, b], c, maps, (4, 5, 3), multiply_add)
    np.testing.assert_array_equal(fused(a, b, c).cpu(), expected)
    assert not names(fused.explain(a, b, c))
    assert reason in reasons(fused.explain(a, b, c))


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (lambda f: lambda x, y, acc: f.maximum(acc, x + y), "does not add one term"),
        (lambda f: lambda x, y, acc: acc + x * x, "not one input times the other"),
        (lambda f: lambda x, y, acc: acc + f.exp(x) * y, "not one input times the other"),
        (lambda f: lambda x, y, acc: acc + 1, "not one input times the other"),
        (lambda f: lambda x, y, acc: x + acc - x * y, "does not add one term"),
        (lambda f: lambda x, y, acc: acc * (x - y), "does not add one term"),
        (lambda f: lambda x, y, acc: x * y - acc, "does not add one term"),
        (lambda f: lambda x, y, acc: acc * 0.5 + x * y, "does not add one term"),
        (lambda f: lambda x, y, acc: acc + acc * x, "does not add one term"),
        (lambda f: lambda x, y, acc: f.maximum(acc + x, y), "does not add one term"),
        (lambda f: lambda x, y, acc: y, "does not add one term"),
    ],
)
def test_other_bodies_are_computed_rightly(body, reason, device):
    a, b, c = (randn(*shape, device=device) for shape in [(4, 3), (3, 5), (4, 5)])
    fused = fuse(as_generic("mk,kn->mn", body(ops)))
    expected = looped([a, b], c, [MK, KN, MN], (4, 5, 3), body(np))
    np.testing.assert_allclose(fused(a, b, c).cpu(), expected, rtol=1e-5, atol=1e-6)
    assert not names(fused.explain(a, b, c))
    assert reason in reasons(fused.explain(a, b, c))


def test_bools_are_gathered_with_or(device):
    a, b, c = (x > 7 for x in arrays("mk,kn->mn", device=device))
    result = fuse(as_generic("mk,kn->mn", lambda x, y, acc: acc | (x & y)))(a, b, c)
    assert torch.equal(result, c | (a[:, :, None] & b).any(1))


@pytest.mark.parametrize("empty", "mnk")
@pytest.mark.parametrize("written", [as_generic, as_einsum, as_sum])
def test_an_empty_loop_leaves_the_initial_values(written, empty):
    a, b, c = arrays("mk,kn->mn", SIZES | {empty: 0})
    assert torch.equal(fuse(written("mk,kn->mn"))(a, b, c), c)


@pytest.mark.parametrize(("m", "n", "k"), [(4, 5, 0), (1, 1, 7), (4, 5, 1), (3, 1, 2)])
def test_halves_give_a_float32_product_at_any_size(m, n, k, device):
    fused = fuse(lambda a, b: ops.sum(a[:, :, None] * b[None], 1, dtype=torch.float32))
    a, b = (whole(*shape, dtype=torch.half, device=device) * 99 for shape in [(m, k), (k, n)])
    torch.full((m, n), 7.0, device=device)  # which the result may find in its memory
    assert torch.equal(fused(a, b), a.float() @ b.float())
    assert names(fused.explain(a, b)) == ["matmul"]


def test_a_body_may_read_run_time_numbers_and_leaves_out_alone():
    @fuse
    def scaled(a, b, c, alpha, beta):
        return as_generic("mk,kn->mn", lambda x, y, acc: acc + alpha * x * (y + beta))(a, b, c)

    (a, b, c), before = arrays("mk,kn->mn"), arrays("mk,kn->mn")[2]
    for alpha in (2.0, -3.0):
        assert torch.equal(scaled(a, b, c, alpha, torch.tensor(1.0)), before + alpha * a @ (b + 1))
    assert torch.equal(c, before)


def test_a_definition_takes_a_generic_and_prints_it():
    with FusionDefinition() as fd:
        a, b, c = (fd.define_tensor([-1, -1], dtype=DataType.Half) for _ in range(3))
        fd.add_output(as_generic("mk,nk->mn", ops=fd.ops)(a, b, c))
        fd.add_output(fd.ops.einsum("mk,nk->mn", a, b))
    scope, operands = {"DataType": DataType}, arrays("mk,nk->mn", dtype=torch.half)
    exec(repr(fd), {"FusionDefinition": FusionDefinition, **scope}, scope)
    with FusionDefinition() as rebuilt:
        scope["nvfuser_fusion"](rebuilt)
    for each in (fd, rebuilt):
        total, product = each.validate(operands)
        assert_contracts(total, "mk,nk->mn", *operands)
        assert torch.equal(product, total - operands[2])
        assert names(each.explain(operands)) == ["matmul_transpose_b"]  # which both outputs use
    assert not hasattr(a, "__add__")


@pytest.mark.parametrize("dtype", [DataType.Half, DataType.Float])
def test_nvfusers_way_to_write_a_matmul_is_one_product_of_halves(dtype, device):
    with FusionDefinition() as fd:
        a, b = (fd.define_tensor([-1, -1], dtype=DataType.Half) for _ in range(2))
        shape = [a.size(0), b.size(0), a.size(1)]
        wide = [fd.ops.broadcast_in_dim(x, shape, dims) for x, dims in ((a, [0, 2]), (b, [1, 2]))]
        fd.add_output(fd.ops.cast(fd.ops.sum(fd.ops.mul(*wide), [2]), dtype))
    a, b, _ = arrays("mk,nk->mn", dtype=torch.half, device=device)
    (result,) = fd.execute([a, b])
    assert result.dtype == dtype
    assert torch.equal(result.float(), a.float() @ b.float().T)
    assert [each.ops for each in fd.explain([a, b]).segments] == [("matmul_transpose_b",)]


def test_a_sum_that_becomes_a_product_is_still_dense_and_beside_random_ops():
    @fuse
    def function(a, b):
        return ops.sum(a[:, :, None] * b, 3), ops.rand_like(a)

    a, b = whole(8, 3, 24), whole(3, 16, 24)
    result, drawn = function(a, b)
    assert torch.equal(result, torch.einsum("mbk,bnk->mbn", a, b))
    assert result.is_contiguous()
    assert "contraction" in function.explain(a, b).segments[0].ops
    assert drawn.std() > 0.2


def test_a_factor_of_all_pairs_is_not_stored_for_a_product():
    def smooth(x, y, v):
        return ops.sum(ops.exp(-abs(x[:, None] - y))[:, :, None] * v, 1)

    x, y, v = randn(50), randn(60), randn(60, 2)
    torch.testing.assert_close(fuse(smooth)(x, y, v), (-abs(x[:, None] - y)).exp() @ v)
    assert [each.scheduler for each in fuse(smooth).explain(x, y, v).segments] == ["reduction"]


def test_a_kept_axis_of_size_1_does_not_turn_a_weighted_sum_into_a_product():
    fused = fuse(lambda x, w: ops.sum(ops.sum(x, -1, keepdim=True) * w, 2))
    x, w = whole(2, 3, 4, 5), whole(3, 4, 1)
    assert torch.equal(fused(x, w), (x.sum(-1, keepdim=True) * w).sum(2))
    assert "expr_eval" not in [each.scheduler for each in fused.explain(x, w).segments]


def test_a_generic_reaches_the_tuners_worker():
    described = describe_call(arrays("mk,kn->mn")).arguments
    fusion = pickle.loads(pickle.dumps(trace(as_generic("mk,kn->mn"), described).fusion))
    assert fusion.operations()[-1].generic.reduces == (True, False, False)


def test_integers_go_to_our_own_kernel_on_a_gpu():
    a = whole(4, 4, dtype=torch.int32)
    problem = problem_for(lambda a: a @ a, a, target=H100)
    assert [each.NAME for each in accepting(problem)] == ["reduction"]


@given(data=st.data())
def test_any_generic_gives_what_its_loops_give(device, data):
    draw, loops = data.draw, range(data.draw(st.integers(1, 4)))
    extents = [draw(st.sampled_from([2, 3, 1])) for _ in loops]
    bare = st.sampled_from(loops).map(lambda n: lambda at: at[n])
    constant = st.integers(0, 1).map(lambda n: lambda at: n)
    computed = st.builds(lambda i, j: lambda at: (2 * i(at) + j(at)) // 3 + j(at), bare, bare)
    kept = draw(st.lists(bare | bare | constant, max_size=3))
    indices = [
        [lambda at, n=n: at[n] for n in draw(st.permutations(loops))],
        draw(st.lists(bare | constant | computed, max_size=3)),
        kept,
    ]
    maps = [lambda *at, own=own: [index(at) for index in own] for own in indices]
    last, dtype = [n - 1 for n in extents], draw(st.sampled_from([torch.int64, torch.float64]))
    a, b, c = (whole(*(n + 1 for n in each(*last)), dtype=dtype, device=device) for each in maps)
    body = draw(
        st.sampled_from(
            [
                lambda f: multiply_add,
                lambda f: lambda x, y, acc: f.minimum(y, f.minimum(acc, x)),
                lambda f: lambda x, y, acc: acc - y + 2,
                lambda f: lambda x, y, acc: f.where(x > acc, y, acc),
            ]
        )
    )
    kinds = [draw(st.sampled_from([P, R])) for _ in loops]
    result = fuse(lambda a, b, c: ops.generic([a, b], c, maps, kinds, body(ops)))(a, b, c)
    np.testing.assert_array_equal(result.cpu(), looped([a, b], c, maps, extents, body(np)))


@st.composite
def einsums(draw):
    sizes = {label: draw(st.sampled_from([2, 3, 1, 4])) for label in "abcde"}
    terms = draw(st.lists(st.text("abcde", max_size=4), min_size=1, max_size=3))
    labels = draw(st.permutations(sorted(set("".join(terms)))))
    operands = []
    for term in terms:
        stretched = draw(st.sampled_from(["", "", "", *term]))
        shape = [1 if label == stretched else sizes[label] for label in term]
        operands.append(laid_out(shape, draw(st.permutations(range(len(shape))))))
    return f"{','.join(terms)}->{''.join(labels[: draw(st.integers(0, len(labels)))])}", operands


@given(case=einsums())
def test_any_einsum_gives_pytorchs_values(device, case):
    equation, operands = case
    result = fuse(lambda *xs: ops.einsum(equation, *xs))(*(x.to(device) for x in operands))
    torch.testing.assert_close(result.cpu(), torch.einsum(equation, *operands), rtol=0, atol=0)


@given(data=st.data())
def test_any_broadcast_multiply_sum_gives_pytorchs_values(device, data):
    sizes = data.draw(st.lists(st.sampled_from([2, 3, 1, 4]), min_size=3, max_size=5))
    rank, dtype = len(sizes), data.draw(st.sampled_from([torch.float32, torch.half, torch.int64]))
    roles = data.draw(
        st.permutations(["m", "n", "k", *data.draw(st.text("mnkb", min_size=2))][:rank])
    )
    a, b = (
        laid_out(
            [1 if role == other else size for role, size in zip(roles, sizes, strict=True)],
            data.draw(st.permutations(range(rank))),
            dtype=dtype,
        )
        for other in "nm"
    )
    summed = [axis for axis, role in enumerate(roles) if role == "k"]
    result = fuse(lambda a, b: ops.sum(a * b, summed))(a.to(device), b.to(device))
    torch.testing.assert_close(result.cpu(), (a * b).sum(summed), rtol=0, atol=0)
