"""Store what users would keep, once for each release: `PYTHONPATH=tests python tests/stored/make.py VERSION`.

VERSION is the format's, such as 2. Format 1 had two releases, 1 and 1.1. Never make a released archive again.
"""

import shutil
import subprocess
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

from equipart.clusters import cluster
from small_runs import METHODS, small_overrides, small_run, write_patterns


def make(archive):
    data = write_patterns(Path(), test=8)
    for method in METHODS:
        small_run(data, f"runs/{method}", "train.precision=fp64", "train.max_steps=7", method=method)
        small_run(data, f"ended/{method}", "train.precision=fp64", "train.max_steps=9", method=method)
        shutil.copy(f"ended/{method}/metrics.jsonl", f"runs/{method}.jsonl")
    from_weights = "train.precision=fp64", "encoder.weights=runs/swav", "eval.cluster_method=neighbours"
    small_run(data, "runs/from_weights", *from_weights, "train.max_steps=7")
    small_run(data, "ended/from_weights", *from_weights, "train.max_steps=9")
    shutil.copy("ended/from_weights/metrics.jsonl", "runs/from_weights.jsonl")
    cluster("train.npz", 4, "clusters", encoder="runs/swav", method="neighbours")
    overrides = small_overrides(None, None, "train.epochs=1", "train.batch_size=512", kind="digits")
    overrides = [each for each in overrides if not each.endswith("=None")]
    subprocess.run([sys.executable, "-m", "equipart", "sweep", "sweep", *overrides, "seed=0,1"], check=True)
    # No later release reads these, and they are most of the bytes.
    for path in [Path("ended"), Path("sweep/code"), *Path().rglob("tensorboard")]:
        shutil.rmtree(path, ignore_errors=True)
    for path in list(Path().rglob("log.txt")):
        path.unlink()
    for path in [*Path().rglob("*.yaml"), *Path().rglob("*.json")]:
        path.write_text(path.read_text().replace(str(Path.cwd()), "/moved"))
    shutil.make_archive(str(archive), "xztar")


if __name__ == "__main__":
    archive = Path(__file__).resolve().with_name(f"version_{sys.argv[1]}")
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        make(archive)
