"""Names merge clusters and follow the images that had them; `--within` splits one; ids and names stay text."""

import csv
import itertools
import shutil

import numpy as np
import pytest
from cluster_cases import assigned, page_data, pattern, planted, table, write_images
from PIL import Image

from commands import equipart
from equipart.clusters import cluster, export, predict
from equipart.clusters.folder.history import HISTORY_FILE
from equipart.clusters.folder.tables import read_names
from equipart.errors import InputError

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("quick")]


def test_predict_merges_and_names_and_keeps_its_columns(photos, out, tmp_path):
    (out / "names.csv").write_text("cluster,name\n1,=cats\n2,=cats\n")
    rows = predict(out, photos, tmp_path / "new.csv")
    assert [(row["cluster"], row["name"]) for row in rows] == [(0, None)] * 15 + [(1, "=cats")] * 15
    assert list(table(tmp_path / "new.csv")[0]) == ["id", "cluster", "score"]
    assert list(assigned(tmp_path / "new.csv").values()) == [0] * 15 + [1] * 15
    assert [row["name"] for row in table(tmp_path / "new.named.csv")] == [""] * 15 + ["'=cats"] * 15

    (out / "names.csv").unlink()
    predict(out, photos, tmp_path / "new.csv")
    assert {row["name"] for row in table(tmp_path / "new.named.csv")} == {""}


@pytest.mark.parametrize(
    "content",
    [
        "cluster,name\n0,Caf\u00e9\n".encode(),
        "Cluster;Name\r\n0;Caf\u00e9 \r\n1;\r\n;\r\n".encode("cp1252"),
        "name\tcluster\r\nCafe\u0301\t0.0\r\n".encode("utf-16"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*is not UTF-8")
def test_names_are_read_as_spreadsheets_save_them(content, tmp_path):
    (tmp_path / "names.csv").write_bytes(content)
    assert read_names(tmp_path) == {0: "Caf\u00e9"}


@pytest.mark.parametrize(("name", "encoding"), [("кошки", "cp1251"), ("ひまわり", "cp932")])
def test_names_are_read_in_excels_code_pages(name, encoding, tmp_path):
    (tmp_path / "names.csv").write_bytes(f"cluster,name\r\n0,{name}\r\n".encode(encoding))
    with pytest.warns(UserWarning, match=f"read as {encoding}"):
        assert read_names(tmp_path) == {0: name}


@pytest.mark.parametrize(
    ("rows", "message"),
    [("3,a", "clusters are 0 to 2"), ("0,a\n0,b", "names cluster 0 twice"), ("a,0", "not a cluster's number")],
)
def test_wrong_names_are_refused(rows, message, photos, out):
    (out / "names.csv").write_text(f"cluster,name\n{rows}\n")
    with pytest.raises(InputError, match=message):
        predict(out, photos)


def test_folders_take_the_names_and_stay_inside_the_export(out):
    (out / "names.csv").write_text("cluster,name\n0,../up\n2,../up\n")
    links = export(out, format="folders")
    assert {folder.name: len(list(folder.iterdir())) for folder in links.iterdir()} == {"_._up": 20, "1": 10}


def test_names_stay_with_their_images_when_the_sizes_change(photos, out):
    (out / "names.csv").write_text("cluster,name\n2,rare\n")
    write_images(photos, [0, 0, 30], first=100)
    for fresh, number in [(False, 2), (True, 0)]:
        cluster(photos, 3, out, fresh=fresh)
        assert assigned(out / "clusters.csv")["kind2/0.png"] == number
        assert table(out / "names.csv") == [{"cluster": str(number), "name": "rare"}]
        assert page_data(out)["clusters"][number]["name"] == "rare"


def test_within_splits_named_clusters_and_embeds_nothing_again(out, encoded, tmp_path):
    (out / "names.csv").write_text("cluster,name\n1,a:b\n2,a:b\n")
    summary = cluster(None, 2, tmp_path / "part", within=f"{out}:a:b")
    expected = {f"kind{kind}/{number}.png": kind - 1 for kind, size in [(1, 10), (2, 5)] for number in range(size)}
    assert assigned(tmp_path / "part/clusters.csv") == expected
    assert encoded == [[]] and summary["skipped"] == 0
    np.testing.assert_array_equal(np.load(tmp_path / "part/embeddings.npy"), np.load(out / "embeddings.npy")[15:])


def test_within_from_the_command_line_on_embeddings(tmp_path):
    rows, groups = planted([20, 10, 10])
    rows[groups > 0] += 1
    np.save(tmp_path / "rows.npy", rows)
    cluster(tmp_path / "rows.npy", 2, tmp_path / "out")
    parent = assigned(tmp_path / "out/clusters.csv")["train/39"]
    arguments = ["cluster", "--within", f"{tmp_path / 'out'}:{parent}", "--k", "2", "--out", str(tmp_path / "part")]
    assert equipart(*arguments)[0].status == 0
    part = assigned(tmp_path / "part/clusters.csv")
    assert list(part) == [f"train/{row}" for row in range(20, 40)]
    assert list(part.values()) in ([0] * 10 + [1] * 10, [1] * 10 + [0] * 10)


@pytest.mark.parametrize(
    ("within", "target", "message"),
    [
        ("out:7", "part", "has no cluster '7'; its clusters are 0 to 2"),
        ("out", "part", "a folder and a cluster's number or name"),
        ("out:0", "out", "would replace the clusters"),
        ("photos:0", "part", "has no clusters.csv"),
        (None, "part", "give a SOURCE, or --within"),
    ],
)
def test_a_wrong_within_is_refused(within, target, message, out, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=message):
        cluster(None, 2, target, within=within)


def name_clusters(folder, groups):
    """Name each cluster after the group of its first row."""
    first = dict(zip(reversed(assigned(folder / "clusters.csv").values()), reversed(groups.tolist()), strict=True))
    (folder / "names.csv").write_text("cluster,name\n" + "".join(f"{k},kind{v}\n" for k, v in first.items()))


def names_of_rows(folder):
    names = {int(row["cluster"]): row["name"] for row in table(folder / "names.csv")}
    return [names.get(number) for number in assigned(folder / "clusters.csv").values()]


@pytest.mark.parametrize("fresh", [False, True])
@pytest.mark.parametrize("added", [30, 6])
def test_a_new_kind_never_gets_an_old_name_and_the_names_return_with_a_larger_k(added, fresh, tmp_path, capsys):
    rows, groups = planted([40, 40, 40, added, added])
    own = [f"kind{group}" for group in groups[:120]]
    cluster(rows[:120], 3, tmp_path)
    name_clusters(tmp_path, groups[:120])
    for _ in range(2):
        cluster(rows, 3, tmp_path, fresh=fresh)
        names = names_of_rows(tmp_path)
        assert set(names[120:]) == {None}
        assert all(name in (None, right) for name, right in zip(names, own, strict=False))
    assert fresh or "of the added images are of a new kind" in capsys.readouterr().err
    assert all(row["is_outlier"] for row in predict(tmp_path, planted([20], seed=5)[0]))

    cluster(rows, 5, tmp_path, fresh=fresh)
    assert names_of_rows(tmp_path) == own + [None] * 2 * added


def test_more_of_the_same_kinds_keeps_the_file_and_passes_the_names_on(tmp_path, capsys):
    rows, groups = planted([120, 90, 60])
    cluster(rows[::3], 3, tmp_path)
    name_clusters(tmp_path, groups[::3])
    typed = (tmp_path / "names.csv").read_bytes()
    for part in (slice(None), slice(1, None, 3)):  # In the end, none of the named images is left.
        cluster(rows[part], 3, tmp_path)
        assert names_of_rows(tmp_path) == [f"kind{group}" for group in groups[part]]
    assert (tmp_path / "names.csv").read_bytes() == typed and not capsys.readouterr().err


def test_a_kind_that_comes_two_at_a_time_does_not_keep_an_old_name(tmp_path):
    rows, groups = planted([40, 40, 40, 12])
    cluster(rows[:120], 3, tmp_path)
    name_clusters(tmp_path, groups[:120])
    for count in range(122, 133, 2):
        cluster(rows[:count], 3, tmp_path)
    assert set(names_of_rows(tmp_path)[120:]) == {None}
    cluster(rows, 4, tmp_path)
    assert names_of_rows(tmp_path) == [f"kind{group}" for group in groups[:120]] + [None] * 12


@pytest.mark.parametrize("copies", [2, 6])
def test_bursts_among_the_fitted_images_do_not_make_others_of_their_kinds_foreign(copies, tmp_path):
    rows, groups = planted([60, 60, 60])
    bursts = rows[::2].repeat(copies, 0)
    bursts += np.random.default_rng(1).normal(0, 0.003, bursts.shape)
    cluster(bursts, 3, tmp_path)
    name_clusters(tmp_path, groups[::2].repeat(copies))
    assert sum(row["is_outlier"] for row in predict(tmp_path, rows[1::2])) <= 5
    cluster(np.concatenate([bursts, rows[1::2]]), 3, tmp_path)
    assert names_of_rows(tmp_path)[-90:] == [f"kind{group}" for group in groups[1::2]]


def test_names_return_with_k_unless_the_user_has_erased_them(tmp_path):
    rows, groups = planted([40, 30, 25, 20, 12, 8])
    own = [f"kind{group}" for group in groups]
    cluster(rows, 6, tmp_path)
    name_clusters(tmp_path, groups)
    cluster(rows, 4, tmp_path)
    assert all(name in (None, right) for name, right in zip(names_of_rows(tmp_path), own, strict=True))
    cluster(rows, 6, tmp_path)
    assert names_of_rows(tmp_path) == own

    (tmp_path / "names.csv").write_text("cluster,name\n")
    cluster(rows, 6, tmp_path)
    assert set(names_of_rows(tmp_path)) == {None}


@pytest.mark.parametrize("has_history", [True, False], ids=["history", "none"])
@pytest.mark.parametrize("replaced", [[2], [0, 1, 2]])
def test_other_images_under_the_same_file_names_do_not_inherit_names(replaced, has_history, photos, out):
    (out / "names.csv").write_text("cluster,name\n0,kind0\n1,kind1\n2,kind2\n")
    if not has_history:
        (out / HISTORY_FILE).unlink()
    for kind in replaced:
        for path in photos.glob(f"kind{kind}/*"):
            Image.fromarray(pattern(kind + 10, int(path.stem))).save(path)
    cluster(photos, 3, out)
    folders = [name[:5] for name in assigned(out / "clusters.csv")]
    assert names_of_rows(out) == [None if int(folder[-1]) in replaced else folder for folder in folders]


@pytest.mark.parametrize("change", ["renamed", "converted"])
def test_names_outlast_other_files_for_the_same_pictures(change, photos, out):
    (out / "names.csv").write_text("cluster,name\n0,kind0\n1,kind1\n2,kind2\n")
    for path in list(photos.glob("*/*.png")):
        if change == "renamed":
            path.rename(path.with_stem(f"new{path.stem}"))
        else:
            Image.open(path).save(path.with_suffix(".bmp"))
            path.unlink()
    cluster(photos, 3, out, fresh=True)
    assert names_of_rows(out) == [name[:5] for name in assigned(out / "clusters.csv")]


@pytest.mark.parametrize("rows", ["0,cats, black\n1,cats, white", '0,"cats\n1,dogs', "0 cats"])
def test_names_that_cannot_be_read_stop_a_new_fit(rows, tmp_path):
    points, _ = planted([30, 20, 10])
    cluster(points, 3, tmp_path)
    before = (tmp_path / "clusters.csv").read_bytes()
    (tmp_path / "names.csv").write_text(f"cluster,name\n{rows}\n")
    with pytest.raises(InputError, match=r"names\.csv"):
        cluster(points, 2, tmp_path)
    assert (tmp_path / "clusters.csv").read_bytes() == before


def test_no_cell_is_a_formula_wherever_a_spreadsheet_splits(photos, encoder, tmp_path):
    tricky = ["a;=1+1;.png", "b\t=1+1\t.png", 'c";=1+1;.png', "z;@1;.png"]
    for name in tricky:
        shutil.copy(photos / "kind0/0.png", photos / name)
    (photos / "broken;=1+1;.png").write_text("no image")
    out = tmp_path / "out"
    cluster(photos, 3, out, encoder=encoder)
    (out / "names.csv").write_text('cluster,name\n0,"x;=1+1;y"\n')
    assert "x;=1+1;y" in {row["name"] for row in predict(out, photos, out / "new.csv")}
    assert set(tricky) <= assigned(out / "clusters.csv").keys()
    for path, separator in itertools.product(set(out.glob("*.csv")) - {out / "names.csv"}, ",;\t"):
        with path.open(newline="") as file:
            cells = [cell for row in csv.reader(file, delimiter=separator) for cell in row]
        assert not [cell for cell in cells if cell.startswith(("=", "@"))], path.name


def test_names_outlast_another_way_of_reading_in_a_folder_without_a_history(photos, out):
    (out / "names.csv").write_text("cluster,name\n0,kind0\n1,kind1\n2,kind2\n")
    (out / HISTORY_FILE).unlink()
    cluster(photos, 3, out, bands=[2, 1, 0], fresh=True)
    assert names_of_rows(out) == [name[:5] for name in assigned(out / "clusters.csv")]
