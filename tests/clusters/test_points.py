import numpy as np
import pytest
from cluster_cases import assert_same_table, assigned, table

from equipart.clusters import cluster, predict
from equipart.errors import InputError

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
    for rows, options in [
        (wide, {}),
        (units, {}),
        (blobs(), {"metric": "cosine"}),
        (blobs(), {"method": "neighbours"}),
    ]:
        assert cluster(rows, 5, tmp_path, **options)["metric"] == "cosine"
    cluster(wide, 5, tmp_path, metric="euclidean")
    assert is_planted(tmp_path)


def test_distance_is_refused_where_it_cannot_apply(photos, encoder, tmp_path):
    with pytest.raises(InputError, match="is for embeddings"):
        cluster(photos, 2, tmp_path / "out", encoder=encoder, metric="euclidean")
    with pytest.raises(InputError, match="compares directions"):
        cluster(blobs(), 2, tmp_path / "out", metric="euclidean", method="neighbours")
