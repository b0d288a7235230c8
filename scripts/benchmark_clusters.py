"""How good the clusters of `equipart cluster` are, and how it scales."""

import argparse
import contextlib
import csv
import io
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import measure
import numpy as np
import torch
from PIL import Image
from sklearn.cluster import AgglomerativeClustering, KMeans, SpectralClustering
from sklearn.preprocessing import normalize

import equipart
from equipart.clusters import cluster
from equipart.clusters.fit.graph import nearest_neighbours
from equipart.clusters.folder.history import History
from equipart.clusters.folder.tables import write_table
from equipart.clusters.model import load_without_encoder
from equipart.evaluation import cluster_scores, knn_accuracy
from equipart.evaluation.paired import match_clusters
from equipart.models import build_encoder, save_encoder
from equipart.storage.records import read_summary
from equipart.storage.result_folder import ResultFolder
from equipart_data import Images, open_source
from equipart_data.identity import hash64

FILES_PER_FOLDER = 1000
KINDS = 50
FIRST_DRAW = 100  # The method's settings were chosen on other draws.


def embed_labelled(source: Path, out: Path) -> tuple[np.ndarray, np.ndarray]:
    """Embed `source` into `out`, or reuse what is there. Gives the embeddings [N, D] and their labels [N]."""
    splits = open_source(source).splits
    labels = splits["train"].labels
    if labels is None or len(splits) > 1 or labels.min() < 0:
        sys.exit(f"{source} must have one split, with a label for every image")
    if cluster(source, len(np.unique(labels)), out)["images"] != len(labels):
        sys.exit(f"every image of {source} must be readable")
    return np.load(out / "embeddings.npy"), labels


def quality(source: Path, out: Path, seeds: int, imbalances: list[int], finetune: bool) -> None:
    features, labels = embed_labelled(source, out)
    print("| Imbalance | Method | Accuracy: mean (lowest to highest) |\n|---|---|---|")
    for imbalance in imbalances:
        subsets = [long_tailed(labels, imbalance, seed) for seed in range(seeds)]
        for name, method in METHODS.items():
            found = np.array([method(features[rows], labels[rows], seed) for seed, rows in enumerate(subsets)])
            print(f"| {imbalance} | {name} | {found.mean():.3f} ({found.min():.3f} to {found.max():.3f}) |", flush=True)
        if finetune:
            summary = finetuned(open_source(source).splits["train"].images, labels, subsets[0])
            print(f"| {imbalance} | fine-tuning | {summary['acc']:.3f}, from {summary['initial']['acc']:.3f} |")


def kmeans(features: np.ndarray, k: int, seed: int) -> np.ndarray:
    return KMeans(k, n_init=20, random_state=seed).fit_predict(features)


def umap_ward(features: np.ndarray, k: int, seed: int) -> np.ndarray:
    from umap import UMAP

    reducer = UMAP(n_neighbors=15, n_components=10, min_dist=0.0, metric="cosine", random_state=seed, n_jobs=1)
    return AgglomerativeClustering(k, linkage="ward").fit_predict(reducer.fit_transform(features))


def spectral(features: np.ndarray, k: int, seed: int) -> np.ndarray:
    return SpectralClustering(k, affinity="nearest_neighbors", n_neighbors=10, random_state=seed).fit_predict(features)


def ours(features: np.ndarray, k: int, seed: int) -> np.ndarray:
    return equipart.Clusterer(k, seed).fit_predict(features)


def accuracy(method: Callable, features: np.ndarray, labels: np.ndarray, seed: int) -> float:
    """A peer gets the class token, as from DINOv2 itself. No method gets more of the labels than their number."""
    rows = features if method is ours else features[:, : features.shape[1] // 2]
    return cluster_scores(method(rows, len(np.unique(labels)), seed), labels)["acc"]


def knn(features: np.ndarray, labels: np.ndarray, seed: int) -> float:
    """Leave-one-out, in the better of the class token and both spaces."""
    spaces = [normalize(space - space.mean(0)) for space in np.hsplit(features, 2)]
    return max(knn_accuracy((torch.tensor(rows), torch.tensor(labels))) for rows in (spaces[0], np.hstack(spaces)))


def finetuned(images: Images, labels: np.ndarray, rows: np.ndarray) -> dict:
    """The summary of `experiment=finetune` on these `rows` [n]."""
    data = [(images.read(row), int(labels[row])) for row in rows]
    with tempfile.TemporaryDirectory() as run_dir, contextlib.redirect_stdout(io.StringIO()):
        return equipart.train(["experiment=finetune", f"run_dir={run_dir}"], data=data).summary


# Each maps embeddings [N, D], their labels [N] and a seed to an accuracy.
CLUSTERERS = {"k-means": kmeans, "UMAP, Ward": umap_ward, "spectral": spectral, "equipart": ours}
METHODS = {name: partial(accuracy, method) for name, method in CLUSTERERS.items()} | {"kNN with labels": knn}


def long_tailed(labels: np.ndarray, imbalance: int, seed: int) -> np.ndarray:
    """The rows [n] that are kept of `labels` [rows]. Sizes fall geometrically, in an order that the seed draws."""
    classes = np.random.default_rng(FIRST_DRAW + seed).permutation(np.unique(labels))
    members = (np.flatnonzero(labels == label) for label in classes)
    shares = np.geomspace(1, 1 / imbalance, len(classes))
    return np.sort(
        np.concatenate([rows[: round(part * len(rows))] for rows, part in zip(members, shares, strict=True)])
    )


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


def against(source: Path, checkout: Path, k: int, repeats: int, precision: str) -> None:
    """Time the whole command here and in another `checkout`, in turns, and compare their results."""
    trees = {"the other": checkout, "this": Path(__file__).parents[1]}
    seconds: dict[str, list[float]] = {name: [] for name in trees}
    results = {}
    for name in [*trees] * repeats:
        with tempfile.TemporaryDirectory() as out:
            arguments = "cluster", source, "--k", k, "--out", out, "--device=cpu", "--precision", precision
            seconds[name].append(run(*arguments, tree=trees[name])[0])
            with Path(out, "clusters.csv").open(newline="") as file:
                clusters = [int(row["cluster"]) for row in csv.DictReader(file)]
            results[name] = np.array(clusters), normalize(np.load(Path(out, "embeddings.npy")).astype(float))

    (theirs, their_features), (ours, our_features) = results.values()
    print(measure.describe(torch.device("cpu")))
    print("| Checkout | Wall, s: median (range) | Images/s |\n|---|---|---|")
    for name, times in seconds.items():
        wall = np.median(times)
        print(f"| {name} | {wall:.1f} ({min(times):.1f} to {max(times):.1f}) | {len(ours) / wall:.1f} |")
    stays, scores = match_clusters(theirs, ours)
    print(f"{np.median(seconds['the other']) / np.median(seconds['this']):.2f} times as fast")
    print(f"{stays.sum()} of {len(ours)} images are in the same cluster; ARI {scores['ari']:.4f}")
    if their_features.shape == our_features.shape:
        print(f"lowest cosine between an image's embeddings: {(their_features * our_features).sum(1).min():.5f}")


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


def neighbours(results: list[Path]) -> None:
    """For outputs of `cluster` on labelled images: the share of an image's ten nearest that are of its class."""
    print("| Result | First space | The blend | All columns | Projected |\n|---|---|---|---|---|")
    for result in results:
        model, features = load_without_encoder(result), torch.from_numpy(np.load(result / "embeddings.npy"))
        labels = torch.tensor(open_source(read_summary(result)["source"]).splits["train"].labels)
        shares = []
        for rows in (features[:, model.blend.spans[0]], model.blend(features), features, model.embed(features)):
            nearest = nearest_neighbours(torch.nn.functional.normalize(rows.detach()), 10)
            shares.append(f"{(labels[nearest] == labels[:, None]).float().mean():.3f}")
        print(f"| {result.name} | {' | '.join(shares)} |", flush=True)


def search(result: Path, image: Path, count: int, k: int) -> None:
    """Time `similar` and `compare` on two results with the model of `result`, and made-up rows."""
    print(measure.describe(torch.device("cpu")))
    print("| Images | Command | Wall, s | CPU, s | Peak memory, GiB |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory(dir=result.parent) as scratch:
        first, second, labels = (Path(scratch, name) for name in ("first", "second", "labels.csv"))
        # In another process, since the commands' peak memory would otherwise count this one's.
        with ProcessPoolExecutor(1) as pool:
            pool.submit(make_up_results, result, first, second, labels, count, k).result()
        jobs = {
            "similar, on the real result": ("similar", result, image, "--device=cpu"),
            "similar": ("similar", first, image, "--device=cpu"),
            f"compare, K = {k:,}": ("compare", first, second, "--labels", labels, "--out", Path(scratch, "moved.csv")),
        }
        for job, arguments in jobs.items():
            wall, cpu, peak = run(*arguments)
            images = read_summary(result)["images"] if result in arguments else count
            print(f"| {images:,} | {job} | {wall:.1f} | {cpu:.1f} | {peak / 2**30:.2f} |", flush=True)


def make_up_results(model: Path, first: Path, second: Path, labels: Path, count: int, k: int) -> None:
    """A fifth of the images lie in a random cluster, in each result. A hundredth have a label."""
    rng = np.random.default_rng(0)
    ids = [f"all/{number // FILES_PER_FOLDER}/{number}.jpg" for number in range(count)]
    contents, kinds = rng.integers(1, 2**62, count), rng.integers(k, size=count)
    keys = np.fromiter(map(hash64, ids), np.int64) ^ contents
    write_table(labels, ["id", "name"], zip(ids[::100], map(str, kinds[::100]), strict=True))
    for folder in (first, second):
        clusters = np.where(rng.random(count) < 0.2, rng.integers(k, size=count), kinds)
        with ResultFolder(folder).write_set() as staging:
            shutil.copy(model / "model.safetensors", staging)
            unnamed, scores = np.full(count, -1), rng.random(count)
            History(contents, clusters, unnamed, unnamed >= 0, keys, scores).save(staging)
            write_table(staging / "clusters.csv", ["id", "cluster", "score"], zip(ids, clusters, scores, strict=True))
            if folder == first:
                dim = load_without_encoder(model).feature_dim
                np.save(staging / "embeddings.npy", rng.standard_normal((count, dim), np.float32))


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


def run(*arguments: object, tree: Path | None = None) -> tuple[float, float, int]:
    """Seconds on the wall and on the CPU, workers included, and the largest process's peak resident bytes (Linux)."""
    began = time.perf_counter()
    variables = os.environ | ({"PYTHONPATH": f"{tree / 'ssl'}{os.pathsep}{tree / 'datasets'}"} if tree else {})
    command = [sys.executable, "-m", "equipart", *map(str, arguments)]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, env=variables)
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
    scored.add_argument("out", type=Path, help="where the embeddings are kept")
    scored.add_argument("--finetune", action="store_true", help="also run experiment=finetune, with the first seed")
    scored.add_argument("--seeds", type=int, default=5)
    scored.add_argument("--imbalances", type=int, nargs="+", default=[1, 10], help="largest class over smallest")
    timed = commands.add_parser("scale", help="time the command on made-up files")
    timed.add_argument("folder", type=Path, help="where the files are written")
    timed.add_argument("--counts", type=int, nargs="+", default=[20_000, 200_000])
    rival = commands.add_parser("against", help="time the command beside that of another checkout")
    rival.add_argument("source", type=Path, help="a folder of images")
    rival.add_argument("checkout", type=Path, help="the other's top folder, as from `git worktree add`")
    rival.add_argument("--k", type=int, default=10)
    rival.add_argument("--repeats", type=int, default=3)
    rival.add_argument("--precision", default="auto")
    large = commands.add_parser("embeddings", help="time the command on made-up embeddings")
    large.add_argument("folder", type=Path, help="where the file is written")
    large.add_argument("--count", type=int, default=2_000_000)
    large.add_argument("--dim", type=int, default=128)
    large.add_argument("--ks", type=int, nargs="+", default=[100, 10_000])
    spaces = commands.add_parser("neighbours", help="score the spaces that `similar` could search")
    spaces.add_argument("results", type=Path, nargs="+", help="outputs of `quality`")
    searched = commands.add_parser("search", help="time `similar` and `compare` on made-up results")
    searched.add_argument("result", type=Path, help="an output of `cluster`, beside which gigabytes are written")
    searched.add_argument("image", type=Path, help="the file to search for")
    searched.add_argument("--count", type=int, default=1_000_000)
    searched.add_argument("--k", type=int, default=5000)
    arguments = vars(parser.parse_args())
    jobs = {job.__name__: job for job in (quality, scale, against, embeddings, neighbours, search)}
    jobs[arguments.pop("command")](**arguments)


if __name__ == "__main__":
    main()
