import numpy as np
import pytest
from cluster_cases import assert_same_table, assigned, page_data, pattern, planted, table, write_images
from PIL import Image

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
        (result, photos / "kind0/0.png", "would overwrite"),
    ]:
        with pytest.raises(InputError, match=message):
            predict(folder, photos, out)


def test_rows_that_fit_no_cluster_are_marked_and_few_others_are(tmp_path):
    rows, _ = planted([600, 400, 200], dim=200)
    foreign, _ = planted([20], dim=200, seed=1)
    cluster(rows[::2], 3, tmp_path / "out")
    predicted = predict(tmp_path / "out", np.concatenate([foreign, rows[1::2]]), tmp_path / "new.csv")
    marks = [row["is_outlier"] for row in predicted]
    assert all(marks[:20]) and 0 < np.mean(marks[20:]) < 0.03
    assert [row["is_outlier"] == "1" for row in table(tmp_path / "new.outliers.csv")] == marks
