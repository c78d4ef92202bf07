import os
import shutil
import subprocess
import sys

import pytest

from support import ROOT, format_flags


@pytest.mark.slow
def test_installed_wheel_trains_outside_checkout(settings, tmp_path):
    ignored = shutil.ignore_patterns(".*", "runs", "build", "tests", "*.egg-info", "__pycache__")
    source, site = shutil.copytree(ROOT, tmp_path / "source", ignore=ignored), tmp_path / "site"
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile", "--target", site, source],
        check=True,
    )

    def run_command(*command):
        environment = os.environ | {"PYTHONPATH": str(site), "OMP_NUM_THREADS": "1"}
        return subprocess.run(command, cwd=tmp_path, env=environment, check=True, capture_output=True, text=True).stdout

    installed = {path.relative_to(site) for path in site.rglob("*")}
    for package in ROOT / "dictlearn", ROOT / "analysis", ROOT / "kernels" / "dictlearn_kernels":
        assert {
            path.relative_to(package.parent) for path in package.rglob("*.*") if "__pycache__" not in path.parts
        } <= installed
    assert run_command(sys.executable, "-c", "import dictlearn; print(dictlearn.__file__)").startswith(str(site))
    run_command(
        site / "bin" / "dictlearn", "train", "--config", "configs/demo.yaml", *format_flags(settings), "--out", "run"
    )
    assert run_command(sys.executable, "-m", "analysis.feature_families", "run", "--tokens", "3k").endswith(
        "run/families/report.html\n"
    )
