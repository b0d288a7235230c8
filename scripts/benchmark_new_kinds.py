"""How often `equipart predict` notices a class that was held out of the fit, and how often it errs on known ones."""

import argparse
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from benchmark_clusters import embed_labelled
from torch import Tensor

from equipart.assign import spherical_kmeans
from equipart.clusters import ClusterModel
from equipart.clusters.new_kinds import find_new_kinds
from equipart.clusters.outliers import fit_outlier_model
from equipart.clusters.result import wide_sketch

NEW = 30
KNOWN = 300
FIRST_DRAW = 100  # The settings were chosen on other draws.


def fit(features: Tensor, k: int) -> ClusterModel:
    """Plain k-means saves time: the clusters only bound the scores, and play no part in the search for groups."""
    centroids, clusters, _ = spherical_kmeans(features, k, 20)
    model = ClusterModel(None, None, centroids)
    model.outliers, _ = fit_outlier_model(wide_sketch(model, features), clusters, k, len(features), {})
    return model


def mark(model: ClusterModel, features: Tensor) -> np.ndarray:
    """Which of `features` [N, D] are outliers, [N]."""
    return model.outliers.marks(model.outliers.score(wide_sketch(model, features), model.assign(features)[0]), {})


def group(model: ClusterModel, features: Tensor) -> list[np.ndarray]:
    return find_new_kinds(model.outliers, wide_sketch(model, features))


def trials(features: Tensor, labels: np.ndarray, seed: int) -> Iterator[tuple[str, float]]:
    """Each measure, once for each class. No image of a batch was in the fit."""
    order = np.random.default_rng(FIRST_DRAW + seed).permutation(len(labels))
    classes = np.unique(labels)
    fitted, rest = np.split(order, [len(order) // 3])
    of_all_classes = fit(features[fitted], len(classes))
    for label in classes:
        own, others = order[labels[order] == label], order[labels[order] != label]
        others = np.random.default_rng([FIRST_DRAW + seed, label]).permutation(others)
        known = others[:KNOWN]
        model = fit(features[others[KNOWN:]], len(classes) - 1)
        yield "New images marked", mark(model, features[own]).mean()
        yield "Known ones marked", mark(model, features[known]).mean()
        kinds = group(model, features[np.append(known, own[:NEW])])
        yield "Classes found", any((kind >= KNOWN).mean() > 0.5 for kind in kinds)
        yield "New images in a group", sum((kind >= KNOWN).sum() for kind in kinds) / len(own[:NEW])
        yield "Known ones in a group", sum((kind < KNOWN).sum() for kind in kinds) / KNOWN
        yield "Alarms: known classes", bool(group(model, features[known]))

        single = rest[labels[rest] == label][:KNOWN]
        skewed = np.append(single, rest[labels[rest] != label][: len(single) // 2])
        yield "Alarms: mostly one", bool(group(of_all_classes, features[skewed]))
        yield "Alarms: only one", bool(group(of_all_classes, features[single]))


def print_table(features: Tensor, labels: np.ndarray, seeds: int) -> None:
    found = defaultdict(list)
    for seed in range(seeds):
        for name, value in trials(features, labels, seed):
            found[name].append(value)
    print("| Measure | Result |\n|---|---|")
    for name, values in found.items():
        is_count = isinstance(values[0], bool)
        print(f"| {name} | {f'{sum(values)} of {len(values)}' if is_count else f'{np.mean(values):.2%}'} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="labelled images: class folders, a list or an .npz")
    parser.add_argument("out", type=Path, help="where the embeddings are kept")
    parser.add_argument("--seeds", type=int, default=5)
    arguments = parser.parse_args()
    features, labels = embed_labelled(arguments.source, arguments.out)
    print_table(torch.from_numpy(features), labels, arguments.seeds)


if __name__ == "__main__":
    main()
