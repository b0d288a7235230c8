"""Agreement between clusters and labels."""

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.special import gammaln
from scipy.stats import entropy
from sklearn import metrics


def cluster_scores(clusters: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    """Score clusters against labels.

    Args:
        clusters: Each image's cluster, [N].
        labels: Each image's class, [N]. Images labelled -1 are left out.

    Returns:
        `acc`, `nmi`, `ami` and `ari`, or nothing if no image is labelled. `acc` matches clusters to classes one to
        one, so surplus clusters count as errors. AMI and ARI below 0 mean nothing but chance, and are given as 0.
    """
    is_labelled = labels >= 0
    clusters = clusters[is_labelled]
    labels = labels[is_labelled]
    if not len(labels):
        return {}
    counts = metrics.cluster.contingency_matrix(labels, clusters)
    scores = {
        "acc": counts[linear_sum_assignment(counts, maximize=True)].sum() / len(labels),
        "nmi": metrics.normalized_mutual_info_score(labels, clusters),
        "ami": _adjusted_mutual_information(counts),
        "ari": metrics.adjusted_rand_score(labels, clusters),
    }
    return {name: float(np.clip(score, 0, 1)) for name, score in scores.items()}


def _adjusted_mutual_information(counts: np.ndarray) -> float:
    """AMI (Vinh et al. 2010) of a table `counts` [classes, clusters] with no empty row or column.

    scikit-learn's gives the same value, but holds the interpreter lock throughout. For a million images that is
    minutes, in which this rank would send no heartbeat.
    """
    if np.count_nonzero(counts) == len(counts) == counts.shape[1]:  # The partitions are equal.
        return 1.0
    if 1 in counts.shape:
        return 0.0
    class_sizes = counts.sum(1)
    cluster_sizes = counts.sum(0)
    information = metrics.mutual_info_score(None, None, contingency=counts)
    by_chance = _expected_mutual_information(class_sizes, cluster_sizes)
    mean_entropy = (entropy(class_sizes) + entropy(cluster_sizes)) / 2
    return float((information - by_chance) / (mean_entropy - by_chance))


def _expected_mutual_information(class_sizes: np.ndarray, cluster_sizes: np.ndarray) -> float:
    """The mean over all random partitions with these sizes.

    The overlap n of a class of size a and a cluster of size b is hypergeometric. Equal sizes are computed once, and
    only the overlaps near the mean: by Bernstein's inequality, the others have a probability below 1e-21.
    """
    total = int(class_sizes.sum())
    log_factorials = gammaln(np.arange(total + 1) + 1)

    def log_choose(n: np.ndarray | int, k: np.ndarray | int) -> np.ndarray:
        return log_factorials[n] - log_factorials[k] - log_factorials[n - k]

    sizes, repeats = np.unique(cluster_sizes, return_counts=True)
    expected = 0.0
    for a, a_repeats in zip(*np.unique(class_sizes, return_counts=True), strict=True):
        means = a * sizes / total
        reach = 10 * np.sqrt(means) + 40
        lowest = np.maximum(np.maximum(a + sizes - total, 1), (means - reach).astype(int))
        highest = np.minimum(np.minimum(a, sizes), (means + reach).astype(int) + 1)

        # One entry for each cluster size and each of its overlaps.
        lengths = highest - lowest + 1
        first_entries = np.cumsum(lengths) - lengths
        n = np.arange(lengths.sum()) + np.repeat(lowest - first_entries, lengths)
        b = np.repeat(sizes, lengths)
        probability = np.exp(log_choose(a, n) + log_choose(total - a, b - n) - log_choose(total, b))
        information = n / total * np.log(total * n / (a * b))
        expected += a_repeats * (np.repeat(repeats, lengths) * probability * information).sum()
    return expected
