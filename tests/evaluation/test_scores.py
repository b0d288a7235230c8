import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import adjusted_mutual_info_score, adjusted_rand_score, normalized_mutual_info_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.preprocessing import StandardScaler

from equipart.distributed import get_rank
from equipart.evaluation import classifiers as knn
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


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 8)), min_size=1, max_size=40))
@example([(0, 0), (1, 1), (2, 2)])
@example([(0, 0), (0, 1), (0, 2)])
@example([(0, 0), (0, 1), (1, 2)])
@example([(0, 0)])
def test_the_scores_equal_scikit_learns(pairs):
    labels, clusters = np.array(pairs).T
    scores = cluster_scores(clusters, labels)
    theirs = {"ami": adjusted_mutual_info_score, "nmi": normalized_mutual_info_score, "ari": adjusted_rand_score}
    for name, score in theirs.items():
        assert scores[name] == pytest.approx(max(0, score(labels, clusters)), abs=1e-12)


@pytest.mark.parametrize(("num_classes", "num_clusters"), [(2, 3), (40, 150)])
def test_ami_equals_scikit_learns_where_the_tails_are_left_out(num_classes, num_clusters):
    rng = np.random.default_rng(0)
    labels = (num_classes * rng.random(20_000) ** 2).astype(int)
    clusters = np.where(rng.random(20_000) < 0.3, labels, (num_clusters * rng.random(20_000) ** 3).astype(int))
    expected = adjusted_mutual_info_score(labels, clusters)
    assert cluster_scores(clusters, labels)["ami"] == pytest.approx(expected, abs=1e-11)


@pytest.mark.slow
def test_scores_at_the_size_of_imagenet():
    rng = np.random.default_rng(0)
    scores = cluster_scores(rng.integers(3000, size=1_281_167), rng.integers(1000, size=1_281_167))
    assert scores["nmi"] > 0.15 and max(scores["ami"], scores["ari"]) < 1e-3  # All of the information is by chance.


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


@pytest.mark.parametrize("leave_one_out", [False, True])
def test_knn_in_small_blocks_equals_a_dense_vote_and_ignores_unlabelled_rows(monkeypatch, leave_one_out):
    monkeypatch.setattr(knn, "_BLOCK_VALUES", {"cpu": 60})
    monkeypatch.setattr(knn, "_QUERY_CHUNK", 13)
    generator = torch.Generator().manual_seed(0)
    features = torch.randn(300, 3, generator=generator, dtype=torch.float64)
    labels = (features + torch.randn(300, 3, generator=generator)).argmax(1)
    labels[::4] = -1
    train = features[:200], labels[:200]
    test = train if leave_one_out else (features[200:], labels[200:])

    (keys, key_labels), (queries, truth) = ((x[y >= 0], y[y >= 0]) for x, y in (train, test))
    cosines = torch.cosine_similarity(queries[:, None], keys, dim=2)
    if leave_one_out:
        cosines.fill_diagonal_(-torch.inf)
    cosines, nearest = cosines.topk(9)
    votes = (torch.eye(3)[key_labels[nearest]] * (cosines / 0.1).exp()[..., None]).sum(1)
    expected = float((votes.argmax(1) == truth).double().mean())
    assert knn_accuracy(train, None if leave_one_out else test, k=9) == pytest.approx(expected)
