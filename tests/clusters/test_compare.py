"""`equipart compare`: agreement, the images that moved, and a verdict that neither K nor the labels' use can buy."""

import shutil

import numpy as np
import pytest
from cluster_cases import assigned, pattern, planted, table
from PIL import Image
from sklearn.metrics import adjusted_rand_score

from equipart import cli
from equipart.clusters import ClusterModel, cluster, compare
from equipart.clusters.folder.tables import write_table
from equipart.errors import InputError
from equipart.evaluation import cluster_scores
from equipart.evaluation.paired import _leave_one_out_ari, compare_ari, match_clusters
from small_runs import small_run, write_patterns

pytestmark = pytest.mark.usefixtures("quick")
ROWS, GROUPS = planted([40, 30, 20, 10])


@pytest.fixture(scope="module")
def _fitted(tmp_path_factory):
    base = tmp_path_factory.mktemp("fitted")
    np.savez(base / "rows.npz", embeddings=ROWS, labels=GROUPS)
    for k in (2, 4, 12):
        cluster(base / "rows.npz", k, base / f"k{k}", method="kmeans")
    return base


@pytest.fixture(autouse=True)
def home(_fitted, tmp_path, monkeypatch):
    """The folders k2, k4 and k12, of four groups that the source labels."""
    monkeypatch.chdir(shutil.copytree(_fitted, tmp_path / "home"))
    return tmp_path / "home"


def write_labels(path, rows):
    write_table(path, ["id", "name"], ((f"train/{row}", f"kind {GROUPS[row]}") for row in rows))


def test_the_command_says_what_moved_and_which_is_better(home, capsys):
    (home / "k4/names.csv").write_text("cluster,name\n2,=third\n3,\x1b[31m\n")
    (home / "moved.csv").write_text("mine")
    cli.app(["compare", "k2", "k4", "--out", "moved.csv"], standalone_mode=False)
    output = capsys.readouterr().out
    assert output.endswith("k4 is better, on the source's labels\n") and "\x1b" not in output
    assert (home / "moved.kept-1.csv").read_text() == "mine"

    before, after = (assigned(home / name / "clusters.csv") for name in ("k2", "k4"))
    clusters = [np.array(list(each.values())) for each in (before, after)]
    found, expected = compare("k2", "k4"), cluster_scores(*clusters)
    assert [found[key] for key in ("stayed", "ari", "nmi")] == pytest.approx(
        [expected[k] for k in ("acc", "ari", "nmi")]
    )
    assert found["scores"]["source"]["first"] == cluster_scores(clusters[0], GROUPS)
    moved = table(home / "moved.csv")
    assert len(moved) == sum(flow["images"] for flow in found["flows"]) == round(100 * (1 - found["stayed"])) > 0
    for row in moved:
        assert (int(row["from_cluster"]), int(row["to_cluster"])) == (before[row["id"]], after[row["id"]])
        assert row["to_name"] == {2: "'=third", 3: "\x1b[31m"}.get(after[row["id"]], "")
    for out in ("k2/labels.csv", "k4/clusters.csv"):
        with pytest.raises(InputError, match="would overwrite"):
            compare("k2", "k4", out)


def test_a_larger_k_loses_until_names_merge_it(home, ranks):
    found = compare("k4", "k12")
    assert found["better"] == "first"
    assert ranks(2).run(compare, home / "k4", home / "k12")[1]["scores"] == found["scores"]
    groups = dict(zip(assigned(home / "k12/clusters.csv").values(), map(str, GROUPS), strict=True))
    write_table(home / "k12/names.csv", ["cluster", "name"], groups.items())
    found = compare("k4", "k12")
    assert (found["stayed"], found["flows"], found["better"]) == (1, [], None)
    assert found["verdict"].startswith("cannot tell")


def test_labels_that_a_fit_used_count_for_neither(home):
    model = ClusterModel.load("k4")
    model.fitted["labels"] = {f"train/{row}": f"kind {GROUPS[row]}" for row in range(0, 100, 2)}
    model.save("k4")
    write_labels(home / "k4/labels.csv", range(0, 100, 2))
    found = compare("k2", "k4")
    assert [found["scores"][kind]["images"] for kind in ("user", "source")] == [0, 50]
    assert found["verdict"] == "k4 is better, on the source's labels"

    write_labels(home / "k2/labels.csv", range(100))
    assert compare("k2", "k4")["verdict"] == "k4 is better, on your labels"
    write_labels(home / "few.csv", range(30, 50))
    few = compare("k2", "k4", labels="few.csv")["scores"]["user"]
    assert (few["images"], few["better"]) == (10, None)
    with pytest.raises(InputError, match="must be a table of id,name"):
        compare("k2", "k4", labels="missing.csv")


def test_labels_that_differ_between_the_folders_are_left_out(home, capsys):
    (home / "k2/labels.csv").write_text("id,name\ntrain/0,cat\ntrain/1,cat\ntrain/2,cluster 0\ntrain/3,cluster 1\n")
    (home / "k4/labels.csv").write_text("id,name\ntrain/0,dog\ntrain/1,cat\ntrain/2,cluster 0\n")
    assert compare("k2", "k4")["scores"]["user"]["images"] == 1
    assert "1 images have two different labels" in capsys.readouterr().err


def test_corrections_move_images_and_win_nothing(home):
    shutil.copytree("k2", "corrected")
    rows = [(f"train/{row}", GROUPS[row]) for row in range(99, 9, -1)]
    write_table(home / "corrected/clusters.csv", ["id", "cluster"], rows)
    found = compare("k2", "corrected")
    assert (found["common"], found["only_first"], found["only_second"]) == (90, 10, 0)
    assert found["stayed"] < 1 and found["scores"]["source"]["gain"] == 0


def test_a_run_whose_table_was_edited_does_not_win(tmp_path):
    data = write_patterns(tmp_path)
    small_run(data, tmp_path / "run", "train.max_steps=1")
    cluster(data / "train.npz", 2, tmp_path / "two", encoder=tmp_path / "run", method="kmeans")
    labels = np.load(data / "train.npz")["labels"]
    write_table(tmp_path / "run/clusters.csv", ["id", "cluster"], ((f"train/{n}", c) for n, c in enumerate(labels)))
    found = compare(tmp_path / "two", tmp_path / "run")
    assert (found["scores"]["source"]["better"], found["better"]) == ("second", None)
    assert "was edited" in found["verdict"]


def test_a_source_that_is_gone_or_changed_loses_only_its_labels(home, capsys):
    np.savez("other.npz", embeddings=ROWS[::-1], labels=GROUPS[::-1])
    for source, reason in [("gone.npz", "gone.npz"), ("other.npz", "has changed since it was clustered")]:
        found = compare("k2", "k4", source=source)
        assert (found["common"], found["scores"], found["better"]) == (100, {}, None)
        assert "nothing can tell" in found["verdict"] and "--labels" in found["verdict"]
        assert reason in capsys.readouterr().err
    assert compare("k2", "k4", source="rows.npz")["better"] == "second"


def test_an_id_is_one_image_only_with_the_same_picture(out, photos, tmp_path):
    Image.fromarray(pattern(2, 99)).save(photos / "kind0/0.png")
    cluster(photos, 3, shutil.copytree(out, tmp_path / "later"))
    found = compare(out, tmp_path / "later")
    assert (found["common"], found["only_first"], found["only_second"], found["stayed"]) == (29, 1, 1, 1)
    with pytest.raises(InputError, match=r"no image in common: their first ids are kind0/0\.png and train/0"):
        compare(out, "k2")
    cluster(ROWS[:, ::-1], 4, "other_encoder", method="kmeans")
    assert compare("k4", "other_encoder")["common"] == 100


def test_a_copy_of_a_labelled_image_is_not_scored(out, photos):
    shutil.copy(photos / "kind0/0.png", photos / "kind0/copy.png")
    listed = [(path.relative_to(photos), path.parent.name) for path in sorted(photos.glob("*/*"))]
    (photos / "list.csv").write_text("path,label\n" + "".join(f"{path},{label}\n" for path, label in listed))
    cluster(photos / "list.csv", 3, out)
    model = ClusterModel.load(out)
    model.fitted["labels"] = {"kind0/0.png": "first"}
    model.save(out)
    assert compare(out, out)["scores"]["source"]["images"] == 29


def test_the_matching_and_the_jackknife_are_exact():
    rng = np.random.default_rng(0)
    for k, other_k in [(1, 1), (3, 9), (9, 3), (30, 30)]:
        first, second = rng.integers(k, size=40), rng.integers(other_k, size=40)
        assert match_clusters(first, second)[0].mean() == pytest.approx(cluster_scores(first, second)["acc"])
    expected = [adjusted_rand_score(np.delete(first, row), np.delete(second, row)) for row in ([], 0, 1, 2)]
    assert _leave_one_out_ari(first, second)[:4] == pytest.approx(expected)


@pytest.mark.parametrize("count", [20, 200])
def test_chance_hardly_ever_wins_at_any_k(count):
    rng = np.random.default_rng(0)
    wins = 0
    for _ in range(100):
        gain, margin = compare_ari(*(rng.integers(k, size=count) for k in (2, 50, 5)))
        wins += gain > max(margin, 0.01)
    assert wins <= 5
