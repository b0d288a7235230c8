"""The package as users install it."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def test_the_source_roots_hide_no_real_module():
    assert not list(ROOT.glob("*/__init__.py"))


@pytest.mark.slow
def test_the_installed_wheel_runs_the_documented_example_from_any_folder(tmp_path):
    pytest.importorskip("hatchling")
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-build-isolation", "--no-index"]
    subprocess.run([*pip, "--target", tmp_path / "site", ROOT], check=True)
    page = (ROOT / "docs/extending.md").read_text()
    (tmp_path / "mine.py").write_text(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    for name, text in re.findall(r"```yaml\n# (\S+)\n(.*?)```", page, re.DOTALL):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    environment = os.environ | {"PYTHONPATH": f"{tmp_path}/site", "PATH": f"{tmp_path}/site/bin:{os.environ['PATH']}"}
    subprocess.run(re.search(r"```sh\n(.*?)\n```", page)[1].split(), cwd=tmp_path, env=environment, check=True)
    assert (tmp_path / "site/equipart/conf/config.yaml").is_file()
    assert json.loads((tmp_path / "out/summary.json").read_text())["status"] == "done"
    assert len((tmp_path / "out/clusters.csv").read_text().splitlines()) == 1 + 100
