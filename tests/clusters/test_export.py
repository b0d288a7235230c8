import json
import os
import runpy
import shutil
import sys

import numpy as np
import pytest
import torch
from cluster_cases import assert_no_local_path, assigned, files_limited_to, pattern, table
from PIL import Image, ImageCms

from equipart.clusters import ClusterModel, cluster, export, predict
from equipart.errors import InputError
from equipart.models import build_encoder, save_encoder
from equipart_data import ImageBatch, load_folder

pytestmark = pytest.mark.usefixtures("quick")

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


def exported(encoder, folder, **options):
    ClusterModel(encoder.eval(), None, torch.eye(encoder.dim)[:2], **options).save(folder)
    return export(folder)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "crop"), [*((name, None) for name in FAMILIES), ("timm:test_resnet", 0.8), ("hf:resnet", 0.8)]
)
@torch.no_grad()
def test_an_exported_encoder_gives_the_same_features_without_equipart(name, crop, monkeypatch, tmp_path):
    library = {"timm": "timm", "hf": "transformers"}.get(name.partition(":")[0], "torchvision")
    library = pytest.importorskip(library)
    encoder = build_encoder(name, size=32, crop_fraction=crop, **FAMILIES[name]).eval()
    ClusterModel(encoder, None, torch.eye(encoder.dim)[:2]).save(tmp_path)
    out = export(tmp_path)
    assert len({path.stat().st_mode for path in out.iterdir()}) == 1
    assert_no_local_path(out, tmp_path)
    pictures = [Image.fromarray(pattern(kind, 0)).resize((60, 40)) for kind in range(3)]
    images = encoder.preprocessing(ImageBatch.of([np.asarray(picture) for picture in pictures]))
    expected = encoder(images)

    for module in [module for module in sys.modules if module.startswith("equipart")]:
        monkeypatch.setitem(sys.modules, module, None)  # Importing it now fails.
    encode, transform = runpy.run_path(out / "load.py")["load"]()
    torch.testing.assert_close(encode(images), expected, atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(encode(images[:1]), expected[:1], atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(torch.stack([transform(picture) for picture in pictures]), images, atol=1e-4, rtol=0)
    prepared = []
    if name.startswith("hf:"):
        prepared.append(library.AutoImageProcessor.from_pretrained(out)(pictures, return_tensors="pt").pixel_values)
    elif name.startswith("timm:"):
        model = library.create_model(f"local-dir:{out}", pretrained=True).eval()
        torch.testing.assert_close(model(images), expected)
        transform = library.data.create_transform(**library.data.resolve_model_data_config(model))
        prepared.append(torch.stack([transform(picture) for picture in pictures]))
    for theirs in prepared:
        assert (theirs - images).abs().mean() < 0.01  # They round to 8 bits after resizing.


@pytest.mark.slow
@pytest.mark.parametrize("reading", [{}, {"channels": 1}, {"background": "#204060"}], ids=str)
def test_the_exported_transform_gives_the_pixels_that_predict_sees(reading, tmp_path):
    photos = tmp_path / "photos"
    photos.mkdir()
    picture = Image.fromarray(np.hstack([pattern(0, 0), pattern(1, 0)]))
    alpha = picture.getchannel("R")
    turned = Image.Exif()
    turned[0x0112] = 6
    picture.save(photos / "turned.jpg", exif=turned)
    picture.convert("CMYK").save(photos / "cmyk.jpg")
    picture.convert("L").save(photos / "grey.png")
    picture.quantize(8).save(photos / "palette.png", transparency=1)
    Image.merge("RGBA", [*picture.split(), alpha]).save(photos / "transparent.png")
    Image.merge("RGBA", [*Image.new("RGB", picture.size, "white").split(), alpha]).save(photos / "icon.png")
    Image.fromarray(np.asarray(alpha).astype(np.uint16) * 9).save(photos / "deep.png")
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")
    picture.save(
        photos / "profile.png", icc_profile=swapped.replace(*(n.encode("utf-16-be") for n in ("sRGB", "sBGR")))
    )
    images = load_folder(photos, **reading).splits["train"].images
    encoder = build_encoder("tiny", size=24, channels=images.channels, **FAMILIES["tiny"])
    out = exported(encoder, tmp_path, reading=images.decoder.options())
    _, transform = runpy.run_path(out / "load.py")["load"]()
    assert len(images) == 8
    for index in range(len(images)):
        (expected,) = encoder.preprocessing(ImageBatch.of([images.read(index)]))
        with Image.open(images.path(index)) as file:
            assert (transform(file) - expected).abs().max() < 0.02, images.path(index).name  # an 8-bit level


@pytest.mark.slow
def test_the_exported_transform_reads_deep_images_as_predict_does_or_refuses(tmp_path):
    tifffile = pytest.importorskip("tifffile")
    (tmp_path / "deep").mkdir()
    path = tmp_path / "deep/0.tif"
    tifffile.imwrite(path, pattern(0, 0).astype(np.uint16) * 16, photometric="rgb")
    ranges = {"uint16x3": [[0, 4095], [100, 4095, 0.5], [0, 2047]]}
    images = load_folder(path.parent, value_range=ranges).splits["train"].images
    encoder = build_encoder("tiny", size=16, **FAMILIES["tiny"])
    _, transform = runpy.run_path(exported(encoder, tmp_path, reading=images.decoder.options()) / "load.py")["load"]()
    for values in (tifffile.imread(path), pattern(0, 0) / 255, pattern(0, 0).astype(np.float32)):
        (expected,) = encoder.preprocessing(ImageBatch.of([images.decoder(values)]))
        torch.testing.assert_close(transform(values), expected, atol=0.02, rtol=0)
    with Image.open(path) as file, pytest.raises(ValueError, match="give an array"):
        transform(file)
    with pytest.raises(ValueError, match="no range is stored for float64x3"):
        transform(pattern(0, 0) * 100.0)


@pytest.mark.slow
def test_timms_own_options_leave_no_path_and_no_need_of_their_file(tmp_path):
    timm = pytest.importorskip("timm")
    weights = tmp_path / "first.pth"
    torch.save(timm.create_model("test_resnet", num_classes=0).state_dict(), weights)
    options = {"checkpoint_path": str(weights), "pretrained_cfg_overlay": {"file": str(weights)}}
    (tmp_path / "out").mkdir()
    out = exported(build_encoder("timm:test_resnet", size=32, **options), tmp_path / "out")
    assert_no_local_path(out, tmp_path)
    weights.unlink()
    encode, _ = runpy.run_path(out / "load.py")["load"]()
    assert encode(torch.zeros(1, 3, 32, 32)).shape == (1, 96)


@pytest.mark.slow
@pytest.mark.parametrize("pretrained", [False, True])
def test_only_published_weights_are_exported_with_their_tag_and_licence(pretrained, monkeypatch, tmp_path):
    timm = pytest.importorskip("timm")
    monkeypatch.setattr(timm.models._builder, "load_pretrained", lambda *_, **__: None)
    name = "timm:vit_small_patch16_224"
    out = exported(build_encoder(name, size=32, depth=1, pretrained=pretrained), tmp_path)
    config = json.loads((out / "config.json").read_text())["pretrained_cfg"]
    credits = ("augreg_in21k_ft_in1k", "apache-2.0") if pretrained else (None, None)
    assert (config.get("tag"), config.get("license")) == credits
    origin = f"published for {name}" if pretrained else "random"
    assert origin in config["description"]
    assert json.loads((out / "encoder.json").read_text())["initial_weights"] == origin


@pytest.mark.slow
@pytest.mark.parametrize("name", ["timm:test_resnet", "timm:test_vit"])
@torch.no_grad()
def test_an_exported_timm_model_loads_in_transformers(name, tmp_path):
    pytest.importorskip("timm")
    transformers = pytest.importorskip("transformers")
    encoder = build_encoder(name, size=32)
    out = exported(encoder, tmp_path)
    strip = np.hstack([pattern(kind, 0) for kind in range(3)])
    images = encoder.preprocessing(ImageBatch.of([strip]))
    torch.testing.assert_close(transformers.AutoModel.from_pretrained(out)(images).pooler_output, encoder(images))
    theirs = transformers.AutoImageProcessor.from_pretrained(out)(Image.fromarray(strip)).pixel_values
    assert (theirs - images).abs().mean() < 0.01

    (tmp_path / "again").mkdir()  # A model from a local folder is exported without that folder's path.
    again = exported(build_encoder(f"timm:local-dir:{out}", pretrained=True), tmp_path / "again")
    assert_no_local_path(again, tmp_path)
    torch.testing.assert_close(runpy.run_path(again / "load.py")["load"]()[0](images), encoder(images))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"size": 32}, "conv1 = nn.Conv2d(3, 64, 3, padding=1, bias=False) and maxpool = nn.Identity()"),
        ({"size": 72, "channels": 5}, "5 input channels"),
    ],
)
def test_layers_that_torchvision_would_build_otherwise_are_said(options, said, tmp_path, capsys):
    exported(build_encoder("resnet18", **options), tmp_path)
    assert said in capsys.readouterr().out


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
def test_onnx_gives_the_merged_clusters_the_scores_and_the_marks(photos, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    torch.manual_seed(0)
    encoder = tmp_path / "encoder.safetensors"  # with more features than the outliers' sketch
    save_encoder(build_encoder("tiny", size=16, widths=[8, 32], strides=[2, 2], grid=4), encoder)
    cluster(photos, 3, tmp_path / "out", encoder=encoder, method="neighbours")
    (tmp_path / "out/names.csv").write_text("cluster,name\n1,both\n2,both\n")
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
    assert clusters.tolist() == [min(int(row["cluster"]), 1) for row in rows]
    assert json.loads(session.get_modelmeta().custom_metadata_map["names"]) == dict.fromkeys("12", "both")

    pictures = np.stack([pattern(kind, 77) for kind in range(6)])  # The last three are foreign.
    predicted = predict(tmp_path / "out", pictures)
    images = ((pictures / 255 - settings["mean"]) / settings["std"]).transpose(0, 3, 1, 2).astype(np.float32)
    *_, outlier_scores, marks = session.run(None, {"images": images})
    np.testing.assert_allclose(outlier_scores, [row["outlier_score"] for row in predicted], rtol=1e-3)
    assert marks.tolist() == [row["is_outlier"] for row in predicted] and marks[3:].all() and not marks[:3].all()
    assert session.run(["is_outlier"], {"images": images[-1:]})[0].tolist() == [True]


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


def test_links_follow_moved_images_and_a_table_corrected_in_a_spreadsheet(photos, out, tmp_path):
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
