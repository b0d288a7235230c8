"""Agreement between clusters and labels."""

import numpy as np
from scipy.optimize import linear_sum_assignment
from sklearn import metrics


def cluster_scores(clusters: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    """`acc`, `nmi`, `ami` and `ari` of clusters [rows] against labels [rows]; rows labelled -1 are left out.

    `acc` matches clusters to classes one to one, so surplus clusters count as errors. AMI and ARI below 0 mean
    nothing but chance, and are given as 0.
    """
    clusters, labels = clusters[labels >= 0], labels[labels >= 0]
    if not len(labels):
        return {}
    counts = metrics.cluster.contingency_matrix(labels, clusters)
    scores = {
        "acc": counts[linear_sum_assignment(counts, maximize=True)].sum() / len(labels),
        "nmi": metrics.normalized_mutual_info_score(labels, clusters),
        "ami": metrics.adjusted_mutual_info_score(labels, clusters),
        "ari": metrics.adjusted_rand_score(labels, clusters),
    }
    return {name: float(np.clip(score, 0, 1)) for name, score in scores.items()}
