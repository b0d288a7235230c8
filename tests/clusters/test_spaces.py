"""Rows that hold several feature spaces: which are clustered, and the encoders that make them."""

import json
import runpy

import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from cluster_cases import assert_no_local_path, assert_same_table, assigned, table, write_images
from PIL import Image
from sklearn.metrics import adjusted_rand_score
from sklearn.preprocessing import normalize

from commands import equipart
from equipart import Clusterer
from equipart.clusters import cluster, export, predict
from equipart.clusters.commands import encoders
from equipart.clusters.fit.spaces import find_spaces
from equipart.errors import InputError
from equipart.models.joined import end_to_end
from published import publish_dinov2

pytestmark = pytest.mark.usefixtures("quick")

GROUPS = np.arange(600) % 6


def space(groups, noise, seed):
    rng = np.random.default_rng(seed)
    return torch.tensor(np.eye(24)[groups] + rng.normal(0, noise, (len(groups), 24))).float()


@pytest.mark.parametrize("widths", [(5, 9), (30, 4, 17), (8, 8, 8, 8)])
def test_the_spaces_of_a_row_are_found_at_any_scale(widths):
    rows = end_to_end(torch.randn(20, sum(widths), generator=torch.Generator().manual_seed(0)).split(widths, 1))
    ends = np.cumsum(widths).tolist()
    expected = list(zip([0, *ends], ends, strict=False))
    assert find_spaces(rows) == find_spaces(rows * torch.logspace(-20, 20, 20)[:, None]) == expected


def test_other_rows_are_one_space():
    units = torch.nn.functional.normalize(space(GROUPS, 0.3, 0))
    one_hot = torch.eye(6)[GROUPS]
    for rows in (units, torch.cat([units, units], 1), torch.cat([one_hot, one_hot[:, :3]], 1)):
        assert find_spaces(rows) == [(0, rows.shape[1])]


def test_a_second_space_is_used_where_it_sharpens_the_groups_of_the_first():
    first, second = space(GROUPS, 0.36, 0), space(GROUPS, 0.2, 1)
    alone = adjusted_rand_score(GROUPS, Clusterer(6, 0).fit_predict(first))
    assert adjusted_rand_score(GROUPS, Clusterer(6, 0).fit_predict(end_to_end([first, second]))) > alone + 0.15


@pytest.mark.parametrize("count", [600, 60])
def test_a_second_space_with_other_groups_changes_nothing(count):
    first, backgrounds = space(GROUPS, 0.25, 0)[:count], space(np.arange(600) // 100, 0.05, 1)[:count]
    alone = Clusterer(6, 0).fit_predict(first)
    assert np.array_equal(Clusterer(6, 0).fit_predict(end_to_end([first, backgrounds])), alone)


def test_each_later_space_is_judged_by_itself(tmp_path, ranks):
    rows = end_to_end([space(GROUPS, 0.36, 0), space(np.arange(600) // 100, 0.05, 1), space(GROUPS, 0.2, 2)])
    np.save(tmp_path / "rows.npy", normalize(rows))
    assert cluster(tmp_path / "rows.npy", 6, tmp_path / "one")["spaces"] == [[0, 24], [48, 72]]
    ranks(3).run(cluster, tmp_path / "rows.npy", 6, tmp_path / "three")
    predict(tmp_path / "one", tmp_path / "rows.npy", tmp_path / "again.csv")
    for other in ("three/clusters.csv", "again.csv"):
        assert_same_table(tmp_path / "one/clusters.csv", tmp_path / other)

    np.save(tmp_path / "rows.npy", rows[:-5])
    assert cluster(tmp_path / "rows.npy", 6, tmp_path / "one")["spaces"] == [[0, 24], [48, 72]]


@pytest.fixture(scope="module")
def dinov2(tmp_path_factory):
    return publish_dinov2(tmp_path_factory.mktemp("hub"))


def prepared(photos, out, settings):
    pixels = np.stack([Image.open(photos / row["id"]) for row in table(out / "clusters.csv")]) / 255
    return ((pixels - settings["mean"]) / settings["std"]).transpose(0, 3, 1, 2).astype(np.float32)


@torch.no_grad()
def test_dinov2_gives_its_class_token_and_an_inner_layer(dinov2, photos, tmp_path):
    cluster(photos, 3, tmp_path, encoder=dinov2)
    exported = export(tmp_path)
    images = torch.tensor(
        prepared(photos, tmp_path, json.loads((exported / "encoder.json").read_text())["preprocessing"])
    )
    layers = transformers.AutoModel.from_pretrained(exported)(images, output_hidden_states=True)
    expected = [normalize(layers.pooler_output), normalize(layers.hidden_states[2][:, 1:].mean(1)) / 2]
    np.testing.assert_allclose(np.load(tmp_path / "embeddings.npy"), np.hstack(expected), atol=1e-5)


@pytest.mark.parametrize("flags", [{}, {"size": 16}, "the same"])
def test_a_folder_with_one_space_keeps_it(dinov2, photos, tmp_path, monkeypatch, encoded, flags):
    with monkeypatch.context() as patch:
        patch.setattr(encoders, "DEFAULT_POOLING", "pooler")
        cluster(photos, 3, tmp_path, encoder=dinov2)
    before = assigned(tmp_path / "clusters.csv")
    cluster(photos, 3, tmp_path, **({"encoder": dinov2} if flags == "the same" else flags))
    assert np.load(tmp_path / "embeddings.npy").shape == (30, 16) and encoded[1] == []
    assert assigned(tmp_path / "clusters.csv") == before


@pytest.mark.slow
@torch.no_grad()
def test_several_encoders_are_one_model_whose_exports_name_no_local_folder(dinov2, encoder, encoded, tmp_path):
    photos, out = write_images(tmp_path / "photos", [60, 40, 20]), tmp_path / "out"
    command = "cluster", photos, "--k", 3, "--out", out, "--encoder", dinov2, "--encoder", encoder
    assert equipart(*command, "--size", 8, "--size", 16)[0].status == 0
    features = np.load(out / "embeddings.npy")
    assert features.shape == (120, 16 + 16 + 128)
    cluster(photos, 3, tmp_path / "second", encoder=encoder, method="kmeans")
    np.testing.assert_allclose(2 * features[:, 32:], normalize(np.load(tmp_path / "second/embeddings.npy")), atol=1e-5)
    cluster(photos, 3, out, encoder=[dinov2, encoder])
    assert encoded[-1] == []

    clusters = list(assigned(out / "clusters.csv").values())
    for source in (photos, out / "embeddings.npy"):
        assert [row["cluster"] for row in predict(out, source)] == clusters
    session = onnxruntime.InferenceSession(export(out, format="onnx") / "model.onnx")
    images = prepared(photos, out, json.loads(session.get_modelmeta().custom_metadata_map["preprocessing"]))
    from_onnx = session.run(["features", "cluster"], {"images": images})
    assert from_onnx[1].tolist() == clusters
    encode, _ = runpy.run_path(export(out) / "load.py")["load"]()
    for again in (from_onnx[0], encode(torch.tensor(images))):
        np.testing.assert_allclose(again, features, atol=1e-4)
    assert_no_local_path(out / "export", tmp_path.parent)


def test_sizes_must_match_the_encoders(dinov2, photos, tmp_path):
    with pytest.raises(InputError, match="once for each"):
        cluster(photos, 3, tmp_path, encoder=[dinov2, dinov2], size=[8, 12, 16])
