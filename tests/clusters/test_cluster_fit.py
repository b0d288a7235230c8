"""Which clusters are found: among directions, and by distance among points of few dimensions."""

import numpy as np
import pytest
import torch
from cluster_cases import assert_same_table, assigned, planted, table
from sklearn.datasets import load_digits
from sklearn.metrics import adjusted_rand_score

from equipart import Clusterer
from equipart.assign.kmeans import lloyd
from equipart.clusters import cluster, predict
from equipart.clusters.fit import fitter
from equipart.clusters.fit.fitter import is_euclidean
from equipart.errors import InputError
from equipart.evaluation import cluster_scores

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("quick")]


@pytest.fixture
def clustered(tmp_path):
    """Clusters an array, and returns the clusters and the summary."""

    def run(rows, k, **options):
        np.save(tmp_path / "rows.npy", rows)
        summary = cluster(tmp_path / "rows.npy", k, tmp_path / "out", fresh=True, **options)
        return np.array([*assigned(tmp_path / "out/clusters.csv").values()]), summary

    return run


@pytest.mark.parametrize("sizes", [[90, 9, 1], [900, 90, 10], [3, 2, 1]])
def test_well_separated_groups_keep_their_sizes(sizes, clustered):
    rows, groups = planted(sizes, noise=0.03)
    assert clustered(rows, 3)[0].tolist() == groups.tolist()


@pytest.mark.parametrize("dim", [40, 1100])
def test_neighbours_see_through_directions_of_large_irrelevant_variance(dim, clustered):
    rng, groups = np.random.default_rng(0), np.repeat([0, 1, 2], [300, 150, 50])
    rows = rng.normal(0, 0.01, (500, dim))
    rows[:, :3] += np.eye(3)[groups]
    rows[:, 3:9] += rng.normal(0, 0.62, (500, 6))
    found, summary = clustered(rows, 3)
    assert summary["method"] == "neighbours"
    assert (
        adjusted_rand_score(groups, found)
        > 0.95
        > 0.7
        > adjusted_rand_score(groups, clustered(rows, 3, method="kmeans")[0])
    )


def test_neighbours_beat_kmeans_on_the_digits_pixels():
    digits = load_digits()
    default, plain = (
        cluster_scores(Clusterer(10, 0, method=name).fit_predict(digits.data), digits.target)
        for name in ("auto", "kmeans")
    )
    assert default["acc"] > plain["acc"] + 0.02 and default["nmi"] > plain["nmi"] + 0.02


def test_diffusion_helps_on_digits_of_very_different_counts(monkeypatch):
    digits = load_digits()

    def accuracy(seed):
        counts = zip(np.random.default_rng(seed).permutation(10), np.geomspace(180, 18, 10).astype(int), strict=True)
        rows = np.concatenate([np.flatnonzero(digits.target == digit)[:count] for digit, count in counts])
        return cluster_scores(Clusterer(10, 0).fit_predict(digits.data[rows]), digits.target[rows])["acc"]

    diffused = np.mean([accuracy(seed) for seed in range(5, 10)])
    monkeypatch.setattr(fitter, "improve_clusters", lambda points, clusters, k, **_: clusters)
    assert diffused > np.mean([accuracy(seed) for seed in range(5, 10)]) + 0.03


def test_centroids_are_refined_on_rows_beyond_the_sample(clustered, monkeypatch, tmp_path):
    monkeypatch.setattr(fitter, "_SAMPLE_SIZE", 50)
    rows, groups = planted([300, 200, 100])
    assert clustered(rows, 3)[0].tolist() == groups.tolist()
    units = torch.nn.functional.normalize(torch.tensor(rows))[:300]
    scores = [float(row["score"]) for row in table(tmp_path / "out/clusters.csv")[:300]]
    np.testing.assert_allclose(scores, torch.cosine_similarity(units, units.mean(0)), atol=1e-5)


def test_a_large_k_gets_the_iterations_that_fill_its_clusters(clustered, monkeypatch):
    monkeypatch.setattr(fitter, "_MIN_TWO_LEVEL_K", 20)
    monkeypatch.setattr(fitter, "two_level_kmeans", lambda points, k, seed: points[:1].repeat(k, 1))
    monkeypatch.setattr(lloyd, "_MAX_RESEEDS", 2)
    found, _ = clustered(np.random.default_rng(0).normal(size=(300, 16)), 30)
    assert len(set(found)) == 30


@pytest.mark.parametrize("k", ["auto", "3, 11,20"])
def test_the_planted_number_is_chosen_and_gives_what_asking_for_it_gives(k, clustered):
    rows, _ = planted([11] * 11)
    found, summary = clustered(rows, k)
    assert summary["clusters"] == 11 and summary["choice"]["confidence"] != "low"
    assert found.tolist() == clustered(rows, 11)[0].tolist()


def test_noise_gets_low_confidence(clustered):
    _, summary = clustered(np.random.default_rng(0).normal(size=(600, 16)), [2, 4, 8])
    assert summary["choice"]["confidence"] == "low"
    assert [candidate["k"] for candidate in summary["choice"]["candidates"]] == [2, 4, 8]


@pytest.mark.parametrize(
    "stored",
    [
        lambda x: x.astype("f2"),
        lambda x: x.astype(">f8") * 1e30,
        lambda x: (x * 100).astype("i1"),
        lambda x: x > 0.1,
        np.asfortranarray,
    ],
    ids=["half", "big-endian and huge", "int8", "bool", "by column"],
)
def test_embeddings_of_any_type_give_the_same_clusters(stored, clustered):
    rows, groups = planted([12, 8, 4], noise=0.02)
    assert clustered(stored(rows), 3)[0].tolist() == groups.tolist()


def test_rows_without_a_direction_are_skipped(clustered, tmp_path):
    rows, groups = planted([12, 8])
    rows[3], rows[5, 0], rows[19, 1] = 0, np.nan, np.inf
    assert clustered(rows, 2)[0].tolist() == np.delete(groups, [3, 5, 19]).tolist()
    assert [row["id"] for row in table(tmp_path / "out/skipped.csv")] == ["train/3", "train/5", "train/19"]


@pytest.mark.parametrize(
    ("count", "k", "method"), [(1, 1, "auto"), (2, 2, "neighbours"), (150, 3, "auto"), (150, "2,3", "neighbours")]
)
def test_equal_rows_end_in_one_cluster(count, k, method, clustered, capsys):
    found, _ = clustered(np.ones((count, 4)), k, method=method)
    assert found.tolist() == [0] * count
    assert ("only 1 of" in capsys.readouterr().err) == (k != 1)


@pytest.mark.parametrize(
    "rows", [np.ones(5), np.ones((0, 4)), np.ones((5, 1)), np.full((5, 2), "a"), np.full((5, 2), None)]
)
def test_an_array_that_is_no_embedding_is_refused(rows, clustered):
    with pytest.raises(InputError, match="numbers"):
        clustered(rows, 2)


# Points of few dimensions

GROUPS = np.arange(150) % 5


def blobs(seed=0):
    """One lies at the origin, and three in one direction from it."""
    centres = np.array([[0, 0], [5, 5], [10, 10], [15, 15], [-5, 10]])
    return centres[GROUPS] + np.random.default_rng(seed).normal(0, 0.4, (150, 2))


def is_planted(folder):
    found = assigned(folder / "clusters.csv").values()
    return len(set(zip(GROUPS, found, strict=True))) == len(set(found)) == 5


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1e-3, 50), (1e20, 0)])
def test_points_in_a_plane_are_clustered_by_distance(scale, offset, tmp_path):
    points = blobs()
    points[0] = 0
    points[-1] = points[4]
    points = scale * points + offset
    assert cluster(points, 5, tmp_path)["metric"] == "euclidean"
    assert is_planted(tmp_path)
    assert [row["id"] for row in table(tmp_path / "duplicates.csv")] == ["train/4", "train/149"]
    predict(tmp_path, points, tmp_path / "again.csv")
    assert_same_table(tmp_path / "clusters.csv", tmp_path / "again.csv")


def test_their_number_is_found(tmp_path):
    assert cluster(blobs(), [2, 3, 5, 8], tmp_path)["clusters"] == 5


def test_the_metric_follows_the_rows_unless_it_is_given(tmp_path):
    wide = np.pad(blobs(), [(0, 0), (0, 20)])
    units = blobs() / np.linalg.norm(blobs(), axis=1, keepdims=True)
    assert not is_euclidean("auto", "auto", units) and not is_euclidean("auto", "neighbours", blobs())
    assert not is_euclidean("cosine", "auto", blobs())
    assert cluster(wide, 5, tmp_path)["metric"] == "cosine"
    cluster(wide, 5, tmp_path, metric="euclidean")
    assert is_planted(tmp_path)


def test_distance_is_refused_where_it_cannot_apply(photos, encoder, tmp_path):
    with pytest.raises(InputError, match="is for embeddings"):
        cluster(photos, 2, tmp_path / "out", encoder=encoder, metric="euclidean")
    with pytest.raises(InputError, match="compares directions"):
        cluster(blobs(), 2, tmp_path / "out", metric="euclidean", method="neighbours")
