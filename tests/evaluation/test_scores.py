import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.preprocessing import StandardScaler

from equipart.distributed import get_rank
from equipart.evaluation import cluster_scores, knn_accuracy, linear_probe_accuracy


def blobs(rows, seed):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.arange(rows) % 3
    return torch.randn(rows, 5, generator=generator, dtype=torch.float64) + torch.eye(5)[labels], labels


def neighbours(k):
    return KNeighborsClassifier(k, metric="cosine", weights=lambda distance: np.exp((1 - distance) / 0.1))


def test_accuracy_matches_clusters_to_classes_one_to_one():
    labels = np.array([0, 0, 1, 1, 1, 1, -1])
    assert cluster_scores(np.array([7, 7, 2, 2, 2, 2, 7]), labels) == pytest.approx(
        {"acc": 1, "nmi": 1, "ami": 1, "ari": 1}
    )
    assert cluster_scores(np.array([0, 0, 1, 1, 1, 2, 0]), labels)["acc"] == pytest.approx(5 / 6)


@pytest.mark.parametrize("rows", [12, 90])
def test_knn_equals_scikit_learn_and_caps_k(rows):
    train, test = blobs(rows, 0), blobs(200, 1)
    expected = neighbours(min(20, rows)).fit(*train).score(*test)
    assert knn_accuracy(train, test, k=20) == pytest.approx(expected)


def test_leave_one_out_knn_never_counts_an_image_as_its_own_neighbour():
    features, labels = blobs(90, 0)
    expected = (neighbours(5).fit(features, labels).predict(None) == labels.numpy()).mean()
    assert knn_accuracy((features, labels), k=5) == pytest.approx(expected)


def test_the_probe_equals_scikit_learn():
    train, test = blobs(90, 0), blobs(200, 1)
    scale = StandardScaler().fit(train[0]).transform
    reference = LogisticRegression(C=1 / (1e-4 * 90), tol=1e-10).fit(scale(train[0]), train[1])
    assert linear_probe_accuracy(train, test) == pytest.approx(reference.score(scale(test[0]), test[1]))


def all_scores(train_sizes, test_sizes):
    train = tuple(part.split(train_sizes)[get_rank()] for part in blobs(90, 0))
    test = tuple(part.split(test_sizes)[get_rank()] for part in blobs(50, 1))
    return knn_accuracy(train, test), knn_accuracy(train), linear_probe_accuracy(train, test)


def test_uneven_and_empty_shards_give_the_scores_of_one_process(ranks):
    assert ranks(3).run(all_scores, [83, 0, 7], [0, 41, 9]) == [pytest.approx(all_scores([90], [50]))] * 3
