import numpy as np
import pytest
from cluster_cases import assert_same_table, assigned, page_data, pattern, planted, table, write_images
from PIL import Image

from commands import equipart
from equipart.clusters import ClusterModel, cluster, export, predict
from equipart.errors import InputError
from small_runs import small_run

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def result(encoder, tmp_path_factory):
    """For images like `photos`. No test changes it."""
    base = tmp_path_factory.mktemp("result")
    cluster(write_images(base / "photos", [15, 10, 5]), 3, base / "out", encoder=encoder, method="neighbours")
    return base / "out"


@pytest.mark.parametrize("batch_size", [1, 7, None])
def test_the_same_images_get_the_same_clusters_in_any_batch(batch_size, photos, result, tmp_path):
    predict(result, photos, tmp_path / "again.csv", batch_size=batch_size)
    assert_same_table(result / "clusters.csv", tmp_path / "again.csv")


def test_new_images_of_one_kind_are_not_spread_over_the_clusters(result, tmp_path):
    new = write_images(tmp_path / "new", [0, 9], first=500)
    (new / "bad.png").touch()
    predict(result, new, tmp_path / "deep/new.csv")
    assert [*assigned(tmp_path / "deep/new.csv").values()] == [1] * 9
    assert table(tmp_path / "deep/new.skipped.csv") == [{"id": "bad.png", "reason": "empty file"}]
    predict(result, new / "kind1/500.png", tmp_path / "deep/new.csv")
    assert assigned(tmp_path / "deep/new.csv") == {"500.png": 1}
    assert table(tmp_path / "deep/new.skipped.csv") == []


def test_clusters_of_fewer_rows_than_dimensions_hold_for_new_rows(tmp_path):
    rows, groups = planted([100, 80, 60], dim=384, noise=0.03)
    cluster(rows[::2], 3, tmp_path / "out", method="neighbours")
    predict(tmp_path / "out", rows[1::2], tmp_path / "new.csv")
    assert [*assigned(tmp_path / "new.csv").values()] == groups[1::2].tolist()


def test_three_ranks_predict_as_one(photos, result, ranks, tmp_path):
    ranks(3).run(predict, result, photos, tmp_path / "three.csv", batch_size=7, device="cpu")
    assert_same_table(result / "clusters.csv", tmp_path / "three.csv")


def test_a_run_reads_new_files_as_it_read_its_own_and_serves_every_command(tmp_path):
    deep, run = tmp_path / "deep", tmp_path / "run"
    deep.mkdir()
    for number in range(28):
        Image.fromarray(pattern(number % 4, number)[..., 0].astype(np.uint16) * 16).save(deep / f"{number}.png")
    small_run(deep, run, "data.value_range=[0,4095]", "clusters=4", "train.epochs=2", kind="folder")
    predict(run, deep, tmp_path / "again.csv")
    assert_same_table(run / "clusters.csv", tmp_path / "again.csv")
    predict(run, deep, tmp_path / "dark.csv", value_range=[0, 65535])
    assert table(tmp_path / "dark.csv") != table(tmp_path / "again.csv")

    assert sum(entry["size"] for entry in page_data(run)["clusters"]) == 28
    assert len(list(export(run, format="folders").glob("*/*.png"))) == 28
    for head in (True, False):
        cluster(deep, 2, tmp_path / "out", encoder=run, head=head)
        model = ClusterModel.load(tmp_path / "out")
        assert (model.head is not None, model.reading["value_range"]) == (head, [0, 4095])
    with pytest.raises(InputError, match="holds a training run"):
        cluster(deep, 2, run, encoder=run)


def test_embeddings_are_predicted_from_embeddings(photos, tmp_path):
    rows, groups = planted([20, 10])
    for name, part in {"old": rows[::2], "new": rows[1::2], "narrow": rows[:, :5]}.items():
        np.save(tmp_path / f"{name}.npy", part)
    cluster(tmp_path / "old.npy", 2, tmp_path / "out")
    predict(tmp_path / "out", tmp_path / "new.npy", tmp_path / "new.csv")
    assert [*assigned(tmp_path / "new.csv").values()] == groups[1::2].tolist()
    for source, message in [(tmp_path / "narrow.npy", "has 5 dimensions, and .* takes 32"), (photos, "embeddings too")]:
        with pytest.raises(InputError, match=message):
            predict(tmp_path / "out", source, tmp_path / "new.csv")


def test_wrong_paths_are_refused(photos, result, tmp_path):
    for folder, out, message in [
        (tmp_path / "missing", tmp_path / "a.csv", "does not exist"),
        (photos, tmp_path / "a.csv", "not a finished run"),
        (result, tmp_path, "is a folder"),
        (result, result / "clusters.csv", "would overwrite"),
        (result, result / "labels.csv", "would overwrite"),
        (result, photos / "kind0/0.png", "would overwrite"),
    ]:
        with pytest.raises(InputError, match=message):
            predict(folder, photos, out)
    for report, message in [
        (tmp_path, "is a folder"),
        (result / "report.html", "would overwrite"),
        (photos / "kind0/0.png", "would overwrite"),
        (tmp_path / "new.named.csv", "such as new.html"),
        (tmp_path / "both.html", "a file of its own"),
    ]:
        with pytest.raises(InputError, match=f"--report .*{message}"):
            predict(result, photos, tmp_path / "both.html", report=report)


def test_rows_that_fit_no_cluster_are_marked_and_few_others_are(tmp_path):
    rows, _ = planted([600, 400, 200], dim=200)
    foreign, _ = planted([20], dim=200, seed=1)
    cluster(rows[::2], 3, tmp_path / "out")
    predicted = predict(tmp_path / "out", np.concatenate([foreign, rows[1::2]]), tmp_path / "new.csv")
    marks = [row["is_outlier"] for row in predicted]
    assert all(marks[:20]) and 0 < np.mean(marks[20:]) < 0.03
    assert [row["is_outlier"] == "1" for row in table(tmp_path / "new.outliers.csv")] == marks


def test_a_small_step_from_a_tight_kind_is_marked_beside_a_varied_kind(tmp_path):
    tight, varied = (planted([600], dim=64, noise=noise, seed=seed)[0] for seed, noise in enumerate([0.03, 0.07]))
    cluster(np.concatenate([tight, varied]), 2, tmp_path, method="kmeans")
    blurred = planted([20], dim=64, noise=0.085)[0]
    rows = predict(tmp_path, np.concatenate([blurred, planted([620], dim=64, noise=0.07, seed=1)[0][600:]]))
    assert np.mean([row["is_outlier"] for row in rows[:20]]) > 0.7
    assert sum(row["is_outlier"] for row in rows[20:]) <= 2


@pytest.fixture(scope="module")
def kinds(tmp_path_factory):
    """A named result for four kinds, one of them rare; more rows of each; and 30 of a kind that lies close to one."""
    out = tmp_path_factory.mktemp("kinds")
    rows, groups = planted([800, 800, 800, 320], dim=64, noise=0.1)
    is_fitted = np.arange(len(rows)) % np.where(groups == 3, 16, 2) == 0
    cluster(rows[is_fitted], 4, out, method="kmeans")
    (out / "names.csv").write_text("cluster,name\n0,a\n1,b\n2,c\n3,d\n")
    known = [rows[~is_fitted & (groups == group)] for group in range(4)]
    close = rows[groups == 0].mean(0) + 0.6 * planted([30], dim=64, noise=0.13, seed=1)[0]
    return out, known, close


def test_a_group_that_single_scores_miss_is_listed_and_gets_no_name(kinds, ranks, tmp_path, capsys):
    out, known, close = kinds
    batch = np.concatenate([close, *(rows[:100] for rows in known[:3])])
    rows = predict(out, batch, tmp_path / "new.csv")
    listed = [row["id"] for row in rows if row["new_kind"]]
    assert sum(row["is_outlier"] for row in rows[:30]) < 15
    assert sum(row["new_kind"] == 1 for row in rows[:30]) >= 25
    assert sum(bool(row["new_kind"]) for row in rows[30:]) <= 3
    assert table(tmp_path / "new.kinds.csv") == [{"id": name, "group": "1"} for name in listed]
    assert f"{len(listed)} of them form a new kind: {tmp_path / 'new.kinds.csv'}" in capsys.readouterr().out
    assert all((row["name"] is None) == bool(row["is_outlier"] or row["new_kind"]) for row in rows)
    assert [row["name"] or None for row in table(tmp_path / "new.named.csv")] == [row["name"] for row in rows]

    ranks(3).run(predict, out, batch, tmp_path / "three.csv", device="cpu")
    assert table(tmp_path / "three.kinds.csv") == table(tmp_path / "new.kinds.csv")
    predict(out, batch[30:], tmp_path / "new.csv")
    assert table(tmp_path / "new.kinds.csv") == []


def test_other_proportions_and_bursts_of_known_kinds_are_no_new_kind(kinds):
    out, known, _ = kinds
    mixed = np.concatenate([rows[:100] for rows in known[:3]])
    burst = mixed[0] + np.random.default_rng(0).normal(0, 0.01, (40, 64))
    for batch in (known[0], known[3], *(np.concatenate([mixed, more]) for more in (known[3][:60], burst)), mixed[:1]):
        assert not any(row["new_kind"] for row in predict(out, batch))


def test_new_kinds_are_told_apart_among_more_points_than_are_tested(tmp_path):
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(4), [1500, 1500, 400, 600])
    points = 1000 + 20 * np.eye(4)[groups] + rng.normal(size=(len(groups), 4))
    cluster(points[:3000:10], 2, tmp_path)
    found = np.array([row["new_kind"] or 0 for row in predict(tmp_path, points)])
    assert not found[:3000].any()
    assert (found[groups == 3] == 1).mean() > 0.95 and (found[groups == 2] == 2).mean() > 0.95


def test_a_report_needs_no_table_and_keeps_a_page_that_is_not_ours(result, tmp_path):
    new = write_images(tmp_path / "new", [5, 5, 0, 20], first=500)
    page = tmp_path / "pages/report.html"
    page.parent.mkdir()
    page.write_text("mine")
    assert equipart("predict", str(result), str(new), "--report", str(page))[0].status == 0
    assert (page.parent / "report.kept-1.html").read_text() == "mine"
    rows = predict(result, new, report=page)
    assert len(list(page.parent.glob("*.*ml"))) == 2 and not list(tmp_path.rglob("*.csv"))
    data = page_data(page.parent)
    assert [kind["size"] for kind in data["newKinds"]] == [20]
    assert sum(each["size"] for each in data["clusters"]) == sum(not row["is_outlier"] for row in rows[:10])
    assert equipart("predict", str(result), str(new))[0].status != 0
