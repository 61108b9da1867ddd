import json

import pytest

from autotune.cli import main


@pytest.fixture
def autotune(capfd, tmp_path, monkeypatch, untuned_home):
    """Runs the command in a folder of its own, and gives its status, output and messages."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        with pytest.raises(SystemExit) as ending:
            main([str(each) for each in arguments])
        output, messages = capfd.readouterr()
        return ending.value.code, json.loads(output) if "--json" in arguments else output, messages

    return run


@pytest.fixture
def script(tmp_path):
    path = tmp_path / "model.py"
    path.write_text(
        "import sys, numpy\n"
        "from compiler import fuse, ops\n"
        "step = fuse(lambda x, bias, rate: ops.sqrt(x + bias) * rate)\n"
        "arguments = numpy.ones((int(sys.argv[1]), 48), 'f4').T[1:], numpy.ones(1, 'f4'), 0.5\n"
        "step(*arguments)\n"
        "print(step.explain(*arguments).segments[0].params_from)\n"
    )
    return path
