"""The calls around nvFuser's ops: caches, repro scripts, CPU scalars, and what is missing."""

import subprocess
import sys

import numpy as np
import pytest
import torch

import compiler
from compiler import DataType, FusionDefinition, FusionError, LRUCache, LruFusionCache, ParallelType
from compiler.frontend.missing import MISSING
from compiler.pytorch_utils import python_scalar_to_nvfuser_dtype, torch_dtype_to_nvfuser_dtype
from tests.frontend.nvfuser_rules import DTYPES, define
from tests.tensors import laid_out, randn

D = DataType


def scaling(factor=2.0, shape=(-1,), spelled_out=False):
    with FusionDefinition() as fd:
        x = fd.define_tensor(shape)
        fd.add_output(fd.ops.mul(x, fd.define_scalar(factor) if spelled_out else factor))
    return fd


def test_the_executor_is_there_after_a_run(device):
    fd, x = scaling(), randn(5, device=device)
    assert not hasattr(fd, "fec")
    fd.execute([x], _enable_options=["id_model"], _disable_options=[])
    assert fd.fec.is_compiled([x])
    assert not fd.fec.is_compiled([x[:3]])
    assert "__global__" in fd.fec.get_cuda_kernel([x])
    assert "block_x" in fd.fec.get_scheduled_ir([x])
    torch.testing.assert_close(fd.fec.execute([x]), [x * 2])
    with pytest.raises(TypeError, match="list of strings"):
        fd.execute([x], _enable_options="id_model")


def test_equal_definitions_share_an_executor_until_it_is_the_oldest():
    cache, x = LRUCache(max_fusions=2), randn(4)
    first, twin = scaling(), scaling(spelled_out=True)
    first.fec, twin.fec = (cache.cache_compile(fd.fusion) for fd in (first, twin))
    first.execute([x])
    assert twin.fec is first.fec
    assert twin.fec.is_compiled([x])
    others = [scaling(3.0), scaling(), scaling(shape=[4]), scaling(), scaling(3.0)]
    executors = [cache.cache_compile(fd.fusion) for fd in others]
    assert [each is first.fec for each in executors] == [False, True, False, True, False]
    assert executors[0] is not executors[-1]
    assert cache.stats().startswith("2 of at most 2 fusions are cached, and 3 of 7 look-ups")


def test_a_shared_executor_keeps_the_graph_that_it_was_made_for():
    cache, x = LRUCache(4), randn(4)
    first, twin = scaling(), scaling()
    first.fec, twin.fec = (cache.cache_compile(fd.fusion) for fd in (first, twin))
    first.add_output(first.fusion.inputs()[0])
    torch.testing.assert_close([first.execute([x]), twin.execute([x])], [[x * 2, x], [x * 2]])


def test_the_cache_as_a_decorator_tells_constants_apart():
    cached, x = LruFusionCache()(scaling), torch.ones(3)
    for factor in (2.0, 2, 2.0, 0.0, -0.0):
        (result,) = cached(factor).execute([x])
        assert torch.equal(result.view(torch.int32), (x * factor).view(torch.int32))
    assert cached.num_fusions() == 3
    assert "2 of 5" in cached.stats()


def test_pytorch_utils():
    names = [torch_dtype_to_nvfuser_dtype(dtype).name for dtype in DTYPES]
    assert names[:6] == ["Bool", "Int32", "Int", "Half", "BFloat16", "Float8_e4m3fn"]
    assert names[-2:] == ["ComplexFloat", "ComplexDouble"]
    numbers = list(map(python_scalar_to_nvfuser_dtype, (True, 1, 1.0, 1j)))
    assert numbers == [D.Bool, D.Int, D.Double, D.ComplexDouble]
    for unknown in (torch.uint16, str, "float32", None):
        with pytest.raises(KeyError):
            torch_dtype_to_nvfuser_dtype(unknown)
    assert compiler.version() == compiler.__version__


def test_a_cpu_scalar_feeds_work_on_any_device(device):
    with FusionDefinition() as fd:
        x, scale = fd.define_tensor([-1]), fd.define_tensor([], dtype=D.BFloat16, is_cpu=True)
        fd.add_output(fd.ops.mul(x, scale))
    x = randn(7, device=device)
    for value in (2.5, -3.0):
        inputs = [x, torch.tensor(value, dtype=torch.bfloat16)]
        torch.testing.assert_close([*fd.execute(inputs), *fd.validate(inputs)], [x * value] * 2)
    assert "is_cpu=True" in repr(fd)
    with pytest.raises(FusionError, match="defined as bfloat16"):
        fd.execute([x, torch.tensor(1.0)])


def test_mistakes_have_nvfusers_types():
    fd = FusionDefinition()
    with pytest.raises(RuntimeError, match="only a 0-d tensor can be is_cpu"):
        fd.define_tensor([2], is_cpu=True)
    with pytest.raises(TypeError, match="ints of 64 bits"):
        fd.define_tensor([2**63])
    with pytest.raises(RuntimeError, match="cannot be negative"):
        fd.define_tensor(sizes=[-2], strides=[1])
    with pytest.raises(RuntimeError, match="nan does not fit in int64"):
        fd.define_scalar(float("nan"), D.Int)
    with pytest.raises(ValueError, match="on meta are not supported"):
        fd.from_pytorch(torch.empty(2, device="meta"))
    with pytest.raises(TypeError, match="not a scalar"):
        fd.add_output(fd.define_scalar(1.0, D.Null))
    with pytest.raises(RuntimeError, match="save_repro_inputs"):
        fd.last_repro_script()
    for first, second in [("execute", "manual_execute"), ("manual_validate", "execute")]:
        getattr(fd := scaling(), first)([randn(3)])
        with pytest.raises(AssertionError, match=f"{second} cannot follow"):
            getattr(fd, second)([randn(3)])


def test_a_refused_manual_schedule_leaves_execute_open():
    x = randn(3, 3)
    fd = define(lambda ops, x: ops.matmul(x, x), x)
    with pytest.raises(FusionError, match="use execute"):
        fd.manual_execute([x])
    torch.testing.assert_close(fd.execute([x]), [x @ x])
    assert fd.fusion.print_kernel().startswith("// no single kernel")


def test_print_kernel_shows_the_manual_schedule():
    fd = scaling()
    fd.fusion.outputs()[0].split(0, 32).axis(1).parallelize(ParallelType.block_x)
    assert "__launch_bounds__(32)" in fd.fusion.print_kernel()


def rebuilt(fd):
    scope = {"FusionDefinition": FusionDefinition, "DataType": D}
    exec(repr(fd), scope)
    with FusionDefinition() as twin:
        scope["nvfuser_fusion"](twin)
    return twin


def test_repr_keeps_complex_constants_and_allocation_domains():
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1, -1])
        total = fd.ops.sum(x, [1], False, D.Null)
        fd.add_output(total)
        fd.add_output(fd.ops.add(x, fd.define_scalar(complex(-0.0, np.inf), D.ComplexFloat)))
        total.set_allocation_domain(total.get_logical_domain()[::-1], True)
    x = randn(2, 3, 4)
    total, shifted = rebuilt(fd).execute([x])
    assert total.stride() == (1, 2)
    torch.testing.assert_close([total, shifted], [x.sum(1), torch.complex(x, x * 0 + np.inf)])


def test_a_repro_script_makes_inputs_like_the_saved_ones(device):
    inputs = [laid_out([3, 4], [1, 0], 2, 1, dtype=each, device=device) for each in DTYPES]
    inputs += [inputs[0][:1].expand(5, 4), inputs[1][:0], torch.tensor(2.0), 3, float("nan"), 1j]
    fd = define(lambda ops, *all: ops.add(all[1], all[-3]), *inputs)
    fd.execute(inputs, save_repro_inputs=True)
    assert fd.last_repro_script() == fd.repro_script_for([inputs])
    exec(fd.last_repro_script(), scope := {})

    def layout(x):
        if not torch.is_tensor(x):
            return repr(x)
        return x.shape, x.stride(), x.dtype, x.device, x.data_ptr() % 16

    assert list(map(layout, scope["inputs"])) == list(map(layout, inputs))
    assert "execute" not in fd.repro_script_for()


def test_a_repro_script_for_numpy_stands_alone(tmp_path):
    x = np.ones((4, 6), D.BFloat16.numpy)[::-1, 1::2]
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.neg(fd.define_tensor([-1, -1], dtype=D.BFloat16)))
    text = fd.repro_script_for([x]) + "print(inputs[0].strides, inputs[0].dtype)"
    command = [sys.executable, "-c", text]
    assert subprocess.check_output(command, text=True) == "(-12, 4) bfloat16\n"


@pytest.mark.parametrize("owner", MISSING)
def test_what_is_missing_says_so(owner):
    fd = scaling()
    objects = {"nvfuser_direct": compiler, "TensorView": fd.fusion.inputs()[0], **vars(fd)}
    holder = objects.get(owner) or getattr(compiler, owner)
    for name in MISSING[owner]:
        with pytest.raises(NotImplementedError, match=f"{name} is not supported: .* is missing"):
            getattr(holder, name)
        assert not hasattr(holder, name)
    with pytest.raises(AttributeError, match="misspelt"):
        holder.misspelt  # noqa: B018


def test_importing_what_is_missing_says_so():
    with pytest.raises(FusionError, match="missing fusions over several GPUs"):
        from compiler import multidevice  # noqa: F401


def test_run_time_integers_follow_the_rules_of_tensors():
    def build(ops, a, b):
        return [ops.full([], each(a, b), D.Int) for each in (ops.pow, ops.remainder, ops.mul)]

    fd = define(build, 1, 1)
    for pair, expected in [((2, -1), [0, 0, -2]), ((7, 0), [1, 0, 0]), ((2**62, 4), [0, 0, 0])]:
        assert [each.item() for each in fd.execute(list(pair))] == expected


def test_a_root_as_a_power_is_pytorchs_at_minus_infinity():
    x = torch.tensor([-torch.inf, 4.0])
    fd = define(lambda ops, x, half: [ops.pow(x, 0.5), ops.pow(x, half)], x, 0.5)
    expected = [x**0.5, x ** torch.full_like(x, 0.5)]
    torch.testing.assert_close(fd.validate([x, 0.5]), expected, equal_nan=True)


@pytest.mark.parametrize(("dim", "name"), [(1, "inner_persistent"), (0, "outer_persistent")])
def test_a_normalization_lists_the_persistent_scheduler_of_its_axes(dim, name):
    x = randn(10, 70)
    fd = define(lambda ops, x: ops.sub(x, ops.sum(x, [dim], True)), x)
    assert [each.name for each in fd.sched.find_compatible_schedulers(fd.fusion, [x])] == [name]


def test_global_memory_for_an_intermediate_changes_no_value():
    x = randn(9)
    fd = define(lambda ops, x: ops.neg(ops.exp(x)), x)
    fd.fusion.vals()[1].set_memory_type(getattr(compiler.MemoryType, "global"))
    assert "stays on the chip" in str(fd.manual_explain([x]))
    torch.testing.assert_close(fd.manual_execute([x]), [-x.exp()])


def test_a_vector_is_new_inputs_or_as_older_scripts_have_it_a_list():
    with FusionDefinition() as fd:
        x, (rows,) = fd.define_tensor([-1]), fd.define_vector(1)
        fd.add_output(fd.ops.reshape(x, new_shape=fd.define_vector([rows, -1], dtype=D.Int)))
    assert rebuilt(fd).execute([randn(12), [3]])[0].shape == (3, 4)
