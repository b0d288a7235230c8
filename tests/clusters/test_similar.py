"""`equipart similar`: the right ids, nearest first, whatever users have done to the folder or the source."""

import csv
import io
import os
import shutil
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from cluster_cases import contents, pattern, planted
from PIL import Image

from equipart import cli
from equipart.clusters import cluster, similar
from equipart.errors import InputError
from small_runs import small_run, write_patterns

pytestmark = pytest.mark.usefixtures("quick")


def ids(rows):
    return [row["id"] for row in rows]


def printed(capsys, *arguments):
    capsys.readouterr()
    cli.app(["similar", *map(str, arguments)], standalone_mode=False)
    return capsys.readouterr().out


def reverse_rows(path, without="nothing"):
    header, *lines = path.read_text().splitlines()
    path.write_text("\n".join([header, *(line for line in lines[::-1] if without not in line)]).replace(",", ";"))


def test_every_form_of_one_image_finds_itself_and_then_its_kind(out, photos, tmp_path):
    found = similar(out, photos / "kind1/3.png", 10)
    assert found[0] == {"id": "kind1/3.png", "similarity": pytest.approx(1, abs=1e-6)}
    assert {name.split("/")[0] for name in ids(found)} == {"kind1"}
    similarities = [row["similarity"] for row in found]
    assert similarities == sorted(set(similarities), reverse=True)

    pixels = pattern(1, 3)
    embedding = np.load(out / "embeddings.npy")[15 + 3]
    np.save(tmp_path / "one.npy", embedding[None])
    arrays = pixels, pixels[None], torch.from_numpy(pixels).permute(2, 0, 1), embedding, embedding[None].tolist()
    for image in ("kind1/3.png", Image.fromarray(pixels), tmp_path / "one.npy", *arrays):
        assert ids(similar(out, image, 10)) == ids(found)
    assert len(similar(out, pixels[..., 0], 100)) == 30


@pytest.mark.parametrize("lost", ["embedding_store", "embeddings.npy", "the order of embeddings.npy"])
def test_it_needs_no_source_writes_nothing_and_follows_no_order(out, photos, lost):
    found = ids(similar(out, "kind0/2.png", 30))
    query = shutil.copy(photos / "kind0/2.png", photos.parent)
    shutil.rmtree(photos)
    reverse_rows(out / "clusters.csv", without=found[1])
    if lost == "embedding_store":
        shutil.rmtree(out / lost)
    elif lost == "embeddings.npy":
        (out / lost).unlink()
    else:
        np.save(out / "embeddings.npy", np.load(out / "embeddings.npy")[::-1])
    before = contents(out)
    assert ids(similar(out, query, 30)) == [found[0], *found[2:]]
    assert contents(out) == before


def test_only_the_table_is_printed_with_ids_as_in_clusters_csv(out, photos, capsys):
    for name in ("=1+1.png", "a,b;c.png"):
        shutil.copy(photos / "kind2/0.png", photos / name)
    cluster(photos, 3, out)
    for name in ("embeddings.npy", "name_history.safetensors"):  # Without the second, it has much to say.
        for image in (photos / "kind2/0.png", "=1+1.png", "./=1+1.png"):
            header, *rows = csv.reader(io.StringIO(printed(capsys, out, image, "--n", 3)))
            assert header == ["id", "similarity"]
            assert sorted(rows) == [[name, "1.000000"] for name in ("./=1+1.png", "a,b;c.png", "kind2/0.png")]
        (out / name).unlink()
    assert "=1+1.png" in ids(similar(out, "kind2/0.png", 3))


def test_a_closed_pipe_ends_it_quietly(out, monkeypatch, capsys):
    reader, writer = os.pipe()
    os.close(reader)
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(sys, "stdout", io.TextIOWrapper(io.FileIO(writer, "w")))
        patch.setattr(sys, "stderr", sys.stderr)  # Typer replaces it.
        cli.app(["similar", str(out), "kind0/0.png"])
    assert capsys.readouterr().err == ""


def test_a_part_of_a_result_is_searched_alone(out, photos, tmp_path):
    cluster(None, 2, tmp_path / "part", within=f"{out}:1")
    assert sorted(ids(similar(tmp_path / "part", photos / "kind0/0.png", 30))) == [f"kind1/{n}.png" for n in range(10)]


@pytest.mark.parametrize("dim", [2, 32])
def test_embeddings_are_ranked_by_their_metric_unless_they_have_changed(tmp_path, dim):
    rows = planted([20, 20], dim)[0] * np.linspace(1, 3, 40, dtype=np.float32)[:, None]
    np.save(tmp_path / "rows.npy", rows)
    cluster(tmp_path / "rows.npy", 2, tmp_path / "out", method="kmeans")
    reverse_rows(tmp_path / "out/clusters.csv")
    points = rows if dim == 2 else rows / np.linalg.norm(rows, axis=1, keepdims=True)
    expected = [f"train/{row}" for row in np.linalg.norm(points - points[7], axis=1).argsort()]
    found = similar(tmp_path / "out", "train/7", 40)
    assert ids(found) == expected == ids(similar(tmp_path / "out", rows[7], 40))
    assert found[0]["similarity"] == 1
    if dim > 2:
        assert [row["similarity"] for row in found] == pytest.approx(np.sort(points @ points[7])[::-1], abs=1e-6)

    with pytest.raises(InputError, match="was made from embeddings"):
        similar(tmp_path / "out", pattern(0, 0))
    with pytest.raises(InputError, match="has changed since it was clustered"):
        similar(tmp_path / "out", "train/7", source=rows[::-1])
    (tmp_path / "rows.npy").rename(tmp_path / "moved.npy")
    with pytest.raises(InputError, match="say where with --source"):
        similar(tmp_path / "out", "train/7")
    assert similar(tmp_path / "out", "train/7", 40, source=tmp_path / "moved.npy") == found


def test_a_run_embeds_once_on_all_ranks_and_a_read_only_one_keeps_nothing(ranks, tmp_path, monkeypatch):
    (tmp_path / "data").mkdir()
    run = tmp_path / "run"
    small_run(write_patterns(tmp_path / "data", test=5), run, "train.max_steps=1")
    before = contents(run)
    with monkeypatch.context() as patch:
        patch.setattr(os, "access", lambda *_: False)  # Root may write anywhere.
        found = ids(similar(run, "test/3", 5))
    assert found[0] == "test/3" and contents(run) == before

    assert list(map(ids, ranks(2).run(similar, run, "test/3", 5))) == [found] * 2
    shutil.rmtree(tmp_path / "data")
    reverse_rows(run / "clusters.csv")
    assert ids(similar(run, "test/3", 5)) == found


@pytest.mark.parametrize("version", ["1", "1.1"])
def test_results_of_format_1(tmp_path, version):
    with tarfile.open(Path(__file__).parents[1] / f"stored/version_{version}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    image = np.load(tmp_path / "train.npz")["images"][5]
    for folder, source in (("clusters", tmp_path / "train.npz"), ("runs/swav", tmp_path)):
        with pytest.raises(InputError, match="say where with --source"):
            similar(tmp_path / folder, image)
        found = similar(tmp_path / folder, image, source=source)
        assert found[0] == {"id": "train/5", "similarity": pytest.approx(1)}
        assert similar(tmp_path / folder, image) == found


def test_bad_input_gets_one_line(out, photos):
    (photos / "broken.png").write_bytes(b"no image")
    for image, message in [
        ("kind0/99.png", r"neither a file nor an id in .*clusters\.csv, such as kind0/0\.png"),
        (photos, "neither a file nor an id"),
        (photos / "broken.png", r"broken\.png"),
        (np.ones(7), "has 7 dimensions"),
        (np.zeros(128), "its embedding is zero"),
        (np.stack([pattern(0, 0)] * 2), "give one image, not 2"),
    ]:
        with pytest.raises(ValueError, match=message):
            similar(out, image)
    with pytest.raises(InputError, match="--n must be"):
        similar(out, "kind0/0.png", 0)
    with pytest.raises(InputError, match="not a finished run"):
        similar(photos, "kind0/0.png")
