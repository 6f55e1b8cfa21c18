import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("has_symlink", [True, False])
def test_wheel_contains_every_module_and_no_top_level_kernels(has_symlink, tmp_path):
    expected = set()
    for directory, package in (("seqrec", "seqrec"), ("kernels", "seqrec/kernels")):
        shutil.copytree(ROOT / directory, tmp_path / directory, ignore=shutil.ignore_patterns("__pycache__", "kernels"))
        files = (path.relative_to(tmp_path / directory) for path in (tmp_path / directory).rglob("*.*"))
        expected |= {f"{package}/{path.as_posix()}" for path in files if not path.name.startswith(".")}
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path)
    # Where git cannot create symlinks, it writes the target path into a regular file.
    (Path.symlink_to if has_symlink else Path.write_text)(tmp_path / "seqrec" / "kernels", "../kernels")
    build_script = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    # Neither PYTHONPATH nor the working directory may shadow Hugging Face's `kernels`, which is a setuptools plugin.
    subprocess.run([sys.executable, "-E", "-P", "-c", build_script], cwd=tmp_path, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected
