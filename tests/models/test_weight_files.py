"""Others' weights give the network that they were trained as, or one line that says what to type."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import transformers
from omegaconf import OmegaConf
from safetensors.torch import load_file, save_file
from torch import nn

from commands import equipart
from equipart.clusters.export.networks import write_encoder
from equipart.errors import InputError
from equipart.models import Encoder, build_encoder, load_encoder, save_encoder
from equipart.models.encoder import join_encoders
from equipart.storage.tensor_file import with_prefix
from published import publish_dinov2
from small_runs import small_run, write_patterns

IMAGENET_MEAN = (0.485, 0.456, 0.406)
TINY = {"widths": [4, 8], "strides": [1, 2]}
SMALL_VIT = {"depth": 2, "embed_dim": 12, "num_heads": 2}


def from_file(content, folder, name, **options):
    torch.save(content, folder / "weights.pth")
    return build_encoder(name, weights=folder / "weights.pth", **{"size": 32} | options).eval()


def assert_same_features(actual, expected, size=32):
    images = torch.randn(2, 3, size, size)
    torch.testing.assert_close(actual.eval()(images), expected.eval()(images), atol=1e-5, rtol=1e-4)


def tiny():
    return build_encoder("tiny", size=32, **TINY).backbone


def vit(name="vit_small_patch16_224", **options):
    return timm.create_model(name, num_classes=0, dynamic_img_size=True, **SMALL_VIT | options)


@pytest.mark.parametrize(
    ("right", "other", "role"),
    [
        ("module.encoder_q.", "module.encoder_k.", "the query encoder"),
        ("module.base_encoder.", "momentum_encoder.", "the query encoder"),
        ("teacher.backbone.", "student.backbone.", "the teacher"),
        ("model.teacher_backbone.", "model.backbone.", "the teacher"),
        ("net.backbone.", "backbone_momentum.", "the network"),
    ],
)
def test_of_two_networks_in_a_file_the_evaluated_one_is_taken(tmp_path, right, other, role):
    networks = {other: tiny(), right: tiny()}
    state = {prefix + name: each for prefix, net in networks.items() for name, each in net.state_dict().items()}
    encoder = from_file({"state_dict": state}, tmp_path, "tiny", **TINY)
    assert_same_features(encoder, networks[right])
    assert encoder.origin == f"{role} in weights.pth"


def test_two_networks_without_roles_are_refused_until_one_is_named(tmp_path):
    first, second = tiny(), tiny()
    content = {"net_a": first.state_dict(), "net_b": second.state_dict()}
    with pytest.raises(InputError, match=r"several such networks.*\+encoder.weights_prefix='net_b\.'"):
        from_file(content, tmp_path, "tiny", **TINY)
    assert_same_features(from_file(content, tmp_path, "tiny", weights_prefix="net_b.", **TINY), second)
    assert_same_features(from_file(content | {"net_b": first.state_dict()}, tmp_path, "tiny", **TINY), first)


@pytest.mark.slow
def test_a_run_prints_which_network_it_took(tmp_path, capsys):
    networks = {role: build_encoder("tiny", channels=1, **TINY).backbone for role in ("student", "teacher")}
    torch.save({role: network.state_dict() for role, network in networks.items()}, tmp_path / "both.pth")
    small_run(write_patterns(tmp_path, 16), tmp_path / "run", f"encoder.weights={tmp_path}/both.pth", "train.epochs=1")
    assert "the teacher in both.pth" in capsys.readouterr().out
    assert load_encoder(tmp_path / "run").origin == "the teacher in both.pth"


VIT_LAYOUTS = {
    "mask token": lambda state: state | {"mask_token": torch.zeros(1, 12)},
    "decoder": lambda state: {"model": state | {"decoder_embed.weight": torch.zeros(8, 12)}},
    "nested": lambda state: {"epoch": 3, "nets": {"online": {"trunk": state}}},
    "compiled": lambda state: {name.replace(".attn", "._orig_mod.attn"): each for name, each in state.items()},
    "chunks": lambda state: {
        "teacher": {"backbone." + re.sub(r"blocks\.(\d+)", r"blocks.\1.\1", name): each for name, each in state.items()}
    },
}


@pytest.mark.parametrize("layout", VIT_LAYOUTS)
def test_a_vit_loads_from_its_authors_layouts(tmp_path, layout):
    network = vit("vit_small_patch14_dinov2", img_size=28)
    content = VIT_LAYOUTS[layout](network.state_dict())
    assert_same_features(from_file(content, tmp_path, "timm:vit_small_patch14_dinov2", **SMALL_VIT), network, 28)


def test_register_tokens_are_loaded_or_refused_but_never_dropped(tmp_path):
    network = vit("vit_small_patch14_reg4_dinov2", img_size=56)
    state = network.state_dict() | {"mask_token": torch.zeros(1, 12)}
    state["register_tokens"] = state.pop("reg_token")
    state["pos_embed"] = torch.cat([torch.zeros(1, 1, 12), state["pos_embed"]], dim=1)
    assert_same_features(from_file(state, tmp_path, "timm:vit_small_patch14_reg4_dinov2", **SMALL_VIT), network, 56)
    with pytest.raises(InputError, match="another architecture"):
        from_file(state, tmp_path, "timm:vit_small_patch14_dinov2", **SMALL_VIT)


@pytest.mark.parametrize("left_out", [(), ("fc",), ("maxpool", "fc")])
def test_a_resnet_loads_from_a_sequential_of_its_children(tmp_path, resnet, left_out):
    children = dict(resnet.named_children()) | {"fc": nn.Linear(4, 2)}
    state = nn.Sequential(*(child for name, child in children.items() if name not in left_out)).state_dict()
    assert_same_features(from_file(with_prefix("backbone.", state), tmp_path, "resnet18"), resnet)


def test_a_small_stem_is_inferred_unless_it_was_ruled_out(tmp_path, resnet):
    resnet.conv1, resnet.maxpool = nn.Conv2d(3, 4, 3, padding=1, bias=False), nn.Identity()
    save_encoder(from_file(resnet.state_dict(), tmp_path, "resnet18"), tmp_path / "encoder.safetensors")
    assert_same_features(load_encoder(tmp_path), resnet)
    with pytest.raises(InputError, match=r"needs \+\+encoder.small_stem=True"):
        from_file(resnet.state_dict(), tmp_path, "resnet18", small_stem=False)


def test_a_first_layer_for_one_channel_sees_grey(tmp_path, resnet):
    resnet.conv1 = nn.Conv2d(1, 4, 7, 2, 3, bias=False)
    encoder = from_file(resnet.state_dict(), tmp_path, "resnet18")
    grey = torch.randn(2, 1, 32, 32)
    torch.testing.assert_close(encoder(grey.expand(-1, 3, -1, -1)), resnet.eval()(grey))
    assert len(set(encoder.preprocessing.mean)) == len(set(encoder.preprocessing.std)) == 1


@pytest.mark.parametrize("trained", [{"img_size": 48}, {"img_size": 48, "patch_size": 8}])
def test_a_vits_size_and_patches_are_inferred(tmp_path, trained):
    network = vit(**trained)
    encoder = from_file(network.state_dict(), tmp_path, "timm:vit_small_patch16_224", size=None, **SMALL_VIT)
    assert encoder.preprocessing.size == 48
    assert_same_features(encoder, network, 48)


@pytest.mark.slow
def test_moco_v3s_small_vit_has_twelve_heads_wherever_it_goes(tmp_path):
    name, options = "timm:vit_small_patch16_224", {"depth": 1, "mlp_ratio": 0.1, "img_size": 32}
    network = vit(embed_dim=384, num_heads=12, **options)
    content = {"state_dict": with_prefix("module.base_encoder.", network.state_dict())}
    encoder = from_file(content, tmp_path, name, **options)
    assert "num_heads=12" in encoder.origin
    save_encoder(encoder, tmp_path / "encoder.safetensors")
    for each in (encoder, load_encoder(tmp_path), build_encoder(name, weights=tmp_path, **options)):
        assert each.backbone.blocks[0].attn.num_heads == 12
        assert_same_features(each, network)
    assert from_file(content, tmp_path, name, num_heads=6, **options).backbone.blocks[0].attn.num_heads == 6


@pytest.mark.parametrize("name", ["vit_tiny_patch16_224", "vit_base_patch32_224", "vit_huge_patch14_224"])
def test_any_plain_vit_without_its_classifier_takes_imagenets_statistics(tmp_path, name):
    encoder = from_file(vit(name).state_dict(), tmp_path, f"timm:{name}", **SMALL_VIT)
    assert encoder.preprocessing.mean == IMAGENET_MEAN


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("is_zipped", [True, False])
def test_numbers_beside_the_weights_load_and_other_objects_are_named(tmp_path, is_zipped):
    network = tiny()

    def load(**others):
        content = {"model": network.state_dict(), **others}
        torch.save(content, tmp_path / "weights.pth", _use_new_zipfile_serialization=is_zipped)
        return build_encoder("tiny", size=32, weights=tmp_path / "weights.pth", **TINY)

    assert_same_features(load(lr=np.float64(0.1), best=np.float32(1), epoch=np.int64(2), losses=np.ones(3)), network)
    with pytest.raises(InputError, match=r"holds a omegaconf\.\S*DictConfig.*weights_only=False"):
        load(config=OmegaConf.create({"lr": 0.1}))
    with pytest.raises(InputError, match="would run code"):
        load(other=Touches(tmp_path / "ran"))
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
def test_cluster_says_how_to_use_a_state_dict_and_that_works(tmp_path, resnet, monkeypatch):
    monkeypatch.chdir(write_patterns(tmp_path, 16))
    torch.save(resnet.state_dict(), "weights.pth")
    save_file(resnet.state_dict(), "weights.safetensors")
    with pytest.raises(InputError, match="does not say which network"):
        load_encoder("weights.safetensors")
    (ending,) = equipart("cluster", "train.npz", "--k", 2, "--out", "out", "--encoder", "weights.pth", cwd=tmp_path)
    assert ending.status and "Traceback" not in ending.output
    exec(re.search(r'python -c "(.*)"', ending.output)[1].replace("NAME", "resnet18"), {})
    assert_same_features(load_encoder("encoder.safetensors"), resnet)


@pytest.mark.slow
def test_a_hub_folder_that_leaves_weights_random_is_refused_and_loads_as_a_file(tmp_path):
    name = publish_dinov2(tmp_path / "hub")
    expected = build_encoder(name, pretrained=True)
    assert_same_features(build_encoder(name, weights=tmp_path / "hub/model.safetensors"), expected)
    state = {key: each.clone() for key, each in load_file(tmp_path / "hub/model.safetensors").items()}
    partial = {key: each for key, each in state.items() if not key.startswith("layernorm.")}
    for content in (partial, with_prefix("backbone.", state)):
        save_file(content, tmp_path / "hub/model.safetensors", {"format": "pt"})
        with pytest.raises(InputError, match="would stay random"):
            build_encoder(name, pretrained=True)
    assert_same_features(build_encoder(name, weights=tmp_path / "hub"), expected)


def test_a_classifier_without_a_pooler_is_the_same_encoder_each_time(tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.ViTForImageClassification(transformers.ViTConfig(**sizes, image_size=32))
    model.save_pretrained(tmp_path)
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(tmp_path)
    first, second = (build_encoder(f"hf:{tmp_path}", pretrained=True) for _ in range(2))
    torch.testing.assert_close(first.identity()[1], second.identity()[1])
    assert_same_features(build_encoder(f"hf:{tmp_path}", weights=tmp_path / "model.safetensors"), first)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["hf", "timm", "torchvision"])
def test_an_export_comes_back_as_weights_with_its_normalisation(tmp_path, resnet, family):
    names = {"timm": "timm:vit_small_patch16_224", "torchvision": "resnet18"}
    name = names.get(family) or publish_dinov2(tmp_path / "hub")
    options = SMALL_VIT if family == "timm" else {}
    encoder = build_encoder(name, size=32, pixel_mean=[0.1, 0.2, 0.3], **options).eval()
    (tmp_path / "export").mkdir()
    write_encoder(encoder, {}, tmp_path / "export")
    for weights in (tmp_path / "export", tmp_path / "export/model.safetensors"):
        again = build_encoder(name, weights=weights, **options)
        assert_same_features(again, encoder)
        assert again.preprocessing == encoder.preprocessing


def test_one_of_joined_encoders_brings_its_own_normalisation(tmp_path, resnet):
    small = build_encoder("tiny", size=16, pixel_mean=[0.1, 0.2, 0.3], **TINY)
    save_encoder(join_encoders([build_encoder("resnet18", size=32), small]), tmp_path / "encoder.safetensors")
    again = build_encoder("tiny", weights=tmp_path, **TINY)
    assert_same_features(again, small)
    assert again.preprocessing == small.preprocessing


def test_an_encoder_from_a_timm_repository_is_restored_without_it(tmp_path):
    network = timm.create_model("vit_small_patch16_224", img_size=32, **SMALL_VIT)
    config = {"architecture": "vit_small_patch16_224", "model_args": SMALL_VIT, "num_classes": 1000}
    config["pretrained_cfg"] = {"input_size": [3, 32, 32], "fixed_input_size": True, "classifier": "head"}
    (tmp_path / "hub").mkdir()
    (tmp_path / "hub/config.json").write_text(json.dumps(config))
    save_file(network.state_dict(), tmp_path / "hub/model.safetensors")
    save_encoder(build_encoder(f"timm:local-dir:{tmp_path}/hub", pretrained=True), tmp_path / "encoder.safetensors")
    shutil.rmtree(tmp_path / "hub")
    network.reset_classifier(0)
    assert_same_features(load_encoder(tmp_path), network)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "upstream", "options"),
    [
        ("vit_small_patch16_dinov3", "vit_small_patch16_dinov3", {"global_pool": "token"}),
        ("vit_base_patch32_clip_224.openai", "vit_base_patch32_clip_quickgelu_224", {}),
    ],
)
def test_dinov3_and_clip_compute_what_upstream_does_and_stored_ones_what_they_did(tmp_path, name, upstream, options):
    sizes = SMALL_VIT | {"embed_dim": 16}
    network, earlier = vit(upstream, **sizes | options), vit(name, **sizes)
    for weight in network.parameters():
        weight.data.normal_()
    earlier.load_state_dict(network.state_dict())
    encoder = from_file(network.state_dict(), tmp_path, f"timm:{name}", **sizes)
    assert_same_features(encoder, network, 64)
    description = encoder.describe() | {"architecture": {"name": f"timm:{name}", "options": sizes}}
    save_encoder(Encoder.restore(description, network.state_dict()), tmp_path / "encoder.safetensors")
    for stored in (load_encoder(tmp_path), build_encoder(f"timm:{name}", weights=tmp_path, **sizes)):
        assert_same_features(stored, earlier, 64)
    with pytest.raises(AssertionError):
        assert_same_features(earlier, network, 64)
