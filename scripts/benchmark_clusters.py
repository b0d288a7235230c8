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
from joblib import Memory
from PIL import Image
from sklearn.cluster import AgglomerativeClustering, KMeans, SpectralClustering
from sklearn.preprocessing import normalize

from equipart.clusters import cluster
from equipart.clusters.csv_files import read_clusters
from equipart.evaluation import cluster_scores, knn_accuracy
from equipart.models import build_encoder, save_encoder
from equipart_data import open_source

FILES_PER_FOLDER = 1000
KINDS = 50


def quality(source: Path, out: Path, encoder: str | None, size: int | None, seeds: int, imbalances: list[int]) -> None:
    """Embed `source` into `out`, or reuse what is there, and score all methods on those embeddings."""
    splits = open_source(source).splits
    labels = splits["train"].labels
    if labels is None or len(splits) > 1 or labels.min() < 0:
        sys.exit(f"{source} must have one split, with a label for every image")
    k = len(np.unique(labels))
    if cluster(source, k, out, encoder=encoder, size=size)["images"] != len(labels):
        sys.exit(f"every image of {source} must be readable")
    features = normalize(np.load(out / "embeddings.npy"))
    print(f"kNN with labels, leave-one-out: {knn_accuracy((torch.tensor(features), torch.tensor(labels))):.3f}")

    cache = Memory(out / "peers", verbose=0).cache
    methods = {name: cache(peer) for name, peer in PEERS.items()} | {"equipart": ours}
    print("| Imbalance | Method | Accuracy: mean (lowest to highest) | NMI | ARI |\n|---|---|---|---|---|")
    for imbalance in imbalances:
        subsets = [long_tailed(labels, imbalance, seed) for seed in range(seeds)]
        for name, method in methods.items():
            runs = [cluster_scores(method(features[rows], k, seed), labels[rows]) for seed, rows in enumerate(subsets)]
            acc, nmi, ari = (np.array([run[score] for run in runs]) for score in ("acc", "nmi", "ari"))
            print(f"| {imbalance} | {name} | {spread(acc)} | {nmi.mean():.3f} | {ari.mean():.3f} |", flush=True)
        if imbalance > 1:
            rows = subsets[0]
            runs = [cluster_scores(ours(features[rows], k, seed), labels[rows]) for seed in range(seeds)]
            acc = np.array([run["acc"] for run in runs])
            print(f"| {imbalance} | equipart, all seeds on the first subset | {spread(acc)} | | |", flush=True)


def spread(values: np.ndarray) -> str:
    return f"{values.mean():.3f} ({values.min():.3f} to {values.max():.3f})"


def kmeans(features: np.ndarray, k: int, seed: int) -> np.ndarray:
    return KMeans(k, n_init=20, random_state=seed).fit_predict(features)


def umap_ward(features: np.ndarray, k: int, seed: int) -> np.ndarray:
    from umap import UMAP

    reducer = UMAP(n_neighbors=15, n_components=10, min_dist=0.0, metric="cosine", random_state=seed, n_jobs=1)
    return AgglomerativeClustering(k, linkage="ward").fit_predict(reducer.fit_transform(features))


def spectral(features: np.ndarray, k: int, seed: int) -> np.ndarray:
    return SpectralClustering(k, affinity="nearest_neighbors", n_neighbors=10, random_state=seed).fit_predict(features)


# Each maps unit rows [N, D] to clusters [N].
PEERS = {"k-means": kmeans, "UMAP, Ward": umap_ward, "spectral": spectral}


def long_tailed(labels: np.ndarray, imbalance: int, seed: int) -> np.ndarray:
    """The rows [n] that are kept of `labels` [rows]. Sizes fall geometrically, in an order that the seed draws."""
    classes = np.random.default_rng(seed).permutation(np.unique(labels))
    members = (np.flatnonzero(labels == label) for label in classes)
    shares = np.geomspace(1, 1 / imbalance, len(classes))
    return np.sort(
        np.concatenate([rows[: round(part * len(rows))] for rows, part in zip(members, shares, strict=True)])
    )


def ours(features: np.ndarray, k: int, seed: int) -> np.ndarray:
    """[rows, dim] -> [rows]. The command sees a bare array, and so no label."""
    with tempfile.TemporaryDirectory() as name, contextlib.redirect_stdout(io.StringIO()):
        folder = Path(name)
        np.save(folder / "rows.npy", features)
        cluster(folder / "rows.npy", k, folder, seed=seed)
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


def embeddings(folder: Path, count: int, dim: int, ks: list[int]) -> None:
    """Made-up embeddings in 1,000 overlapping groups, so that only the fit and the results are timed."""
    rng = np.random.default_rng(0)
    centres = rng.standard_normal((1000, dim), np.float32)
    folder.mkdir(parents=True, exist_ok=True)
    source = folder / "rows.npy"
    # In place, since the command's peak memory would otherwise count this process's.
    rows = rng.standard_normal((count, dim), np.float32)
    for group, centre in enumerate(centres):
        rows[group :: len(centres)] += centre
    np.save(source, rows)
    print(measure.describe(torch.device("cpu")))
    print("| Rows | K | Wall, s | CPU, s | Peak memory, GiB |\n|---|---|---|---|---|")
    for k in ks:
        with tempfile.TemporaryDirectory(dir=folder) as out:
            wall, cpu, peak = run("cluster", source, "--k", k, "--out", out, "--device=cpu")
        print(f"| {count:,} x {dim} | {k:,} | {wall:.0f} | {cpu:.0f} | {peak / 2**30:.2f} |", flush=True)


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
    scored = commands.add_parser("quality", help="score the default method and its peers against labels")
    scored.add_argument("source", type=Path, help="labelled images: class folders, a list or an .npz")
    scored.add_argument("out", type=Path, help="where the embeddings and the peers' clusters are kept")
    scored.add_argument("--encoder")
    scored.add_argument("--size", type=int)
    scored.add_argument("--seeds", type=int, default=5)
    scored.add_argument("--imbalances", type=int, nargs="+", default=[1, 10], help="largest class over smallest")
    timed = commands.add_parser("scale", help="time the command on made-up files")
    timed.add_argument("folder", type=Path, help="where the files are written")
    timed.add_argument("--counts", type=int, nargs="+", default=[20_000, 200_000])
    large = commands.add_parser("embeddings", help="time the command on made-up embeddings")
    large.add_argument("folder", type=Path, help="where the file is written")
    large.add_argument("--count", type=int, default=2_000_000)
    large.add_argument("--dim", type=int, default=128)
    large.add_argument("--ks", type=int, nargs="+", default=[100, 10_000])
    arguments = vars(parser.parse_args())
    {"quality": quality, "scale": scale, "embeddings": embeddings}[arguments.pop("command")](**arguments)


if __name__ == "__main__":
    main()
