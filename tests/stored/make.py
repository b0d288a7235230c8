"""Store what users would keep, once for each format version: `PYTHONPATH=tests python tests/stored/make.py`.

Never make an archive again after its version is released.
"""

import shutil
import subprocess
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

from equipart.clusters import cluster
from equipart.common.run_files import FORMAT_VERSION
from small_runs import METHODS, small_overrides, small_run, write_patterns


def make(archive):
    data = write_patterns(Path(), test=8)
    for method in METHODS:
        small_run(data, f"runs/{method}", "train.precision=fp64", "train.max_steps=7", method=method)
        small_run(data, f"ended/{method}", "train.precision=fp64", "train.max_steps=9", method=method)
        shutil.copy(f"ended/{method}/metrics.jsonl", f"runs/{method}.jsonl")
    cluster("train.npz", 4, "clusters", encoder="runs/swav", method="neighbours")
    overrides = small_overrides(None, None, "train.epochs=1", "train.batch_size=512", kind="digits")
    overrides = [each for each in overrides if not each.endswith("=None")]
    subprocess.run([sys.executable, "-m", "equipart", "sweep", "sweep", *overrides, "seed=0,1"], check=True)
    # No later release reads these, and they are most of the bytes.
    for path in [Path("ended"), Path("sweep/code"), *Path().rglob("tensorboard")]:
        shutil.rmtree(path, ignore_errors=True)
    for path in [*Path().rglob("report.html"), *Path().rglob("log.txt")]:
        path.unlink()
    for path in [*Path().rglob("*.yaml"), *Path().rglob("*.json")]:
        path.write_text(path.read_text().replace(str(Path.cwd()), "/moved"))
    shutil.make_archive(str(archive), "xztar")


if __name__ == "__main__":
    archive = Path(__file__).resolve().with_name(f"version_{FORMAT_VERSION}")
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        make(archive)
