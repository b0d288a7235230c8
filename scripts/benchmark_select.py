"""The figures on balanced subsets in docs/measurements.md: how even a twentieth is, and what it costs."""

import argparse
import csv
import time
import warnings
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from measure import describe, print_table, time_with_memory

from equipart.assign import spherical_kmeans
from equipart.clusters import ClusterModel, select
from equipart.clusters.folder.tables import write_table
from equipart.clusters.model import load_without_encoder
from equipart.storage.files import write_json
from equipart.storage.records import FORMAT_VERSION
from equipart_data import open_source

CPU = torch.device("cpu")


def tail(classes: int, rarest: float) -> np.ndarray:
    return np.geomspace(100 * rarest, rarest, classes).round().astype(int)


# The classes' sizes, the dimension, and the range of the classes' radii around their unit centres.
SHAPES = {
    "10 classes, 64-d": (tail(10, 40), 64, (0.7, 0.7)),
    "10 classes, 64-d, unequal spread": (tail(10, 40), 64, (0.3, 1.2)),
    "10 classes, 384-d, wide": (tail(10, 25), 384, (1.5, 1.5)),
    "10 classes, 8-d": (tail(10, 40), 8, (0.25, 0.25)),
    "10 classes, 8-d, unequal spread": (tail(10, 40), 8, (0.1, 0.4)),
    "1 huge and 9 small, 64-d": (np.array([8000] + 9 * [80]), 64, (0.7, 0.7)),
    "1 huge and 9 small, 16-d, unequal spread": (np.array([8000] + 9 * [80]), 16, (0.3, 0.8)),
    "50 classes, 64-d": (tail(50, 10), 64, (0.7, 0.7)),
}


def plant(folder: Path, sizes: np.ndarray, dim: int, radii: tuple[float, float], seed: int) -> np.ndarray:
    """Write Gaussian classes, and as much of a result as `select` reads, to spare the fit. Returns the labels."""
    rng = np.random.default_rng(seed)
    labels = rng.permutation(np.arange(len(sizes)).repeat(sizes))
    centres = rng.normal(size=(len(sizes), dim))
    rows = rng.standard_normal((len(labels), dim), np.float32)
    rows *= rng.uniform(*radii, len(sizes))[labels, None] / dim**0.5
    rows += (centres / np.linalg.norm(centres, axis=1, keepdims=True)).astype(np.float32)[labels]
    np.save(folder / "embeddings.npy", rows)
    ClusterModel(None, None, torch.ones(1, dim)).save(folder)
    write_table(folder / "clusters.csv", ["id"], ([f"train/{row}"] for row in range(len(rows))))
    write_table(folder / "duplicates.csv", ["id", "group"], [])
    summary = {"kind": "clusters", "source": str(folder / "embeddings.npy"), "images": len(rows)}
    write_json(folder / "summary.json", {"version": FORMAT_VERSION, **summary})
    return labels


def ratio(labels: np.ndarray, rows: np.ndarray) -> float:
    """Of the largest class among the `rows` to the smallest, or infinity if one is lost."""
    counts = np.bincount(labels[rows], minlength=labels.max() + 1)
    return counts.max() / counts.min() if counts.min() else np.inf


def compare(folder: Path, labels: np.ndarray, row_of: dict[str, int], seed: int) -> list[float]:
    """For a random draw, equal draws from flat k-means with as many clusters as classes and with 100, and `select`."""
    n = len(labels) // 20
    shuffled = np.random.default_rng(seed).permutation(len(labels))
    features = torch.from_numpy(np.load(folder / "embeddings.npy")[: len(labels)])
    if blend := load_without_encoder(folder).blend:
        features = blend(features)
    draws = [shuffled[:n]]
    for k in (int(labels.max()) + 1, 100):
        clusters = spherical_kmeans(features, k, 30, seed=seed)[1].numpy()[shuffled]
        turns = np.eye(k, dtype=int)[clusters].cumsum(0)[np.arange(len(labels)), clusters]
        draws.append(shuffled[turns.argsort(kind="stable")[:n]])
    draws.append(np.array([row_of[name] for name in select(folder, n, seed=seed, device="cpu")]))
    return [ratio(labels, rows) for rows in draws]


def measure_balance(folder: Path, seeds: list[int], results: list[list[str]]) -> None:
    ratios: dict[str, list[list[float]]] = {}
    for seed in seeds:
        for name, shape in ({} if results else SHAPES).items():
            labels = plant(folder, *shape, seed)
            row_of = {f"train/{row}": row for row in range(len(labels))}
            ratios.setdefault(name, []).append(compare(folder, labels, row_of, seed))
        for result, source in results:
            train = open_source(source).splits["train"]
            with Path(result, "clusters.csv").open(newline="") as file:
                assert train.labels is not None and [row["id"] for row in csv.DictReader(file)] == train.images.ids
            row_of = {name: row for row, name in enumerate(train.images.ids)}
            ratios.setdefault(result, []).append(compare(Path(result), train.labels, row_of, seed))
    rows = [[name, *(" ".join(f"{x:.1f}" for x in each) for each in np.transpose(by))] for name, by in ratios.items()]
    headings = ["", "random", "flat, K = classes", "flat, K = 100", "select"]
    print_table("Largest class to smallest in a twentieth, for each seed; inf if a class is lost", headings, rows)


def measure_cost(folder: Path, counts: list[int], classes: int) -> None:
    rows = []
    for count in counts:
        labels = plant(folder, tail(classes, count / np.geomspace(100, 1, classes).sum()), 64, (0.7, 0.7), count)
        began = time.process_time()
        out = folder / "subset.csv"
        seconds, peak = time_with_memory(lambda: select(folder, count // 20, out, device="cpu"), CPU)  # noqa: B023
        cpu_seconds = time.process_time() - began
        with out.open(newline="") as file:
            drawn = np.array([int(row["id"].removeprefix("train/")) for row in csv.DictReader(file)])
        figures = seconds, cpu_seconds, (peak or 0) / 2**20, ratio(labels, drawn)
        rows.append([f"{count:,}", *(f"{figure:,.1f}" for figure in figures)])
    headings = ["rows", "seconds", "CPU seconds", "peak MiB", "largest class to smallest"]
    print_table(f"A twentieth of {classes} classes in 64 dimensions; {describe(CPU)}", headings, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["balance", "cost"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[10, 11, 12])
    parser.add_argument("--result", nargs=2, action="append", default=[], metavar=("DIR", "SOURCE"), help="real images")
    parser.add_argument("--rows", type=int, nargs="+", default=[125_000, 500_000, 2_000_000])
    parser.add_argument("--classes", type=int, default=100)
    arguments = parser.parse_args()
    with TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        if arguments.part == "balance":
            measure_balance(Path(folder), arguments.seeds, arguments.result)
        else:
            measure_cost(Path(folder), arguments.rows, arguments.classes)


if __name__ == "__main__":
    main()
