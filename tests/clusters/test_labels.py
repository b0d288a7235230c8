"""`labels.csv` and corrections in `clusters.csv`: what the user knows goes into the next fit, and is never lost."""

import csv
import shutil
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
import torch
from cluster_cases import assigned, contents, planted, table, write_images

from commands import equipart
from equipart.clusters import ClusterModel, cluster, export, predict
from equipart.clusters.embed import StoredFeatures
from equipart.clusters.fit import seeded
from equipart.clusters.folder.history import HISTORY_FILE
from equipart.clusters.folder.tables import read_labels, read_names
from equipart.clusters.inputs import open_inputs, resolve_source
from equipart.clusters.result import assign
from equipart.clusters.suggestions import suggest_labels
from equipart.errors import InputError

pytestmark = pytest.mark.usefixtures("quick")


def write_rows(path, titles, rows, **options):
    path.parent.mkdir(exist_ok=True)
    with path.open("w", newline="", encoding=options.pop("encoding", "utf-8")) as file:
        csv.writer(file, **options).writerows([titles, *rows])


def label(out, labels):
    rows = [(f"train/{key}" if isinstance(key, int) else key, name) for key, name in labels.items()]
    write_rows(out / "labels.csv", ["id", "name"], rows)


def name(out, names):
    write_rows(out / "names.csv", ["cluster", "name"], names.items())


def correct(out, moves, decimals=2):
    """As a spreadsheet saves it: sorted, with semicolons and decimal commas."""
    rows = [
        (row["id"], moves.get(row["id"], row["cluster"]), f"{float(row['score']):.{decimals}f}".replace(".", ","))
        for row in table(out / "clusters.csv")
    ]
    write_rows(
        out / "clusters.csv", ["id", "cluster", "score"], sorted(rows)[::-1], delimiter=";", encoding="utf-8-sig"
    )


def found(out):
    return np.array(list(assigned(out / "clusters.csv").values()))


def names_of(out):
    names = read_names(out)
    return np.array([names.get(number, "") for number in found(out)])


def crossed(dim=32):
    """Four groups of 60. The larger gap parts 0 and 1 from 2 and 3, and the user wants 0 and 2 apart from 1 and 3."""
    groups = np.repeat(np.arange(4), 60)
    rows = np.random.default_rng(0).normal(0, 0.04, (240, dim))
    rows[:, :3] += np.stack([np.ones(240), groups // 2 - 0.5, 0.5 * (groups % 2 - 0.5)], axis=1)
    return rows.astype(np.float32), groups


ACROSS = {0: "even", 120: "even", 60: "odd", 180: "odd"}


@pytest.mark.parametrize(("dim", "method"), [(32, "neighbours"), (32, "auto"), (32, "kmeans"), (3, "auto")])
def test_the_rest_follow_a_few_labels_and_return_without_them(dim, method, tmp_path):
    rows, groups = crossed(dim)
    cluster(rows, 2, tmp_path, method=method)
    before = found(tmp_path)
    assert (before == before[0]).tolist() == (groups < 2).tolist()

    label(tmp_path, ACROSS)
    assert cluster(rows, 2, tmp_path, method=method)["labelled"] == 4
    wanted = np.array(["even", "odd"])[groups % 2]
    assert (names_of(tmp_path) == wanted).mean() > 0.97
    assert [row["cluster"] for row in predict(tmp_path, rows)] == found(tmp_path).tolist()

    files = contents(tmp_path)
    cluster(rows, 2, tmp_path, method=method)
    assert all((tmp_path / path).read_bytes() == files[path] for path in files if path.suffix == ".csv")

    (tmp_path / "labels.csv").unlink()
    cluster(rows, 2, tmp_path, method=method)
    assert (found(tmp_path) == found(tmp_path)[0]).tolist() == (groups < 2).tolist()
    assert not read_names(tmp_path)


@pytest.mark.parametrize("k", [5, 9], ids=["all take part", "only the near ones"])
def test_kinds_without_labels_keep_their_clusters(k, tmp_path, monkeypatch):
    monkeypatch.setattr(seeded, "MAX_GRAPH_K", 5)
    rows, groups = crossed()
    others, kinds = planted([40] * (k - 2), noise=0.03, seed=1)
    cluster(np.vstack([rows, others]), k, tmp_path, method="neighbours")
    before = found(tmp_path)
    label(tmp_path, ACROSS)
    cluster(np.vstack([rows, others]), k, tmp_path, method="neighbours")
    names, after = names_of(tmp_path), found(tmp_path)
    assert (names[:240] == np.array(["even", "odd"])[groups % 2]).mean() > 0.97
    assert set(names[240:]) == {""}
    assert after[240:].tolist() == before[240:].tolist()
    assert len(set(zip(kinds, after[240:], strict=True))) == len(set(after[240:])) == k - 2


@pytest.mark.parametrize("has_history", [True, False], ids=["today's folder", "format 1"])
def test_a_correction_lasts_and_moves_no_other_image(has_history, photos, out, tmp_path, capsys):
    if not has_history:
        (out / HISTORY_FILE).unlink()
    before = assigned(out / "clusters.csv")
    target = before["kind1/0.png"]
    wanted = before | {"kind0/3.png": target}
    correct(out, {"kind0/3.png": target}, decimals=2 if has_history else 6)
    predict(out, photos)
    assert "clusters.csv has changes that the model lacks" in capsys.readouterr().err

    for _ in range(2):
        cluster(photos, 3, out)
        assert assigned(out / "clusters.csv") == wanted
        assert read_labels(out) == {"kind0/3.png": f"cluster {target}"}
    assert not read_names(out)
    assert {row["id"]: row["cluster"] for row in predict(out, photos)} == wanted
    assert "lacks" not in capsys.readouterr().err

    write_images(photos, [5, 5, 5], first=100)
    name(out, {target: "second"})
    cluster(photos, 3, out, fresh=True)
    after = assigned(out / "clusters.csv")
    assert after["kind0/3.png"] == after["kind1/100.png"] != after["kind0/100.png"]
    assert read_labels(out) == {"kind0/3.png": "second"}


def test_exports_hold_a_label_that_the_centroids_miss(photos, out, tmp_path):
    label(out, {"kind0/0.png": "first", "kind0/1.png": "first", "kind0/3.png": "second"})
    name(out, {assigned(out / "clusters.csv")["kind1/0.png"]: "second"})
    cluster(photos, 3, out)
    folders = export(out, format="folders", out=tmp_path / "sorted")
    assert {path.resolve().relative_to(photos).as_posix() for path in (folders / "second").iterdir()} == {
        "kind0/3.png",
        *(f"kind1/{number}.png" for number in range(10)),
    }

    model = ClusterModel.load(out)
    assert model.pins is not None
    images = open_inputs(photos, {}).images["train"]
    pixels = torch.from_numpy(np.stack([images.read(index) for index in range(len(images))])).permute(0, 3, 1, 2) / 255
    mean, std = (
        torch.tensor(each)[:, None, None]
        for each in (model.encoder.preprocessing.mean, model.encoder.preprocessing.std)
    )
    session = onnxruntime.InferenceSession(export(out, format="onnx") / "model.onnx")
    clusters, scores = session.run(["cluster", "score"], {"images": ((pixels - mean) / std).numpy()})
    assert clusters.tolist() == found(out).tolist()
    np.testing.assert_allclose(scores, [float(row["score"]) for row in table(out / "clusters.csv")], atol=1e-4)


def test_a_correction_outlasts_another_way_of_embedding(photos, out):
    target = assigned(out / "clusters.csv")["kind2/0.png"]
    correct(out, {"kind0/3.png": target})
    cluster(photos, 3, out, precision="bf16")
    after = assigned(out / "clusters.csv")
    assert after["kind0/3.png"] == after["kind2/0.png"] != after["kind0/0.png"]


def test_an_older_table_holds_no_corrections(tmp_path, capsys):
    rows, _ = crossed()
    cluster(rows, 4, tmp_path, method="kmeans")
    correct(tmp_path, {})
    older = (tmp_path / "clusters.csv").read_bytes()
    (tmp_path / "clusters.csv").unlink()
    cluster(rows, 2, tmp_path, method="kmeans")
    before = found(tmp_path)
    (tmp_path / "clusters.csv").write_bytes(older)
    cluster(rows, 2, tmp_path, method="kmeans")
    assert "the score of another fit" in capsys.readouterr().err
    assert found(tmp_path).tolist() == before.tolist()
    assert not read_labels(tmp_path)
    assert (tmp_path / "clusters.kept-1.csv").read_bytes() == older


@pytest.mark.parametrize("labels_too", [False, True], ids=["in names.csv", "in the report"])
@pytest.mark.parametrize("new", [("b", "a"), ("both", "both")], ids=["swapped", "merged"])
def test_labels_follow_a_renamed_cluster_and_nothing_moves(new, labels_too, photos, out):
    ids = ["kind0/0.png", "kind1/0.png"]
    label(out, dict(zip(ids, "ab", strict=True)))
    cluster(photos, 3, out)
    before = assigned(out / "clusters.csv")
    names = {before[each]: text for each, text in zip(ids, new, strict=True)}
    name(out, names)
    if labels_too:
        label(out, dict(zip(ids, new, strict=True)))
    for added in (0, 3):
        write_images(photos, [added] * 3, first=100)
        cluster(photos, 3, out)
        assert before.items() <= assigned(out / "clusters.csv").items()
        assert read_names(out) == names
        assert read_labels(out) == dict(zip(ids, new, strict=True))


def test_a_label_follows_its_picture_and_waits_for_one_that_is_away(photos, out, tmp_path, capsys):
    label(out, {"kind0/0.png": "first", "kind1/0.png": "second", "kind2/0.png": "third"})
    cluster(photos, 3, out)
    (photos / "kind0/0.png").rename(photos / "kind0/=new.png")
    (photos / "kind1/1.png").rename(photos / "kind0/0.png")
    shutil.move(photos / "kind2/0.png", tmp_path)
    cluster(photos, 3, out)
    assert read_labels(out) == {"kind0/=new.png": "first", "kind1/0.png": "second", "kind2/0.png": "third"}
    assert "have no usable image, such as kind2/0.png" in capsys.readouterr().err
    assert read_names(out)[assigned(out / "clusters.csv")["kind0/0.png"]] == "second"


@pytest.fixture
def blobs(tmp_path):
    """Four kinds, which begin at the rows 0, 40, 70 and 90. The first two are labelled `a` and `b`."""
    rows, _ = planted([40, 30, 20, 15])
    label(tmp_path, {39: "a", 40: "b"})
    cluster(rows, 4, tmp_path)
    return rows


def test_a_name_from_one_label_stays_when_an_image_is_moved_to_it(blobs, tmp_path):
    correct(tmp_path, {"train/75": 0})
    for seed in (0, 1):
        cluster(blobs, 4, tmp_path, seed=seed)
        assert names_of(tmp_path).tolist() == ["a"] * 40 + ["b"] * 30 + [""] * 5 + ["a"] + [""] * 29


def test_labelled_clusters_stay_merged_and_can_be_parted_again(blobs, tmp_path):
    for names, seed in (("aa", 0), ("aa", 1), ("ab", 1), ("ab", 2)):
        name(tmp_path, dict(enumerate(names)))
        cluster(blobs, 4, tmp_path, seed=seed)
        assert found(tmp_path).tolist() == [0] * 40 + [1] * 30 + [2] * 20 + [3] * 15
        assert read_labels(tmp_path) == {"train/39": names[0], "train/40": names[1]}


def test_a_moved_image_stays_where_it_is_while_two_clusters_are_merged(blobs, tmp_path):
    correct(tmp_path, {"train/0": 1})
    for names, seed in (("ab", 0), ("cc", 0), ("cc", 1), ("ab", 1)):
        name(tmp_path, dict(enumerate(names)))
        cluster(blobs, 4, tmp_path, seed=seed)
        assert (found(tmp_path)[0], read_labels(tmp_path)["train/0"]) == (1, names[1])


def test_a_new_label_takes_the_nearer_of_two_merged_clusters(blobs, tmp_path):
    name(tmp_path, {0: "a", 1: "a"})
    label(tmp_path, {39: "a", 40: "b", 105: "a", 106: "a"})
    cluster(np.vstack([blobs, 1.01 * blobs[[41, 0]]]), 4, tmp_path)
    assert found(tmp_path)[105:].tolist() == [1, 0]


def test_a_label_names_the_cluster_that_an_image_was_moved_to(blobs, tmp_path):
    label(tmp_path, {39: "a", 40: "b", 70: "c", 90: "d", 0: "cluster 2"})
    cluster(blobs, 4, tmp_path)
    assert names_of(tmp_path).tolist() == ["c"] + ["a"] * 39 + ["b"] * 30 + ["c"] * 20 + ["d"] * 15
    assert read_labels(tmp_path)["train/0"] == "c"


def test_a_new_kind_gets_no_name_from_labels_unless_one_of_it_has_that(tmp_path):
    rows, _ = planted([40, 30, 20])
    label(tmp_path, {0: "a", 40: "b"})
    cluster(rows[:70], 2, tmp_path)
    with pytest.raises(InputError, match=r"added images of a new kind, such as train/[78]\d, would be named"):
        cluster(rows, 2, tmp_path)
    assert len(found(tmp_path)) == 70

    wider = shutil.copytree(tmp_path, tmp_path / "wider")
    cluster(rows, 3, wider)
    assert names_of(wider).tolist() == ["a"] * 40 + ["b"] * 30 + [""] * 20
    label(tmp_path, {0: "a", 40: "b", 70: "b"})
    cluster(rows, 2, tmp_path)
    assert names_of(tmp_path).tolist() == ["a"] * 40 + ["b"] * 50


def test_a_row_that_is_added_with_the_old_name_is_renamed_too(blobs, tmp_path):
    name(tmp_path, {0: "apple", 1: "b"})
    label(tmp_path, {39: "a", 40: "b", 2: "a"})
    cluster(blobs, 4, tmp_path)
    assert names_of(tmp_path).tolist() == ["apple"] * 40 + ["b"] * 30 + [""] * 35


def test_a_new_name_within_a_named_kind_does_not_go_to_another(blobs, tmp_path):
    label(tmp_path, {39: "a", 40: "b", 0: "z", 1: "z"})
    cluster(blobs, 4, tmp_path)
    assert set(names_of(tmp_path)[:40]) == {"a", "z"}
    assert (names_of(tmp_path)[70:] == "").mean() > 0.9  # One centroid now serves two kinds.


def test_a_typed_name_can_be_erased_after_a_correction(blobs, tmp_path):
    name(tmp_path, {0: "a", 1: "b", 2: "c"})
    correct(tmp_path, {"train/0": 2})
    cluster(blobs, 4, tmp_path)
    name(tmp_path, {0: "a", 1: "b"})
    cluster(blobs, 4, tmp_path, seed=1)
    assert read_names(tmp_path) == {0: "a", 1: "b"}
    assert (found(tmp_path)[0], read_labels(tmp_path)["train/0"]) == (2, "cluster 2")


def test_the_label_of_a_deleted_row_does_not_pass_to_the_next(blobs, tmp_path, capsys):
    cluster(np.delete(blobs, 39, 0), 4, tmp_path)
    assert read_labels(tmp_path) == {"train/39": "b"}
    assert "meant other images in the last result" in capsys.readouterr().err


def test_a_correction_among_dense_points_takes_no_neighbour_along(tmp_path):
    points = np.random.default_rng(0).normal(0, 0.1, (900, 2)) + np.repeat(10 * np.eye(3, 2), 300, axis=0)
    cluster(points, 3, tmp_path)
    wanted = found(tmp_path)
    wanted[0] = wanted[-1]
    correct(tmp_path, {"train/0": wanted[0]})
    cluster(points, 3, tmp_path)
    assert found(tmp_path).tolist() == wanted.tolist()


def test_ids_as_people_type_them_in_a_new_folder(photos, encoder, tmp_path):
    out = tmp_path / "new"
    rows = [(" =x ", "kind0\\1.png", "sure"), ("Blüte", str(photos / "kind1/1.png"), ""), ("3", " ./kind2/1.png", "")]
    write_rows(
        out / "labels.csv", ["Name", "ID", "note"], [*rows, ("", "kind0/2.png", "")], encoding="utf-16", delimiter="\t"
    )
    typed = (out / "labels.csv").read_bytes()
    summary = cluster(photos, "auto", out, encoder=encoder)
    assert names_of(out).tolist() == ["=x"] * 15 + ["Blüte"] * 10 + ["3"] * 5
    assert min(each["k"] for each in summary["choice"]["candidates"]) == 3
    assert (out / "labels.kept-1.csv").read_bytes() == typed


def test_scores_leave_out_the_labelled_images(photos, out):
    """These two are where the user wants them, and would count as errors."""
    label(out, {"kind0/0.png": "a", "kind0/1.png": "a", "kind1/0.png": "a"})
    assert cluster(photos, 3, out)["acc"] == 1
    assert assigned(out / "clusters.csv")["kind1/0.png"] == assigned(out / "clusters.csv")["kind0/0.png"]


def test_a_source_that_is_called_labels_csv_is_only_a_source(photos, encoder):
    write_rows(photos / "labels.csv", ["path", "label"], [(f"kind{n % 2}/{n}.png", n % 2) for n in range(10)])
    for _ in range(2):
        assert cluster(photos / "labels.csv", 2, photos, encoder=encoder)["acc"] == 1


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([(f"kind0/{n}.png", "abcd"[n]) for n in range(4)], "--k 3 is too few for the 4 names"),
        ([("kind0/0.png", "a"), ("kind0/0.png", "b")], "names kind0/0.png twice"),
        ([("kind0/0.png", "a"), ("./kind0/0.png", "b")], "names kind0/0.png twice"),
        ([("0.png", "a")], "none of the ids .* such as 0.png; ids look like kind0/0.png"),
        ([("", "a")], "to no id"),
        ([("kind0/0.png", "a"), ("kind0/copy.png", "b")], "are the same to the encoder"),
        ([("kind0/5.png", "a")], "clusters.csv moves it"),
        ([("kind0/0.png", "Forest"), ("kind0/1.png", "forest.")], "nearly one name"),
        ([("kind0/0.png", "Cluster 3")], "kind0/0.png is moved to cluster 3, and --k 3 has none"),
    ],
)
def test_labels_that_cannot_hold_are_refused_and_nothing_changes(labels, message, photos, out):
    shutil.copy(photos / "kind0/0.png", photos / "kind0/copy.png")
    write_rows(out / "labels.csv", ["id", "name"], labels)
    if "moves" in message:
        correct(out, {"kind0/5.png": 2})
    before = {path: path.read_bytes() for path in out.glob("*.*") if path.is_file()}
    with pytest.raises(InputError, match=message):
        cluster(photos, 3, out)
    assert before == {path: path.read_bytes() for path in before}


def test_suggestions_go_to_every_kind_that_has_no_label(tmp_path):
    rows, groups = planted([200, 50, 20, 20], noise=0.02)
    cluster(rows, 2, tmp_path)
    inputs = open_inputs(resolve_source(rows), {})
    result = assign(ClusterModel.load(tmp_path), inputs, StoredFeatures.from_matrix(rows).chunks(torch.device("cpu")))
    assert sorted(groups[suggest_labels(result, 4)]) == [0, 1, 2, 3]
    labelled = replace(result, labels={"train/0": "a", "train/200": "b"})
    assert sorted(groups[suggest_labels(labelled, 2)]) == [2, 3]


@pytest.mark.slow
def test_three_ranks_follow_labels_as_one_and_refuse_together(ranks, tmp_path):
    rows, _ = crossed()
    for folder in ("one", "three"):
        label(tmp_path / folder, ACROSS | {1: "odd"})
    cluster(rows, 2, tmp_path / "one", method="neighbours")
    ranks(3).run(cluster, rows, 2, tmp_path / "three", method="neighbours", device="cpu")
    assert names_of(tmp_path / "three").tolist() == names_of(tmp_path / "one").tolist()
    assert names_of(tmp_path / "one")[:3].tolist() == ["even", "odd", "even"]

    np.save(tmp_path / "rows.npy", rows)
    endings = equipart("cluster", tmp_path / "rows.npy", "--k", 1, "--out", tmp_path / "three", ranks=2)
    assert all(ending.status for ending in endings)
    assert "too few for the 2 names" in endings[0].output
