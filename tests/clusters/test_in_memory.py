import numpy as np
import pytest
import torch
from cluster_cases import assert_same_table, assigned, pattern, planted, table
from PIL import Image

from equipart.clusters import cluster, export, predict
from equipart.clusters.inputs import open_inputs, resolve_source
from equipart.clusters.model import describe_reading
from equipart.errors import InputError


@pytest.mark.parametrize("kind", [np.asarray, np.ndarray.tolist, lambda rows: torch.tensor(rows, requires_grad=True)])
def test_embeddings_in_memory_give_what_their_file_gives(kind, tmp_path):
    rows, groups = planted([12, 8, 4])
    np.save(tmp_path / "rows.npy", rows)
    cluster(tmp_path / "rows.npy", 3, tmp_path / "file")
    cluster(kind(rows), 3, tmp_path / "memory")
    assert_same_table(tmp_path / "file/clusters.csv", tmp_path / "memory/clusters.csv")
    assert [row["cluster"] for row in predict(tmp_path / "memory", kind(rows[::-1].copy()))] == groups[::-1].tolist()


def test_a_list_of_paths_keeps_its_order_and_its_spelling(photos, encoder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    paths = ["photos/kind2/0.png", *sorted(photos.glob("kind[01]/*.png"), reverse=True)]
    cluster([*paths, "lost.png"], 3, "out", encoder=encoder)
    clusters = assigned(tmp_path / "out/clusters.csv")
    assert list(clusters.items()) == list(zip(map(str, paths), [2] + [1] * 10 + [0] * 15, strict=True))
    assert [row["id"] for row in table(tmp_path / "out/skipped.csv")] == ["lost.png"]
    assert sum(link.is_file() for link in export("out", format="folders").glob("*/*.png")) == 26

    rows = predict("out", iter(["kind1/0.png", "gone.png", "kind0/0.png"]), root=photos)
    assert [(row["id"], row["cluster"]) for row in rows] == [("kind1/0.png", 1), ("kind0/0.png", 0)]
    assert "the first is gone.png" in capsys.readouterr().err


def test_predict_returns_the_rows_that_it_writes(encoder, tmp_path):
    images = np.stack([pattern(kind, seed) for kind in range(2) for seed in range(8 - kind)])
    cluster(images, 2, tmp_path / "out", encoder=encoder)
    rows = predict(tmp_path / "out", torch.tensor(images).permute(0, 3, 1, 2) / 255, tmp_path / "again.csv")
    assert_same_table(tmp_path / "out/clusters.csv", tmp_path / "again.csv")
    assert [row["cluster"] for row in rows] == [0] * 8 + [1] * 7
    for row, written in zip(rows, table(tmp_path / "again.csv"), strict=True):
        assert (row["id"], f"{row['score']:.6f}") == (written["id"], written["score"])


@pytest.mark.parametrize("kind", [np.asarray, Image.fromarray])
def test_images_in_a_list_may_differ_in_size(kind, out):
    images = [kind(pattern(number, 99).repeat(1 + number, 0)) for number in range(3)]
    assert [row["cluster"] for row in predict(out, images)] == [0, 1, 2]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ([], "empty"),
        ([[1, 2], [3]], "differ in shape"),
        (np.ones(5), r"float64 \[5\]"),
        (object(), "object"),
        (["a", 1], "U"),
    ],
)
def test_what_is_no_source_is_refused(source, cause, tmp_path):
    with pytest.raises(InputError, match=f"the source must be .*{cause}"):
        cluster(source, 1, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("bands", [2, 3, 5])
def test_arrays_of_several_types_or_sizes_keep_their_bands_as_one_array_does(bands):
    image = np.random.default_rng(0).integers(0, 256, (16, 16, bands), np.uint8)
    for other in (image, image / 255, image[:12]):
        images = open_inputs(resolve_source([image, other]), {}).images["train"]
        assert images.channels == bands
        assert ("bands" in describe_reading(images)) == (bands != 3)  # RGB keeps a published encoder's normalisation.
    assert open_inputs(resolve_source([image, image / 255]), {"bands": [1]}).images["train"].channels == 1
