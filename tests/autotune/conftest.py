import pytest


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
