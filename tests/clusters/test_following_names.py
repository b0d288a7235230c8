"""A name follows the images that had it, or is dropped; outliers are marked by one rule; ids and names stay text."""

import csv
import shutil

import numpy as np
import pytest
from cluster_cases import assigned, pattern, planted, table, write_images
from PIL import Image

from equipart.clusters import cluster, predict
from equipart.clusters.folder.history import HISTORY_FILE
from equipart.errors import InputError

pytestmark = pytest.mark.slow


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


@pytest.mark.parametrize("has_history", [True, False], ids=["format 2", "format 1"])
@pytest.mark.parametrize("replaced", [[2], [0, 1, 2]])
def test_other_images_under_the_same_file_names_do_not_inherit_names(replaced, has_history, photos, encoder, tmp_path):
    out = tmp_path / "out"
    cluster(photos, 3, out, encoder=encoder)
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
def test_names_outlast_other_files_for_the_same_pictures(change, photos, encoder, tmp_path):
    out = tmp_path / "out"
    cluster(photos, 3, out, encoder=encoder)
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


def write_plain(folder, count, deviation, seed=0):
    """Tiles of one colour with some grain."""
    folder.mkdir(exist_ok=True)
    rng = np.random.default_rng(seed)
    for number in range(count):
        values = rng.normal([40, 60, 90], rng.choice(deviation), (16, 16, 3))
        Image.fromarray(values.round().clip(0, 255).astype(np.uint8)).save(folder / f"{number}.png")
    return folder


def test_plain_water_is_a_kind_and_blank_pictures_and_noise_are_marked_by_both_commands(encoder, tmp_path):
    water = write_plain(tmp_path / "water", 100, [0.3, 1, 2])
    write_images(water, [400])
    cluster(water, 2, tmp_path / "out", encoder=encoder)
    assert sum(row["is_outlier"] == "1" for row in table(tmp_path / "out/outliers.csv")) <= 5
    more = write_plain(tmp_path / "more", 50, [0.3, 1, 2], seed=1)
    assert sum(row["is_outlier"] for row in predict(tmp_path / "out", more)) <= 2

    junk = write_plain(tmp_path / "junk", 10, [0, 12])  # They have the water's colour.
    assert all(row["is_outlier"] for row in predict(tmp_path / "out", junk))
    shutil.copytree(junk, water / "junk")
    cluster(water, 2, tmp_path / "out")
    marks = {row["id"]: row["is_outlier"] == "1" for row in table(tmp_path / "out/outliers.csv")}
    assert all(marks[f"junk/{number}.png"] for number in range(10))
    assert {row["id"]: row["is_outlier"] for row in predict(tmp_path / "out", water)} == marks


@pytest.mark.parametrize("separator", [",", ";", "\t"])
def test_no_cell_is_a_formula_wherever_a_spreadsheet_splits(separator, photos, encoder, tmp_path):
    tricky = ["a;=1+1;.png", "b\t=1+1\t.png", 'c";=1+1;.png', "z;@1;.png"]
    for name in tricky:
        shutil.copy(photos / "kind0/0.png", photos / name)
    (photos / "broken;=1+1;.png").write_text("no image")
    out = tmp_path / "out"
    cluster(photos, 3, out, encoder=encoder)
    (out / "names.csv").write_text('cluster,name\n0,"x;=1+1;y"\n')
    assert "x;=1+1;y" in {row["name"] for row in predict(out, photos, out / "new.csv")}
    assert set(tricky) <= assigned(out / "clusters.csv").keys()
    for path in set(out.glob("*.csv")) - {out / "names.csv"}:
        with path.open(newline="") as file:
            cells = [cell for row in csv.reader(file, delimiter=separator) for cell in row]
        assert not [cell for cell in cells if cell.startswith(("=", "@"))], path.name


def test_names_outlast_another_way_of_reading_in_a_folder_without_a_history(photos, encoder, tmp_path):
    out = tmp_path / "out"
    cluster(photos, 3, out, encoder=encoder)
    (out / "names.csv").write_text("cluster,name\n0,kind0\n1,kind1\n2,kind2\n")
    (out / HISTORY_FILE).unlink()
    cluster(photos, 3, out, bands=[2, 1, 0], fresh=True)
    assert names_of_rows(out) == [name[:5] for name in assigned(out / "clusters.csv")]
