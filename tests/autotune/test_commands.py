import pytest
import torch

from autotune.workloads.suites import suites
from compiler import fuse
from compiler.ir.array_spec import ArraySpec
from compiler.runtime.driver import why_no_gpu


def test_list_shows_the_suites(autotune):
    assert set(autotune("list", "--json")[1]) == {
        "demo",
        "definition",
        "models",
        "pointwise",
        "movement",
        "reduction",
        "normalization",
        "backward",
        "awkward",
        "scan",
        "selection",
        "scatter",
        "pool",
        "resampling",
        "depthwise",
        "rearrangement",
        "optimizer",
        "matmul",
        "matmul_backward",
        "matmul_general",
        "matmul_awkward",
        "matmul_generated",
        "matmul_int8",
        "matmul_int4",
        "matmul_float8",
        "matmul_grouped",
        "epilogue",
        "epilogue_few_tokens",
    }
    assert "bfloat16[1024, 1024], bfloat16[1024]" in autotune("list")[1]


def test_doctor_says_how_to_get_what_is_missing(autotune, monkeypatch):
    monkeypatch.setenv("CXX", "/no/such/compiler")
    status, findings, _ = autotune("doctor", "--json")
    by_name = {finding["name"]: finding for finding in findings}
    assert (status, by_name["CUTLASS"]["found"], by_name["C++ compiler"]["found"]) == (
        0,
        True,
        False,
    )
    assert "install g++" in by_name["C++ compiler"]["detail"]


def test_explain_prints_the_account_and_the_source(autotune):
    status, output, _ = autotune("explain", "demo_silu_gate", "--source")
    assert status == 0
    assert "params (rule): vector=8" in output
    assert "__global__" in output
    (account,) = autotune("explain", "demo_matmul", "--json")[1]
    assert account["segments"][0]["scheduler"] == "expr_eval"


@pytest.mark.parametrize(
    "workload",
    suites()["pointwise"] + suites()["movement"] + suites()["epilogue"][8:],
    ids=lambda each: each.name,
)
def test_a_peer_computes_what_its_workload_does(workload):
    def small(spec):
        values = torch.rand([min(size, 8) for size in spec.shape], dtype=torch.float64)
        return values if spec.dtype.is_floating else values < 0.5

    wide = [small(a) if isinstance(a, ArraySpec) else a for a in workload.arguments]
    torch.testing.assert_close(fuse(workload.function)(*wide), workload.peer(*wide))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "dem"], "unknown workload 'dem' (did you mean demo?)"),
        (["bench", "absent.csv"], "there is no file absent.csv"),
        (["run", "demo", "--trials", 0], "--trials"),
        (
            ["run", "demo", "--storage", "nonsense://me:secret@localhost"],
            "cannot open the --storage",
        ),
        (["run", "demo", "--results", "/dev/null/results"], "cannot make the results folder"),
    ],
)
def test_wrong_usage_exits_with_2_and_names_the_cause(autotune, arguments, message):
    status, _, messages = autotune(*arguments)
    assert status == 2
    assert message in messages
    assert "Traceback" not in messages
    assert "secret" not in messages


@pytest.mark.skipif(not why_no_gpu(), reason="needs a machine without a GPU")
def test_asking_for_a_missing_gpu(autotune):
    status, _, messages = autotune("run", "demo", "--device", "cuda")
    assert status == 2
    assert messages.startswith("autotune: --device cuda needs a GPU")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x = 1\n1 / 0", "failed at line 2 with ZeroDivisionError"),
        ("def (", "failed with SyntaxError"),
        ("raise SystemExit(3)", "exited with status 3"),
        ("print('hello')", "executed no fusion"),
    ],
)
def test_a_broken_script_is_reported_without_a_traceback(autotune, tmp_path, text, message):
    (tmp_path / "broken.py").write_text(text)
    status, _, messages = autotune("run", "broken.py")
    assert status == 2
    assert f"autotune: the script broken.py {message}" in messages
    assert "Traceback" not in messages


def test_a_script_that_only_repeats_itself_is_stopped(autotune, script):
    script.write_text(script.read_text() + "while True: step(*arguments)\n")
    status, accounts, messages = autotune("explain", script, "--json", "--", 8)
    assert (status, len(accounts)) == (0, 1)
    assert "nothing new" in messages


def test_one_of_a_scripts_workloads_goes_by_the_name_that_is_printed(autotune, script):
    script.write_text(script.read_text() + "fuse(lambda x: -x)(arguments[0])\n")
    (account,) = autotune("explain", "model.py:1", "--json", "--", 8)[1]
    assert (account["workload"], account["segments"][0]["ops"]) == ("model.py:1", ["neg"])
    status, _, messages = autotune("explain", "model.py:2", "--", 8)
    assert (status, "model.py has 2 workloads" in messages) == (2, True)
