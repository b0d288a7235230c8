import json
import os
import runpy
import shutil
import sys

import numpy as np
import pytest
import torch
from cluster_cases import assigned, files_limited_to, pattern, table
from PIL import Image

from equipart.clusters import ClusterModel, cluster, export
from equipart.errors import InputError
from equipart.models import build_encoder
from equipart_data import ImageBatch

SMALL_VIT = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 64, "patch_size": 16}
FAMILIES = {
    "tiny": {"widths": [4], "strides": [1]},
    "resnet18": {},
    "timm:test_resnet": {},
    "timm:test_vit": {},
    "hf:dinov2": {"config": {"model_type": "dinov2", **SMALL_VIT}},
    "hf:vit": {"config": {"model_type": "vit", "intermediate_size": 16, **SMALL_VIT}},
    "hf:resnet": {"config": {"model_type": "resnet", "embedding_size": 4, "hidden_sizes": [8], "depths": [1]}},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
@torch.no_grad()
def test_an_exported_encoder_gives_the_same_features_without_equipart(name, monkeypatch, tmp_path):
    library = {"timm": "timm", "hf": "transformers"}.get(name.partition(":")[0], "torchvision")
    library = pytest.importorskip(library)
    encoder = build_encoder(name, size=32, **FAMILIES[name]).eval()
    ClusterModel(encoder, None, torch.eye(encoder.dim)[:2]).save(tmp_path)
    out = export(tmp_path)
    assert len({path.stat().st_mode for path in out.iterdir()}) == 1
    pictures = [Image.fromarray(pattern(kind, 0)).resize((60, 40)) for kind in range(3)]
    images = encoder.preprocessing(ImageBatch.of([np.asarray(picture) for picture in pictures]))
    expected = encoder(images)

    for module in [module for module in sys.modules if module.startswith("equipart")]:
        monkeypatch.setitem(sys.modules, module, None)  # Importing it now fails.
    encode, transform = runpy.run_path(out / "load.py")["load"]()
    torch.testing.assert_close(encode(images), expected, atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(encode(images[:1]), expected[:1], atol=1e-5, rtol=1e-4)
    prepared = [torch.stack([transform(picture) for picture in pictures])]
    if name.startswith("hf:"):
        prepared.append(library.AutoImageProcessor.from_pretrained(out)(pictures, return_tensors="pt").pixel_values)
    elif name.startswith("timm:"):
        model = library.create_model(f"local-dir:{out}", pretrained=True).eval()
        torch.testing.assert_close(model(images), expected)
        transform = library.data.create_transform(**library.data.resolve_model_data_config(model))
        prepared.append(torch.stack([transform(picture) for picture in pictures]))
    for theirs in prepared:
        assert (theirs - images).abs().mean() < 0.01  # They round to 8 bits after resizing.


@pytest.mark.parametrize("name", ["tiny", "hf:dinov2"])
def test_a_full_disk_is_named_and_leaves_no_half_export(name, tmp_path):
    pytest.importorskip("transformers")
    encoder = build_encoder(name, size=32, **FAMILIES[name])
    ClusterModel(encoder, None, torch.eye(encoder.dim)[:2]).save(tmp_path)
    with pytest.raises(OSError, match="too large") as caught, files_limited_to(3000):
        export(tmp_path)
    assert str(tmp_path / "export/encoder") in str(caught.value)
    assert not any((tmp_path / "export").iterdir())


@pytest.mark.slow
def test_onnx_gives_the_clusters_and_scores(photos, encoder, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    cluster(photos, 3, tmp_path / "out", encoder=encoder, method="neighbours")
    path = export(tmp_path / "out", format="onnx") / "model.onnx"
    onnx = pytest.importorskip("onnx")
    types = {value.type.tensor_type.elem_type for value in onnx.load(path).graph.value_info}
    assert onnx.TensorProto.FLOAT in types and onnx.TensorProto.DOUBLE not in types
    session = runtime.InferenceSession(path)
    settings = json.loads(session.get_modelmeta().custom_metadata_map["preprocessing"])
    rows = table(tmp_path / "out/clusters.csv")
    pixels = np.stack([Image.open(photos / row["id"]) for row in rows]) / 255
    images = ((pixels - settings["mean"]) / settings["std"]).transpose(0, 3, 1, 2).astype(np.float32)
    features, clusters, scores = session.run(["features", "cluster", "score"], {"images": images})
    np.testing.assert_allclose(features, np.load(tmp_path / "out/embeddings.npy"), atol=1e-5)
    np.testing.assert_allclose(scores, [float(row["score"]) for row in rows], atol=1e-4)
    assert clusters.tolist() == [int(row["cluster"]) for row in rows]


def test_every_image_gets_its_own_link_whatever_its_name(photos, encoder, tmp_path):
    names = ["0.png", "0.PNG", "0~2.png", "=1+1.png", 'a,"é" <b>.png', os.fsdecode(b"caf\xe9.png"), "x" * 251 + ".png"]
    for name in names:
        shutil.copy(photos / "kind0/0.png", photos / name)
    out = tmp_path / "out"
    cluster(photos, 3, out, encoder=encoder)
    clusters = assigned(out / "clusters.csv")
    assert {"./=1+1.png", 'a,"é" <b>.png'} <= clusters.keys()
    links = list(export(out, format="folders").glob("*/*"))
    assert sorted(link.resolve() for link in links) == sorted(photos.resolve().rglob("*.*"))
    assert len({str(link).lower() for link in links}) == 37
    for link in links:
        assert link.parent.name == link.resolve().parent.name.replace("photos", "0")[-1]
    with pytest.raises(InputError, match="overwrites nothing"):
        export(out, format="folders")
    with pytest.raises(InputError, match="inside the source"):
        export(out, format="folders", out=photos / "links")


def test_links_follow_moved_images_and_a_table_corrected_in_a_spreadsheet(photos, encoder, tmp_path):
    out = tmp_path / "out"
    cluster(photos, 3, out, encoder=encoder)
    (out / "clusters.csv").write_text(
        "id;cluster;score\r\nkind0/1.png;12;0,9\r\nkind1/1.png;3;1\r\n;;\r\n", "utf-8-sig"
    )
    moved = photos.rename(tmp_path / "moved")
    with pytest.raises(InputError, match="--root"):
        export(out, format="folders")
    links = export(out, format="folders", root=moved)
    found = {str(link.relative_to(links)): link.readlink() for link in links.glob("*/*")}
    assert found == {"12/1.png": moved / "kind0/1.png", "03/1.png": moved / "kind1/1.png"}


@pytest.mark.parametrize(
    ("format", "message"), [("encoder", "no encoder"), ("folders", "not files"), ("zip", "must be")]
)
def test_what_cannot_be_exported_is_refused(format, message, tmp_path):
    np.save(tmp_path / "rows.npy", np.eye(3))
    cluster(tmp_path / "rows.npy", 2, tmp_path)
    with pytest.raises(InputError, match=message):
        export(tmp_path, format=format)
    assert not (tmp_path / "export").exists()
