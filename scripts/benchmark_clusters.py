"""The figures of docs/clustering.md: how good the clusters of `equipart cluster` are, and how it scales."""

import argparse
import contextlib
import io
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import measure
import numpy as np
import torch
from PIL import Image

from equipart.clusters import cluster
from equipart.clusters.tables import read_clusters
from equipart.evaluation import cluster_scores, knn_accuracy
from equipart.models import build_encoder, save_encoder
from equipart_data import open_source

# The largest class over the smallest. Sizes fall geometrically between the two, in an order that the seed draws.
IMBALANCES = (1, 10, 50)
FILES_PER_FOLDER = 1000
KINDS = 50


def quality(source: Path, out: Path, seeds: int) -> None:
    """Embed `source` into `out`, or reuse what is there, and score both methods on those embeddings."""
    splits = open_source(source).splits
    labels = splits["train"].labels
    if labels is None or len(splits) > 1 or labels.min() < 0:
        sys.exit(f"{source} must have one split, with a label for every image")
    k = len(np.unique(labels))
    if cluster(source, k, out)["images"] != len(labels):
        sys.exit(f"every image of {source} must be readable")
    features = np.load(out / "embeddings.npy")
    print(f"kNN with labels, leave-one-out: {knn_accuracy((torch.tensor(features), torch.tensor(labels))):.3f}")
    print("| Imbalance | Method | Accuracy: mean (lowest to highest) | NMI | ARI |\n|---|---|---|---|---|")
    for imbalance in IMBALANCES:
        subsets = [long_tailed(labels, imbalance, seed) for seed in range(seeds)]
        for method in ("kmeans", "auto"):
            runs = [
                cluster_scores(clusters_of(features[rows], k, method, seed), labels[rows])
                for seed, rows in enumerate(subsets)
            ]
            acc, nmi, ari = (np.array([run[name] for run in runs]) for name in ("acc", "nmi", "ari"))
            spread = f"{acc.mean():.3f} ({acc.min():.3f} to {acc.max():.3f})"
            print(f"| {imbalance} | {method} | {spread} | {nmi.mean():.3f} | {ari.mean():.3f} |", flush=True)


def long_tailed(labels: np.ndarray, imbalance: int, seed: int) -> np.ndarray:
    """The rows [n] that are kept of `labels` [rows]."""
    classes = np.random.default_rng(seed).permutation(np.unique(labels))
    members = (np.flatnonzero(labels == label) for label in classes)
    shares = np.geomspace(1, 1 / imbalance, len(classes))
    return np.sort(
        np.concatenate([rows[: round(part * len(rows))] for rows, part in zip(members, shares, strict=True)])
    )


def clusters_of(features: np.ndarray, k: int, method: str, seed: int) -> np.ndarray:
    """[rows, dim] -> [rows]. The command sees a bare array, and so no label."""
    with tempfile.TemporaryDirectory() as name, contextlib.redirect_stdout(io.StringIO()):
        folder = Path(name)
        np.save(folder / "rows.npy", features)
        cluster(folder / "rows.npy", k, folder, method=method, seed=seed)
        return np.array([number for _, number in read_clusters(folder / "clusters.csv")])


def scale(folder: Path, counts: list[int]) -> None:
    """The encoder is so small that what is timed is all the rest. Its 384 features are as many as DINOv2-small's."""
    torch.manual_seed(0)
    folder.mkdir(parents=True, exist_ok=True)
    encoder = folder / "encoder.safetensors"
    save_encoder(build_encoder("tiny", size=16, widths=[8, 24], strides=[2, 2], grid=4), encoder)
    print(measure.describe(torch.device("cpu")))
    print("| Files | Job | Wall, s | CPU, s | Peak memory, GiB |\n|---|---|---|---|---|")
    for count in counts:
        source = write_files(folder / f"files-{count}", count)
        with tempfile.TemporaryDirectory(dir=folder) as out:
            for job, k in [("from nothing", KINDS), ("a new K", 2 * KINDS)]:
                wall, cpu, peak = run("cluster", source, "--k", k, "--out", out, "--encoder", encoder, "--device=cpu")
                print(f"| {count:,} | {job}, K = {k} | {wall:.0f} | {cpu:.0f} | {peak / 2**30:.2f} |", flush=True)


def write_files(folder: Path, count: int) -> Path:
    """Noisy copies of a few patterns, as JPEGs of 32 x 32 pixels. Files that are there already are kept."""
    rng = np.random.default_rng(0)
    patterns = rng.integers(64, 192, (KINDS, 4, 4, 3))
    for number in range(count):
        path = folder / f"all/{number // FILES_PER_FOLDER}/{number}.jpg"
        pixels = (patterns[number % KINDS] + rng.integers(-64, 64, (4, 4, 3))).astype(np.uint8)
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).resize((32, 32)).save(path)
    return folder


def run(*arguments: object) -> tuple[float, float, int]:
    """Seconds on the wall and on the CPU, workers included, and the largest process's peak resident bytes (Linux)."""
    began = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "equipart", *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(process.returncode)
    return time.perf_counter() - began, usage.ru_utime + usage.ru_stime, 1024 * usage.ru_maxrss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    scored = commands.add_parser("quality", help="score k-means and the default method against labels")
    scored.add_argument("source", type=Path, help="labelled images: class folders, a list or an .npz")
    scored.add_argument("out", type=Path, help="where the embeddings are kept")
    scored.add_argument("--seeds", type=int, default=10)
    timed = commands.add_parser("scale", help="time the command on made-up files")
    timed.add_argument("folder", type=Path, help="where the files are written")
    timed.add_argument("--counts", type=int, nargs="+", default=[20_000, 200_000])
    arguments = vars(parser.parse_args())
    {"quality": quality, "scale": scale}[arguments.pop("command")](**arguments)


if __name__ == "__main__":
    main()
