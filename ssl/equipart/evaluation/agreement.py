"""Agreement between clusters and labels. scikit-learn gives the same scores, but takes a second to import."""

import numpy as np
from scipy import sparse
from scipy.optimize import linear_sum_assignment
from scipy.special import entr, gammaln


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
    counts = contingency(labels, clusters).toarray()
    scores = {
        "acc": counts[linear_sum_assignment(counts, maximize=True)].sum() / len(labels),
        "nmi": normalized_mutual_information(labels, clusters),
        "ami": _adjusted_mutual_information(counts),
        "ari": adjusted_rand_index(labels, clusters),
    }
    return {name: float(np.clip(score, 0, 1)) for name, score in scores.items()}


def contingency(first: np.ndarray, second: np.ndarray) -> sparse.csr_array:
    """How many images each group of `first` [N] shares with each of `second` [N]. No row or column is empty."""
    rows, columns = (np.unique(groups, return_inverse=True)[1] for groups in (first, second))
    return sparse.csr_array((np.ones(len(rows), np.int64), (rows, columns)))


def adjusted_rand_index(first: np.ndarray, second: np.ndarray) -> float:
    """ARI (Hubert and Arabie 1985) of two partitions [N]."""
    counts = contingency(first, second)
    sizes = counts.data, counts.sum(1), counts.sum(0), counts.sum()
    both, a, b, total = (int(np.sum(each * (each - 1))) for each in sizes)  # Their products would overflow int64.
    return 1.0 if both == a == b else 2 * (both * total - a * b) / ((a + b) * total - 2 * a * b)


def normalized_mutual_information(first: np.ndarray, second: np.ndarray) -> float:
    """NMI of two partitions [N], by the mean of their entropies."""
    counts = contingency(first, second)
    if counts.nnz == counts.shape[0] == counts.shape[1]:  # The partitions are equal.
        return 1.0
    information, mean_entropy = _information_and_entropy(counts)
    return information / mean_entropy


def _information_and_entropy(counts: sparse.csr_array) -> tuple[float, float]:
    """The mutual information of a table of `counts`, and the mean entropy of its two partitions."""
    joint, *each = (float(entr(sizes / counts.sum()).sum()) for sizes in (counts.data, counts.sum(1), counts.sum(0)))
    return max(sum(each) - joint, 0.0), sum(each) / 2


def _adjusted_mutual_information(counts: np.ndarray) -> float:
    """AMI (Vinh et al. 2010) of a table `counts` [classes, clusters] with no empty row or column.

    scikit-learn's gives the same value, but holds the interpreter lock throughout. For a million images that is
    minutes, in which this rank would send no heartbeat.
    """
    if np.count_nonzero(counts) == len(counts) == counts.shape[1]:  # The partitions are equal.
        return 1.0
    if 1 in counts.shape:
        return 0.0
    information, mean_entropy = _information_and_entropy(sparse.csr_array(counts))
    by_chance = _expected_mutual_information(counts.sum(1), counts.sum(0))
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
