import json
import subprocess
import sys

import numpy as np
import pytest
from cluster_cases import assigned, page_data, planted, table, write_images

from equipart.clusters import cluster, export, predict
from equipart.errors import InputError

pytestmark = pytest.mark.slow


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
def test_names_are_read_as_spreadsheets_save_them(content, photos, out):
    (out / "names.csv").write_bytes(content)
    assert {row["name"] for row in predict(out, photos)} == {"Caf\u00e9", None}


@pytest.mark.parametrize(("name", "encoding"), [("кошки", "cp1251"), ("ひまわり", "cp932")])
def test_names_are_read_in_excels_code_pages(name, encoding, photos, out):
    (out / "names.csv").write_bytes(f"cluster,name\r\n0,{name}\r\n".encode(encoding))
    assert {row["name"] for row in predict(out, photos)} == {name, None}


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


def test_the_onnx_model_merges_clusters(photos, out):
    onnxruntime = pytest.importorskip("onnxruntime")
    (out / "names.csv").write_text("cluster,name\n0,all\n1,all\n2,all\n")
    session = onnxruntime.InferenceSession(export(out, format="onnx") / "model.onnx")
    images = np.random.default_rng(0).normal(size=(64, 3, 16, 16)).astype(np.float32)
    assert set(session.run(["cluster"], {"images": images})[0]) == {0}
    assert json.loads(session.get_modelmeta().custom_metadata_map["names"]) == dict.fromkeys("012", "all")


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
    subprocess.run([sys.executable, "-m", "equipart", *arguments], check=True)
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
