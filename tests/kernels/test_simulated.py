"""A process either interprets its kernels or compiles them, so the compiled ones are tested in another."""

import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")


@pytest.mark.parametrize(
    "architecture, tests, keyword",
    [
        ("sm_80", "kernels/test_compiled.py", "kernels_all_run or tensor_cores"),
        ("sm_90", "kernels/test_compiled.py", "not float32"),
        ("sm_90", "kernels/test_compiled.py", "float32"),
        ("sm_90", "kernels/test_architectures.py", "not sm_100"),
        ("sm_90", "simulator", ""),
    ],
)
def test_compiled_kernels_pass_in_simulator(architecture, tests, keyword, launches):
    if launches is not None:
        pytest.skip("this process has --card, and runs them itself")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--card", architecture, f"tests/{tests}"]
    result = subprocess.run([*command, "-k", keyword], cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0 and "skipped" not in result.stdout, result.stdout[-6000:] + result.stderr[-2000:]
