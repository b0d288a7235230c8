import numpy as np
import pytest
from cluster_cases import assigned, planted, table
from sklearn.datasets import load_digits

from equipart.cli import clusters as cli
from equipart.clusters import ClusterModel, cluster, predict
from equipart.clusters.fit import fitter

pytestmark = pytest.mark.usefixtures("quick")


def clusters_in(folder):
    return np.array([*assigned(folder / "clusters.csv").values()])


def names_in(folder):
    return {int(row["cluster"]): row["name"] for row in table(folder / "names.csv")}


def test_overlapping_clusters_stay_when_a_few_rows_go_and_others_come(tmp_path):
    rows = load_digits().data[:900]
    cluster(rows[:850], 14, tmp_path)
    before = clusters_in(tmp_path)
    cluster(rows[20:], 14, tmp_path)
    assert np.mean(clusters_in(tmp_path)[:830] == before[20:]) > 0.97


@pytest.mark.parametrize("dim", [2, 32])
def test_numbers_and_names_last_until_a_fresh_start(dim, tmp_path):
    rows, groups = planted([30, 20, 10], dim, noise=0.01)
    cluster(rows, 3, tmp_path)
    (tmp_path / "names.csv").write_text("cluster,name\n0,first\n1,second\n2,third\n")
    np.save(tmp_path / "fewer.npy", rows[25:])  # Every id now means another row.
    cluster(tmp_path / "fewer.npy", 3, tmp_path)
    assert clusters_in(tmp_path).tolist() == groups[25:].tolist()
    assert names_in(tmp_path) == {0: "first", 1: "second", 2: "third"}

    cli.cluster(str(tmp_path / "fewer.npy"), k="3", out=tmp_path, fresh=True)
    assert clusters_in(tmp_path).tolist() == [2] * 5 + [0] * 20 + [1] * 10
    assert names_in(tmp_path) == {2: "first", 0: "second", 1: "third"}


@pytest.mark.parametrize("name", ["summary.json", "model.safetensors"])
def test_numbers_outlast_a_damaged_summary_and_a_damaged_model_is_named(name, tmp_path, capsys):
    rows, groups = planted([30, 20, 10], noise=0.01)
    cluster(rows, 3, tmp_path, seed=1)
    (tmp_path / name).write_bytes(b"")
    cluster(rows[25:], 3, tmp_path, seed=1)
    is_kept = clusters_in(tmp_path).tolist() == groups[25:].tolist()
    is_announced = "model.safetensors is missing or damaged" in capsys.readouterr().err
    assert (is_kept, is_announced) == (name == "summary.json", name == "model.safetensors")


def test_the_centroids_follow_new_rows(tmp_path):
    rows, _ = planted([40, 20], noise=0.1)
    cluster(rows[10:], 2, tmp_path)
    cluster(rows, 2, tmp_path)
    mean = (rows[:40] / np.linalg.norm(rows[:40], axis=1, keepdims=True)).mean(0)
    np.testing.assert_allclose(ClusterModel.load(tmp_path).centroids[0], mean / np.linalg.norm(mean), atol=1e-5)


def test_the_same_command_gives_the_same_table_although_kmeans_was_cut_short(tmp_path, monkeypatch):
    monkeypatch.setattr(fitter, "_ITERS", 1)
    monkeypatch.setattr(fitter, "_FINAL_ITERS", 1)
    rows = np.random.default_rng(0).normal(size=(200, 16))
    cluster(rows, 5, tmp_path, method="kmeans")
    first = table(tmp_path / "clusters.csv")
    cluster(rows, 5, tmp_path, method="kmeans")
    assert table(tmp_path / "clusters.csv") == first


def test_another_k_keeps_the_numbers_that_it_can(tmp_path, capsys):
    rows, groups = planted([12, 8, 6, 5], noise=0.02)
    cluster(rows[:26], 3, tmp_path)
    cluster(rows[6:], 4, tmp_path)
    assert "fitting anew, as K has changed" in capsys.readouterr().out
    assert clusters_in(tmp_path).tolist() == groups[6:].tolist()


def test_the_name_of_a_cluster_whose_rows_are_all_gone_is_not_passed_on(tmp_path, capsys):
    rows, _ = planted([30, 20, 10], noise=0.02)
    cluster(rows, 3, tmp_path)
    (tmp_path / "names.csv").write_text("cluster,name\n0,good\n1,good\n2,junk\n")
    cluster(rows[:50], 3, tmp_path)
    assert set(names_in(tmp_path).values()) == {"good"}
    assert "no cluster is now mostly 'junk'" in capsys.readouterr().err


def test_unrelated_rows_are_fitted_anew(tmp_path, capsys):
    cluster(planted([30, 20, 10], seed=0)[0], 3, tmp_path)
    rows, groups = planted([50, 5, 5], seed=1)
    cluster(rows, 3, tmp_path)
    assert "unlike what they were fitted to" in capsys.readouterr().out
    assert len(set(zip(groups, clusters_in(tmp_path), strict=True))) == len(set(clusters_in(tmp_path))) == 3


def test_two_levels_find_unequal_groups(tmp_path, monkeypatch):
    monkeypatch.setattr(fitter, "_MIN_TWO_LEVEL_K", 10)
    rows, groups = planted(np.arange(5, 45), noise=0.02)
    cluster(rows, 80, tmp_path, method="kmeans")
    found = clusters_in(tmp_path)
    assert len(set(found)) == 80
    assert len(set(zip(groups, found, strict=True))) <= 82  # Hardly any cluster has two groups.


def small_limits(*arguments, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fitter, "_MIN_TWO_LEVEL_K", 10)
        patch.setattr(fitter, "_SAMPLE_SIZE", 100)
        return cluster(*arguments, device="cpu", **options)


@pytest.mark.slow
@pytest.mark.parametrize(("k", "dim"), [(4, 32), (12, 32), (4, 3)], ids=["flat", "two levels", "points"])
def test_three_ranks_fit_refit_and_predict_as_one(k, dim, ranks, tmp_path):
    rows, _ = planted([80, 60, 40, 21], dim, noise=0.2)
    rows[7] = np.nan
    for part in (rows[:190], rows):
        small_limits(part, k, tmp_path / "one")
        ranks(3).run(small_limits, part, k, tmp_path / "three")
        assert assigned(tmp_path / "three/clusters.csv") == assigned(tmp_path / "one/clusters.csv")
        assert [row["id"] for row in table(tmp_path / "three/skipped.csv")] == ["train/7"]
    for found in ranks(3).run(predict, tmp_path / "one", rows[:2], device="cpu"):
        assert [row["cluster"] for row in found] == clusters_in(tmp_path / "one")[:2].tolist()
