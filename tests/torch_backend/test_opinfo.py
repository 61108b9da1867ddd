import re
import subprocess
import sys
from pathlib import Path


def test_a_seeded_sample_of_pytorchs_own_op_tests_passes(device):
    """In a process of its own, since importing those changes global settings."""
    cases = Path(__file__).with_name("opinfo.py")
    command = [sys.executable, "-m", "pytest", cases, "-k", device, "-q", "--show-capture=no"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-8000:]
    assert int(re.search(r"(\d+) passed", result.stdout)[1]) >= 33
