"""How good an encoder and its clusters are: with labels, and without."""

from equipart.evaluation.agreement import cluster_scores
from equipart.evaluation.classifiers import knn_accuracy, linear_probe_accuracy

__all__ = ["cluster_scores", "knn_accuracy", "linear_probe_accuracy"]
