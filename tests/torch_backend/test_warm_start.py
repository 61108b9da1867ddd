"""After `torch.compiler.reset()`, a process has only what the next one would: the disk."""

import functools
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass

import pytest
import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from compiler import FusionError, counters, pipeline
from compiler.files import cache_directory, tuned_directory
from compiler.frontend import torch_backend
from compiler.frontend.torch_backend import failures, importer, summary
from compiler.runtime import plan_cache
from compiler.runtime.arguments import device_of
from compiler.runtime.arrays import PyTorch
from compiler.runtime.build.processes import same_packages
from compiler.runtime.disk import keys
from tests.torch_backend.comparing import (
    assert_gradients_like_eager,
    assert_like_eager,
    left_to_pytorch,
    strict,
)


@dataclass
class Work:
    """How often the backend has done each slow thing, since `restart`."""

    plans: list
    traces: int = 0
    imports: int = 0

    def restart(self):
        torch.compiler.reset()
        self.plans.clear()
        self.traces = self.imports = 0

    @property
    def is_none(self):
        return not (self.traces or self.imports or self.plans)


@pytest.fixture
def work(warm_start, monkeypatch):
    done = Work(warm_start)

    def counting(function, name):
        return lambda *given: setattr(done, name, getattr(done, name) + 1) or function(*given)

    monkeypatch.setattr(torch_backend, "trace", counting(torch_backend.trace, "traces"))
    monkeypatch.setattr(importer, "import_graph", counting(importer.import_graph, "imports"))
    return done


def block(x, w):
    return functional.layer_norm(functional.gelu(x @ w), w.shape[1:]).sinc().tanh()


def operands(device="cpu", rows=6):
    return torch.randn(rows, 8, device=device), torch.randn(8, 8, device=device)


def scaling(factor):
    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x.sin()

        @staticmethod
        def backward(context, gradient):
            return gradient * factor

    return Scaled.apply


tripling = scaling(3)


def with_a_break(x, w):
    y = x.sin() @ w
    torch._dynamo.graph_break()
    return y.cos()


def with_a_branch(x, w):
    return torch.cond(x.sum() > -99, lambda: (x @ w).sin(), lambda: (x @ w).cos())


TRAINED = {
    "block": block,
    "constant": lambda x, w: x * torch.tensor([1.0, 2, 3, 4, 5, 6, 7, 8], device=x.device) @ w,
    "views": lambda x, w: (x.t(), (y := x @ w)[1:], y[:, 2]),
    "checkpoint": lambda x, w: checkpoint(block, x, w, use_reentrant=False),
    "function": lambda x, w: tripling(x) @ w,
    "pooling": lambda x, w: functional.max_pool2d((x @ w)[None], 2),
    "branch": with_a_branch,
    "break": with_a_break,
}


@pytest.mark.parametrize("name", TRAINED)
def test_a_second_start_neither_traces_nor_plans(name, device, work):
    for _ in range(2):
        work.restart()
        function = TRAINED[name]
        assert_gradients_like_eager(function, *operands(device), compiled=strict(function))
    assert work.is_none


def test_a_size_from_data_starts_warm_too(device, work):
    def chosen(x):
        return x[x > 0].exp().sum(), x.t()

    for _ in range(2):
        work.restart()
        assert_like_eager(chosen, torch.arange(-4.0, 8, device=device).view(3, 4))
    assert work.is_none
    assert [each.part for each in summary().graphs] == ["piece 1 of 2", "piece 2 of 2"]


def test_a_kept_graph_writes_to_inputs_and_sees_them_overlap(device, work):
    def accumulate(total, x):
        total.add_(x.flip(0))

    assert_like_eager(accumulate, ones(device), ones(device))
    work.restart()
    compiled, x = strict(accumulate, fullgraph=True), torch.arange(9.0, device=device)
    assert_like_eager(accumulate, ones(device), ones(device), compiled=compiled)
    compiled(x[:8], x[:8])
    assert x.tolist() == [7] * 8 + [8]
    assert work.is_none


def test_a_region_that_writes_to_its_operand_runs_in_a_second_start(work):
    @torch.compiler.nested_compile_region
    def region(x, y):
        return x.add_(y).sin()

    for _ in range(2):
        work.restart()
        with torch.no_grad():
            assert_like_eager(lambda x, y: region(x, y) * region(x, y), *operands(rows=8))


def ones(device):
    return torch.ones(8, device=device)


def test_a_kept_optimizer_step_updates_the_tensors_of_its_own_process(device, work):
    for _ in range(2):
        work.restart()
        start, gradient = operands(device, rows=8)
        weights = [torch.nn.Parameter(start.clone()) for _ in range(2)]
        first, second = (torch.optim.AdamW([each], lr=0.1) for each in weights)
        for weight, step in zip(weights, (strict(first.step), second.step), strict=True):
            weight.grad = gradient.clone()
            step(), step()
        torch.testing.assert_close(*weights, atol=1e-5, rtol=1e-5)
    assert work.is_none


def test_a_kept_backward_pass_can_run_twice(work):
    for _ in range(2):
        work.restart()
        x, w = (each.requires_grad_() for each in operands())
        total = strict(block)(x, w).sum()
        first, second = (torch.autograd.grad(total, w, retain_graph=True) for _ in range(2))
        torch.testing.assert_close([first, second], [torch.autograd.grad(block(x, w).sum(), w)] * 2)
    assert work.is_none


def test_sizes_that_vary_start_warm_from_another_first_size(device, work):
    for sizes in ([50, 200], [195, 51, 53]):
        work.restart()
        compiled = strict(block, dynamic=True)
        for rows in sizes:
            x, w = (each.double() for each in operands(device, rows))
            assert_gradients_like_eager(block, x, w, compiled=compiled)
    assert work.is_none


def test_a_new_bucket_is_planned_from_a_kept_trace(device, work):
    for sizes in ([50], [50, 700]):
        work.restart()
        compiled = strict(block, dynamic=True)
        for rows in sizes:
            x, w = (each.double() for each in operands(device, rows))
            assert_gradients_like_eager(block, x, w, compiled=compiled)
    assert (work.traces, work.imports) == (0, 2)


def test_dynamo_gets_the_guards_that_a_kept_trace_added(work, monkeypatch):
    trace = torch_backend.trace

    def assuming_few_rows(module, inputs, compiler):
        rows = next(each for each in inputs if isinstance(each, torch.SymInt))
        compiled_for.append("few" if rows < 30 else "many")
        return trace(module, inputs, compiler)

    monkeypatch.setattr(torch_backend, "trace", assuming_few_rows)
    compiled_for = []
    for sizes in ([10], [11, 40], [41, 12]):
        work.restart()
        compiled = strict(torch.sin, dynamic=True)
        for rows in sizes:
            assert_like_eager(torch.sin, torch.randn(rows), compiled=compiled)
    assert compiled_for == ["few", "many"]
    assert len(summary().graphs) == 2


def test_a_float_that_tracing_makes_constant_is_not_taken_for_another(work):
    def normalized(x, eps):
        return functional.layer_norm(x, [9], eps=eps)

    for eps, is_new in [(0.25, True), (0.25, False), (0.5, True)]:
        work.restart()
        compiled = strict(normalized, dynamic=True)
        assert_like_eager(normalized, torch.randn(9), eps, compiled=compiled)
        assert bool(work.traces) == is_new


def attention(x, w):
    return functional.scaled_dot_product_attention(*[(x @ w)[None, None]] * 3)


@pytest.mark.parametrize(
    "setting",
    [
        lambda: torch.autocast("cpu"),
        lambda: sdpa_kernel(SDPBackend.MATH),
        torch.inference_mode,
        lambda: torch._functorch.config.patch(activation_memory_budget=0.5),
        lambda: torch.compiler.config.patch(cache_key_tag="other"),
    ],
)
def test_a_setting_that_tracing_reads_is_in_the_key(setting, work):
    assert_like_eager(attention, *operands())
    work.restart()
    with setting():
        assert_like_eager(attention, *operands(), atol=0.1, rtol=0.1)
    assert work.traces == 1


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (lambda x: x * 2, lambda x: x * 3),
        (lambda x: x.int() * 2, lambda x: x.int() * 2.0),
        (lambda x: 1 / (x * 0.0), lambda x: 1 / (x * -0.0)),
        (lambda x: x * torch.tensor([1.0, 2.0]), lambda x: x * torch.tensor([1.0, 5.0])),
        (scaling(2), scaling(3)),
    ],
)
def test_programs_that_differ_in_a_constant_get_their_own_results(first, second, work):
    for function in (first, second):
        work.restart()
        x = torch.ones(2, requires_grad=True)
        found, expected = strict(lambda x, f=function: f(x))(x), function(x)
        torch.testing.assert_close(found, expected)
        if expected.requires_grad:
            gradients = (torch.autograd.grad(each.sum(), x) for each in (found, expected))
            torch.testing.assert_close(*gradients, equal_nan=True)


def test_an_input_at_another_alignment_gets_its_own_plan(device, work):
    memory = torch.randn(1025, device=device)
    for x in (memory[:-1], memory[1:]):
        work.restart()
        torch.testing.assert_close(strict(torch.sin)(x), x.sin())
    assert len(work.plans) == 1


def test_a_custom_op_is_traced_again_and_its_plans_are_kept(work):
    for factor, is_new in [(2.0, True), (2.0, False), (3.0, True)]:
        work.restart()
        with torch.library._scoped_library("warm", "FRAGMENT") as library:
            library.define("scaled(Tensor x) -> Tensor")
            library.impl("scaled", lambda x, f=factor: x * f, "CompositeImplicitAutograd")
            x = torch.randn(5)
            found = strict(lambda x: torch.ops.warm.scaled(x).sin())(x)
        torch.testing.assert_close(found, (x * factor).sin())
        assert (work.traces, bool(work.plans)) == (1, is_new)
    assert "its trace is not kept, because it calls the custom op warm.scaled" in str(summary())


@torch.compiler.allow_in_graph
def opaque(x):
    return x.sin()


def contexts():
    return create_selective_checkpoint_contexts([torch.ops.aten.sin.default])


def selectively(x):
    return checkpoint(torch.sin, x, use_reentrant=False, context_fn=contexts)


@pytest.mark.parametrize(
    ("function", "reason"),
    [(lambda x: opaque(x), "opaque, whose code may change"), (selectively, "checkpoints")],
)
def test_code_that_the_graph_does_not_show_is_traced_again(function, reason, work):
    for _ in range(2):
        work.restart()
        assert_gradients_like_eager(function, torch.randn(5))
    assert work.traces == 1
    assert reason in summary().graphs[0].uncached["trace"]


@pytest.mark.parametrize(
    ("space", "name"), [(functional, "scaled_dot_product_attention"), (torch.Tensor, "__matmul__")]
)
def test_a_patch_to_pytorch_that_the_graph_does_not_show_is_traced(space, name, work, monkeypatch):
    layer, own = torch.nn.MultiheadAttention(8, 2), getattr(space, name)

    def attended(x, w):
        return layer(x, x, x, need_weights=False)[0] @ w

    assert_like_eager(attended, *operands())
    work.restart()
    monkeypatch.setattr(space, name, functools.wraps(own)(lambda *given: 2 * own(*given)))
    assert_like_eager(attended, *operands())
    assert f"{name} is not PyTorch's own code" in summary().graphs[0].uncached["trace"]


def test_a_method_that_names_another_of_pytorchs_gets_its_own_trace(work, monkeypatch):
    for method in (torch.Tensor.relu, torch.Tensor.tanh):
        work.restart()
        monkeypatch.setattr(torch.Tensor, "activated", method, raising=False)
        assert_like_eager(lambda x: x.activated(), torch.randn(5))


def test_new_tuned_parameters_are_planned_from_the_kept_trace(device, work):
    assert_like_eager(block, *operands(device))
    work.restart()
    target = device_of(PyTorch.holding(ones(device))).target
    (folder := tuned_directory() / target.folder).mkdir(parents=True)
    (folder / "0123456789abcdef.json").write_text("{}")
    assert_like_eager(block, *operands(device))
    assert (work.traces, work.imports) == (0, 1)


def test_another_build_of_fusetune_uses_nothing(work, monkeypatch):
    assert_like_eager(block, *operands())
    work.restart()
    monkeypatch.setattr(keys, "SOURCE", keys.SOURCE + "changed")
    assert_like_eager(block, *operands())
    assert (work.traces, work.imports) == (1, 1)


def kept_files():
    return {each for each in cache_directory().glob("*/*") if each.suffix in (".entry", ".index")}


@pytest.mark.parametrize("harm", [os.remove, lambda path: path.write_bytes(path.read_bytes()[:-9])])
def test_any_file_that_is_lost_or_damaged_is_made_again(harm, work):
    others = kept_files()
    assert_like_eager(block, *operands())
    own = {each: each.read_bytes() for each in kept_files() - others}
    assert len(own) == 5
    for harmed in own:
        for path, content in own.items():
            path.write_bytes(content)
        harm(harmed)
        for is_mended in (False, True):
            work.restart()
            assert_like_eager(block, *operands())
            assert work.is_none == is_mended


def test_a_fusion_that_failed_is_tried_again(work, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(failures, "_warned", set())
        patch.setattr(pipeline, "plan", lambda *_: 1 / 0)
        with pytest.warns(UserWarning, match="PyTorch runs it"):
            torch.compile(block, backend="fusetune")(*operands())
    assert summary().graphs[0].uncached == {"plan": "a fusion failed to build"}
    work.restart()
    torch.compile(block, backend="fusetune")(*operands())
    assert left_to_pytorch() == {"aten.sinc"}


def test_the_summary_the_dumps_and_the_tuner_see_a_kept_graph(work, monkeypatch, capsys):
    def step():
        work.restart()
        assert_gradients_like_eager(block, *operands())

    step()
    cold = summary()
    step()
    assert work.is_none
    assert summary() == cold

    with monkeypatch.context() as patch:
        patch.setenv("FUSETUNE_DUMP_IR", "1")
        step()
    assert capsys.readouterr().err.count("=== after partition ===") == 2

    plan_cache.OBSERVERS.append(lambda *call: seen.append(call))
    try:
        seen = []
        step()
    finally:
        plan_cache.OBSERVERS.pop()
    assert (len(seen), work.traces) == (len(work.plans), 0)
    assert seen


def test_pytorchs_switch_for_caches_turns_ours_off(work):
    others = kept_files()
    with torch.compiler.config.patch(force_disable_caches=True):
        assert_like_eager(block, *operands())
    assert kept_files() == others


def test_cache_artifacts_fill_an_empty_cache(device, work, monkeypatch, tmp_path):
    with torch.compiler._cache.CacheArtifactManager.with_fresh_cache():
        assert_gradients_like_eager(block, *operands(device))
        artifacts, _ = torch.compiler.save_cache_artifacts()
    work.restart()
    monkeypatch.setenv("FUSETUNE_HOME", str(tmp_path / "elsewhere"))
    before = counters().compiles
    torch.compiler.load_cache_artifacts(artifacts)
    assert_gradients_like_eager(block, *operands(device))
    assert work.is_none
    assert counters().compiles == before


def test_cache_artifacts_that_are_saved_again_have_the_earlier_files(work, monkeypatch, tmp_path):
    with torch.compiler._cache.CacheArtifactManager.with_fresh_cache():
        compiled = strict(torch.sin, dynamic=True)
        for size in (10, 5001):
            assert_like_eager(torch.sin, torch.randn(size), compiled=compiled)
            artifacts, _ = torch.compiler.save_cache_artifacts()
    work.restart()
    monkeypatch.setenv("FUSETUNE_HOME", str(tmp_path / "elsewhere"))
    torch.compiler.load_cache_artifacts(artifacts)
    for size in (10, 5001):
        assert_like_eager(torch.sin, torch.randn(size), compiled=compiled)
    assert work.is_none


def test_a_function_that_was_compiled_ahead_of_time_loads(device, work, tmp_path, monkeypatch):
    x, w = (each.requires_grad_() for each in operands(device))
    with torch._dynamo.config.patch(enable_aot_compile=True):
        ahead = strict(block, fullgraph=True).aot_compile(((x, w), {}))
        ahead.save_compiled_function(str(path := tmp_path / "block.pt"))
        work.restart()
        with path.open("rb") as file:
            loaded = torch.compiler.load_compiled_function(file)
        assert_gradients_like_eager(block, x, w, compiled=loaded)
        assert work.traces == 0

        monkeypatch.setattr(keys, "SOURCE", "changed")
        with path.open("rb") as file, pytest.raises(FusionError, match="another build"):
            torch.compiler.load_compiled_function(file)


SCRIPT = """
import sys
import torch
from compiler import counters, fuse, ops, pipeline
from compiler.frontend import torch_backend

device, start = sys.argv[1:]
if start == "warm":
    torch_backend.trace = pipeline.partition_model = pipeline.plan = None
torch.manual_seed(0)
layer = torch.nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True, device=device)
compiled = torch.compile(layer, backend="fusetune", options={"strict": True})
centred = fuse(lambda x: x - ops.sum(x, -1, keepdim=True) / 16)
for length in (5, 9):
    x = torch.randn(2, length, 16, device=device)
    steps = (each(x).sin().sum() for each in (compiled, layer))
    gradients = (torch.autograd.grad(each, [*layer.parameters()]) for each in steps)
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(centred(x), x - x.mean(-1, keepdim=True))
print(counters().compiles)
"""


def test_a_copy_of_the_folder_starts_another_process_warm_and_builds_nothing(device, tmp_path):
    def builds(home, start, seed):
        settings = {"FUSETUNE_HOME": str(home), "FUSETUNE_WARM_START": "1", "PYTHONHASHSEED": seed}
        command = [sys.executable, "-c", SCRIPT, device, start]
        return int(subprocess.check_output(command, env=same_packages() | settings, cwd=tmp_path))

    assert builds(tmp_path / "first", "cold", "1") > 0
    shutil.copytree(tmp_path / "first", tmp_path / "second", copy_function=shutil.copy)
    shutil.rmtree(tmp_path / "first")
    assert builds(tmp_path / "second", "warm", "2") == 0


HIGHER_ORDER_SCRIPT = """
import sys
import torch
from compiler import pipeline
from compiler.frontend import torch_backend
from tests.torch_backend.test_warm_start import TRAINED, assert_gradients_like_eager, operands

torch.manual_seed(0)
if sys.argv[1] == "warm":
    torch_backend.trace = pipeline.partition_model = None
for name in ("checkpoint", "function", "branch"):
    assert_gradients_like_eager(TRAINED[name], *operands())
"""


def test_higher_order_ops_start_warm_in_another_process(untuned_home):
    settings = same_packages() | {"FUSETUNE_WARM_START": "1"}
    for start in ("cold", "warm"):
        subprocess.run([sys.executable, "-c", HIGHER_ORDER_SCRIPT, start], env=settings, check=True)
