"""What a few labels do for `equipart cluster`, beside scikit-learn's methods with the same labels."""

import argparse
import contextlib
import io
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
from benchmark_clusters import FIRST_DRAW, embed_labelled, long_tailed
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import normalize
from sklearn.semi_supervised import LabelSpreading

from equipart.clusters import cluster, predict
from equipart.clusters.folder.tables import LABELS_FILE, write_table
from equipart.evaluation import cluster_scores


def score_ours(features: np.ndarray, known: np.ndarray, labels: np.ndarray, seed: int) -> dict[str, float]:
    """`known` [N] are the `labels` [N] that the user gives, and -1 elsewhere. Only the others are scored."""
    k, others = len(np.unique(labels)), known < 0
    with tempfile.TemporaryDirectory() as out, contextlib.redirect_stdout(io.StringIO()):
        cluster(features, k, out, seed=seed)
        rows = predict(out, features)
        before = np.array([row["cluster"] for row in rows])
        named = ((rows[index]["id"], f"class {known[index]}") for index in np.flatnonzero(~others))
        write_table(Path(out) / LABELS_FILE, ("id", "name"), named)
        cluster(features, k, out, seed=seed)
        after = np.array([row["cluster"] for row in predict(out, features)])
    classes = np.full(k, -1)
    classes[after[~others]] = known[~others]
    return {
        "No labels": cluster_scores(before[others], labels[others])["acc"],
        "`cluster`": (classes[after] == labels)[others].mean(),
    }


def score_peers(features: np.ndarray, known: np.ndarray, labels: np.ndarray) -> dict[tuple[str, str], float]:
    """By method and setting."""
    token, patches = (normalize(space - space.mean(0)) for space in np.hsplit(features, 2))
    others = known < 0
    found = {}
    for space, rows in (("class token", token), ("both spaces", np.hstack([token, patches]))):
        for strength in (1, 100):
            regression = LogisticRegression(C=strength, max_iter=1000).fit(rows[~others], known[~others])
            found["Logistic regression", f"{space}, {strength}"] = regression.predict(rows)
        for neighbours, alpha in ((7, 0.2), (7, 0.9), (15, 0.9), (15, 0.99)):
            spreading = LabelSpreading("knn", n_neighbors=neighbours, alpha=alpha, max_iter=1000).fit(rows, known)
            found["Label spreading", f"{space}, {neighbours}, {alpha}"] = spreading.transduction_
    return {key: (classes == labels)[others].mean() for key, classes in found.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="labelled images: class folders, a list or an .npz")
    parser.add_argument("out", type=Path, help="where the embeddings are kept")
    parser.add_argument("--labels", type=int, default=3, help="for each class, and at most half of it")
    parser.add_argument("--draws", type=int, default=5)
    parser.add_argument("--imbalances", type=int, nargs="+", default=[1, 10], help="largest class over smallest")
    arguments = parser.parse_args()
    all_features, all_labels = embed_labelled(arguments.source, arguments.out)

    print("| Imbalance | Method | Accuracy: mean (lowest to highest) |\n|---|---|---|")
    for imbalance in arguments.imbalances:
        scores: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        for seed in range(arguments.draws):
            rows = long_tailed(all_labels, imbalance, seed)
            features, labels = all_features[rows], all_labels[rows]
            known, generator = np.full(len(rows), -1), np.random.default_rng(FIRST_DRAW + seed)
            for label in np.unique(labels):
                members = generator.permutation(np.flatnonzero(labels == label))
                known[members[: min(arguments.labels, len(members) // 2)]] = label
            for name, score in score_ours(features, known, labels, seed).items():
                scores[name][""].append(score)
            for (name, setting), score in score_peers(features, known, labels).items():
                scores[name][setting].append(score)
        for name, settings in scores.items():
            best = np.array(max(settings.values(), key=sum))  # A peer gets its best setting, with hindsight.
            print(f"| {imbalance} | {name} | {best.mean():.3f} ({best.min():.3f} to {best.max():.3f}) |", flush=True)


if __name__ == "__main__":
    main()
