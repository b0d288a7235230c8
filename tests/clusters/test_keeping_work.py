"""`cluster` and `predict` lose nothing, check what they reuse, and name what has changed."""

import itertools
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from cluster_cases import assert_same_table, assigned, contents, write_images

from commands import equipart
from equipart.clusters import ClusterModel, cluster, predict
from equipart.clusters.commands import cluster as cluster_command
from equipart.errors import InputError
from equipart.storage.records import read_summary

pytestmark = pytest.mark.slow


@pytest.fixture
def out(photos, encoder, tmp_path):
    cluster(photos, 3, tmp_path / "out", encoder=encoder)
    return tmp_path / "out"


def zero(path, start, size):
    with path.open("r+b") as file:
        file.seek(start)
        file.write(bytes(size))


def forget_checks(out):
    """Leave the folder as the first release wrote it."""
    shutil.rmtree(out / ".equipart")
    with (out / "embeddings.npy").open("r+b") as file:
        np.load(file), np.load(file)
        file.truncate()


@pytest.mark.parametrize("is_early", [False, True])
def test_edits_survive_beside_the_new_table(is_early, photos, out, capsys):
    if is_early:
        forget_checks(out)
    edited = (out / "clusters.csv").read_text().replace("kind0/0.png,0", "kind0/0.png,2")
    (out / "clusters.csv").write_text(edited)
    cluster(photos, 2, out)
    assert (out / "clusters.kept-1.csv").read_text() == edited
    assert "clusters.kept-1.csv" in capsys.readouterr().err
    assert set(assigned(out / "clusters.csv").values()) == {0, 1}
    kept = sorted(out.glob("*.kept-*"))
    assert {path.suffix for path in kept} <= {".csv", ".html"}
    cluster(photos, 3, out)
    assert sorted(out.glob("*.kept-*")) == kept


@pytest.mark.parametrize("name", [".staging", ".staging/notes.txt", ".staging/clusters.csv"])
def test_someone_elses_staging_folder_is_refused(name, photos, encoder, tmp_path):
    path = tmp_path / "out" / name
    path.parent.mkdir(parents=True)
    path.write_text("mine")
    with pytest.raises(InputError, match=r"\.staging is not from equipart"):
        cluster(photos, 3, tmp_path / "out", encoder=encoder)
    assert path.read_text() == "mine"


def test_other_images_and_settings_are_named_and_the_earlier_embeddings_kept(photos, encoded, out, tmp_path, capsys):
    first = (out / "clusters.csv").read_bytes()
    others = write_images(tmp_path / "others", [4, 4], first=100)
    summary = cluster(others, 2, out, precision="bf16", background="black")
    changes = {change["key"]: (change["was"], change["now"]) for change in summary["changes"]}
    assert changes == {
        "source": (str(photos), str(others)),
        "precision": ("fp32", "bf16"),
        "background": ("auto", "black"),
    }
    output = capsys.readouterr().out
    assert "precision is now bf16; in the earlier results it was fp32" in output and "30 embeddings of other" in output
    assert len(np.load(out / "embeddings.npy")) == 8

    cluster(photos, 3, out, background="auto")
    assert list(map(len, encoded)) == [30, 8, 0]
    assert (out / "clusters.csv").read_bytes() == first
    assert [len(np.load(path)) for path in out.glob("earlier_embeddings/*")] == [8]
    assert cluster(photos, 2, out)["changes"] == []


@pytest.mark.parametrize(("is_early", "size", "again"), [(False, 2, 1), (False, 2000, 5), (True, 2000, 5)])
def test_damaged_embeddings_are_computed_again(is_early, size, again, photos, out, encoded, capsys):
    if is_early:
        forget_checks(out)
    features = np.load(out / "embeddings.npy")
    table = (out / "clusters.csv").read_bytes()
    row_bytes = features[0].nbytes
    zero(out / "embeddings.npy", 128 + 10 * row_bytes + 4 * int(features[10].argmax()) + 2, size)
    cluster(photos, 3, out)
    assert len(encoded[0]) == again
    assert f"{again} of the embeddings in {out} are damaged" in capsys.readouterr().err
    np.testing.assert_allclose(np.load(out / "embeddings.npy"), features, atol=1e-6)
    assert [line[:-3] for line in (out / "clusters.csv").read_bytes().split()] == [line[:-3] for line in table.split()]


@pytest.mark.parametrize("is_early", [False, True])
def test_a_damaged_journal_is_mended_and_outlives_another_job(
    is_early, photos, encoder, encoded, tmp_path, monkeypatch
):
    out = tmp_path / "out"
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(cluster_command, "_read_features", lambda *_: 1 / 0)
        cluster(photos, 3, out, encoder=encoder)
    (journal,) = out.glob(".journal*")
    records = np.fromfile(journal, np.uint8).reshape(30, -1)
    records[7, :512] = 0
    journal.unlink()
    if is_early:
        records[:, :-4].tofile(journal.with_suffix(""))
    else:
        records.tofile(journal)

    cluster(write_images(tmp_path / "others", [4, 4], first=100), 2, out, encoder=encoder)
    cluster(photos, 3, out, encoder=encoder, fresh=True)
    cluster(photos, 3, tmp_path / "whole", encoder=encoder)
    assert list(map(len, encoded)) == [30, 8, 3 if is_early else 1, 30]
    assert_same_table(out / "clusters.csv", tmp_path / "whole/clusters.csv")


def test_a_damaged_model_does_not_give_way_to_the_default_encoder(photos, encoder, out, encoded):
    os.truncate(out / "model.safetensors", 100)
    with pytest.raises(InputError, match=r"model\.safetensors is damaged.* give --encoder again"):
        cluster(photos, 3, out)
    cluster(photos, 3, out, encoder=encoder)
    assert encoded == [[]] and (out / "model.kept-1.safetensors").stat().st_size == 100


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_text("")], ids=["lost", "empty"])
def test_a_folder_without_its_summary_is_still_ours(damage, photos, out, encoded):
    damage(out / "summary.json")
    assert cluster(photos, 2, out)["clusters"] == 2
    assert encoded == [[]]


def test_a_kill_between_renames_leaves_the_old_results_or_the_new(photos, out, tmp_path):
    def die_at(number):
        counter = itertools.count()
        rename = Path.replace

        def counted(path, target):
            if Path(target).parent == out and next(counter) == number:
                os._exit(9)
            return rename(path, target)

        Path.replace = counted

    for number, k in [(0, 7), (2, 4), (5, 6)]:
        (ending,) = equipart("cluster", photos, "--k", k, "--out", out, before=lambda number=number: die_at(number))
        assert ending.status == 9 and not (out / "summary.json").exists()
        predict(out, photos, tmp_path / "again.csv")
        assert read_summary(out)["clusters"] == len(ClusterModel.load(out).centroids) == k
        assert_same_table(out / "clusters.csv", tmp_path / "again.csv")


def test_predict_refuses_any_results_tables_and_keeps_other_tables(photos, encoder, out, tmp_path):
    other = tmp_path / "other"
    cluster(photos, 2, other, encoder=encoder)
    (tmp_path / "link.csv").symlink_to(other / "clusters.csv")
    before = contents(other)
    for path in (other / "clusters.csv", other / "../other/skipped.csv", tmp_path / "link.csv"):
        with pytest.raises(InputError, match="would overwrite"):
            predict(out, photos, path)
    assert contents(other) == before

    for name in ("mine.csv", "mine.skipped.csv"):
        (tmp_path / name).write_text(json.dumps(name))
    for _ in range(2):
        predict(out, photos, tmp_path / "mine.csv")
    kept = {path.name: json.loads(path.read_text()) for path in tmp_path.glob("*.kept-*")}
    assert kept == {"mine.kept-1.csv": "mine.csv", "mine.skipped.kept-1.csv": "mine.skipped.csv"}
