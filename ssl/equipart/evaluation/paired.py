"""Two clusterings of the same images: which images stay together, and whether one is truly nearer to the labels."""

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import min_weight_full_bipartite_matching
from scipy.special import stdtrit

from equipart.evaluation.agreement import adjusted_rand_index, contingency, normalized_mutual_information

MIN_LABELS = 20
_CONFIDENCE = 0.95


def match_clusters(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, dict[str, float]]:
    """Whether each image [N] stays when clusters [N] are matched one to one; and `ari`, `nmi` and the share `stayed`.

    Unlike in `cluster_scores` the table is sparse, since both sides may have thousands of clusters.
    """
    first, second = (np.unique(clusters, return_inverse=True)[1] for clusters in (first, second))
    counts = contingency(first, second)
    counts.data += 1  # Each cluster also gets a spare partner of weight 1, so that a full matching exists.
    _, partners = min_weight_full_bipartite_matching(sparse.hstack([counts, sparse.eye(counts.shape[0])]), True)
    stays = partners[first] == second
    ari, nmi = adjusted_rand_index(first, second), normalized_mutual_information(first, second)
    return stays, {"ari": ari, "nmi": nmi, "stayed": float(stays.mean())}


def compare_ari(first: np.ndarray, second: np.ndarray, labels: np.ndarray) -> tuple[float, float | None]:
    """How far the ARI of the clusters `second` [N] against `labels` [N] is above that of `first` [N], and the margin.

    Chance gives an ARI of 0 at any K, whereas accuracy and NMI rise with K on few labels. The margin is that of a
    paired jackknife, and None with too few labels. A bootstrap would pair an image with its own copies.
    """
    count = len(labels)
    if count < MIN_LABELS or (np.unique(labels, return_counts=True)[1] > 1).sum() < 2:
        return 0.0, None
    gains = _leave_one_out_ari(second, labels) - _leave_one_out_ari(first, labels)
    error = np.sqrt((count - 1) * gains[1:].var())
    return float(gains[0]), float(stdtrit(count - 1, (1 + _CONFIDENCE) / 2) * error)


def _leave_one_out_ari(clusters: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """[1 + N]: the ARI of `clusters` [N] and `labels` [N], and then that without each image."""

    def count_pairs(groups: np.ndarray) -> np.ndarray:
        _, inverse, sizes = np.unique(groups, return_inverse=True, return_counts=True)
        partners = sizes[inverse] - 1
        pairs: np.ndarray = partners.sum() / 2 - np.append(0, partners)
        return pairs

    cells = clusters * (labels.max() + 1) + labels
    in_both, in_cluster, in_class, total = map(count_pairs, (cells, clusters, labels, np.zeros_like(labels)))
    by_chance = in_cluster * in_class / total
    ari: np.ndarray = (in_both - by_chance) / ((in_cluster + in_class) / 2 - by_chance)
    return ari
