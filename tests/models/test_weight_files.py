"""Others' weights give the network that they were trained as, or one line that says what to type."""

import json
import os
import re
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
import transformers
from omegaconf import OmegaConf
from safetensors.torch import load_file, save_file
from torch import nn

from commands import equipart
from equipart.clusters import cluster, export
from equipart.clusters.commands.encoders import NamedEncoder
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


class Calls:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


class Settings(dict):
    """As Lightning keeps its hyper-parameters."""


@pytest.mark.parametrize("is_zipped", [True, False])
def test_objects_beside_the_weights_are_named_and_never_run(tmp_path, capsys, is_zipped):
    network = tiny()

    def load(**others):
        content = Settings(model=network.state_dict(), **others)
        torch.save(content, tmp_path / "weights.pth", _use_new_zipfile_serialization=is_zipped)
        return build_encoder("tiny", size=32, weights=tmp_path / "weights.pth", **TINY)

    assert_same_features(load(lr=np.float64(0.1), best=np.float32(1), epoch=np.int64(2), losses=np.ones(3)), network)
    assert_same_features(load(config=OmegaConf.create({"lr": [0.1]}), folder=tmp_path), network)
    assert re.search(r"not read.*omegaconf\.\S*DictConfig", capsys.readouterr().out)
    ran = tmp_path / "ran"
    assert_same_features(load(a=Calls(exec, f"open({str(ran)!r}, 'w')")), network)
    assert "builtins.exec" in capsys.readouterr().out
    with pytest.raises(InputError, match=r"holds \w+\.mkdir.*would run code.*weights_only=False"):
        load(other=Calls(os.mkdir, str(ran)))
    with pytest.raises(InputError, match="would run code"):
        load(other=Calls(Path.touch, ran))
    assert not ran.exists()


def test_a_module_that_was_pickled_whole_gives_its_state_dict(tmp_path):
    network = tiny()
    network.register_buffer("scratch", torch.ones(3), persistent=False)
    assert_same_features(from_file(nn.ModuleDict({"trunk": network}), tmp_path, "tiny", **TINY), network)


def test_a_file_without_usable_weights_is_told_for_what_it_is(tmp_path):
    (tmp_path / "pointer.pth").write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(InputError, match="Git LFS"):
        build_encoder("tiny", weights=tmp_path / "pointer.pth")
    with pytest.raises(InputError, match="flattened shards"):
        from_file({"model": {"student.backbone._flat_param": torch.ones(9)}}, tmp_path, "tiny")
    with pytest.raises(InputError, match=r"holds torch\.int8"):
        from_file({name: each.to(torch.int8) for name, each in tiny().state_dict().items()}, tmp_path, "tiny", **TINY)


def perturbed(network):
    """No two tensors of a shape are alike, as new norms and biases are."""
    for tensor in network.state_dict().values():
        tensor += 0.2 * torch.rand_like(tensor) if tensor.is_floating_point() else 0
    return network.eval()


def respell(state, spellings):
    for pattern, replacement in spellings.items():
        state = {re.sub(pattern, replacement, name): tensor for name, tensor in state.items()}
    return dict(sorted(state.items()))  # as in safetensors, where block 10 comes before block 2


DEEP_VIT = {"depth": 11, "embed_dim": 8, "num_heads": 2, "mlp_ratio": 1, "img_size": 32}  # All matrices are square.
HF_VIT = {"num_hidden_layers": 11, "hidden_size": 8, "num_attention_heads": 2, "image_size": 32, "layer_norm_eps": 1e-6}


@pytest.mark.parametrize("library", ["torchvision", "transformers", "mmpretrain", "fsdp"])
def test_a_vit_from_another_library_is_the_same_network_in_timm(tmp_path, library):
    if library == "torchvision":
        network = perturbed(torchvision.models.VisionTransformer(32, 16, 11, 2, 8, 8))
        state = respell(network.state_dict(), {})
        network.heads = nn.Identity()
    elif library == "transformers":
        config = HF_VIT | {"model_type": "vit", "intermediate_size": 8}
        network = perturbed(build_encoder("hf:any", size=32, config=config))
        state = respell(network.saved_weights(), {"^": "vit."})
    else:
        network = perturbed(vit(**DEEP_VIT))
        mm = {"^blocks": "layers", "^norm": "ln1", "norm": "ln", "mlp.fc1": "ffn.layers.0.0", "mlp.fc2": "ffn.layers.1"}
        fsdp = {r"blocks\.(\d+)": lambda match: f"blocks.{int(match[1]) // 4}._fsdp_wrapped_module.{match[1]}"}
        spellings = mm | {"embed.proj": "embed.projection"} if library == "mmpretrain" else fsdp
        state = respell(network.state_dict(), spellings | {"^": "backbone."})
    assert_same_features(from_file(state, tmp_path, "timm:vit_small_patch16_224", **DEEP_VIT), network)
    del state[next(name for name in state if re.search(r"[._]5\..*bias", name))]
    with pytest.raises(InputError, match="is missing"):
        from_file(state, tmp_path, "timm:vit_small_patch16_224", **DEEP_VIT)


def test_a_teacher_from_dinov2s_code_loads_into_transformers_and_into_a_plain_vit(tmp_path, capsys):
    network = perturbed(vit(init_values=1.0, patch_size=16, **DEEP_VIT))
    state = respell(network.state_dict(), {r"blocks\.(\d+)": r"blocks.0.\1", "^": "backbone."})
    state |= {"backbone.mask_token": torch.ones(1, 8), "dino_head.mlp.0.weight": torch.ones(4, 8)}
    content = {"student": {name: each * 2 for name, each in state.items()}, "teacher": state}
    config = HF_VIT | {"model_type": "dinov2", "mlp_ratio": 1, "patch_size": 16}
    assert_same_features(from_file(content, tmp_path, "hf:any", config=config), network)
    said = capsys.readouterr().out
    assert f"the teacher in {tmp_path}/weights.pth: {len(state) - 1} tensors under teacher.backbone\n" in said
    assert f"left over: student.* ({len(state)}), teacher.dino_head.* (1)\n" in said
    assert_same_features(from_file(content, tmp_path, "timm:vit_small_patch16_224", **DEEP_VIT), network)
    assert re.search(r"inferred: +init_values.*\n.*num_heads=2", capsys.readouterr().out)


def test_a_vit_that_mae_fine_tuned_pools_its_patches(tmp_path):
    network = perturbed(timm.create_model("vit_small_patch16_224", global_pool="avg", **SMALL_VIT, img_size=32))
    encoder = from_file({"model": network.state_dict()}, tmp_path, "timm:vit_small_patch16_224", **SMALL_VIT)
    network.reset_classifier(0)
    assert_same_features(encoder, network)
    assert encoder.preprocessing.mean == IMAGENET_MEAN


@pytest.mark.parametrize("prefix", ["module.visual.", "image_tower."])
def test_the_image_half_of_open_clip_loads_through_timms_converter(tmp_path, capsys, prefix):
    network = perturbed(vit("vit_base_patch32_clip_224", img_size=32))
    spellings = {"^blocks": "transformer.resblocks", "norm_pre": "ln_pre", "^norm": "ln_post", "norm": "ln_"}
    spellings |= {"patch_embed.proj": "conv1", r"qkv\.": "in_proj_", "attn.proj": "attn.out_proj"}
    state = respell(network.state_dict(), spellings | {"fc1": "c_fc", "fc2": "c_proj"})
    state |= {"class_embedding": state.pop("cls_token")[0, 0], "positional_embedding": state.pop("pos_embed")[0]}
    content = with_prefix(prefix, state | {"proj": torch.ones(12, 4)}) | {"logit_scale": torch.ones(())}
    encoder = from_file(content, tmp_path, "timm:vit_base_patch32_clip_224", img_size=32, **SMALL_VIT)
    assert_same_features(encoder, network)
    assert f"left over: {prefix}proj, logit_scale\n" in capsys.readouterr().out


def test_a_bias_that_timms_converter_would_drop_must_be_zero(tmp_path):
    name, sizes = "vit_small_patch16_dinov3", SMALL_VIT | {"embed_dim": 16}
    network = perturbed(vit(name, global_pool="token", **sizes))
    state = respell(network.state_dict(), {r"gamma_(\d)": r"ls\1.gamma", "reg_token": "storage_tokens"})
    bias = state["blocks.1.attn.qkv.bias"] = torch.zeros(48)
    assert_same_features(from_file(state, tmp_path, f"timm:{name}", **sizes), network)
    bias += 1
    with pytest.raises(InputError, match="another architecture"):
        from_file(state, tmp_path, f"timm:{name}", **sizes)


def test_a_head_of_any_name_is_left_over_and_a_further_layer_is_refused(tmp_path, resnet):
    head = with_prefix("expander.", nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)).state_dict())
    assert_same_features(from_file(resnet.state_dict() | head, tmp_path, "resnet18"), resnet)
    layers = {"layer5.": nn.Conv2d(4, 4, 1), "layer4.1.": nn.Linear(4, 4), "last_norm.": nn.BatchNorm2d(4)}
    for prefix, layer in layers.items():
        with pytest.raises(InputError, match=f"{prefix}weight has no place"):
            from_file(resnet.state_dict() | with_prefix(prefix, layer.state_dict()), tmp_path, "resnet18")


def test_a_student_is_taken_if_its_teacher_is_another_network(tmp_path):
    student, teacher = tiny(), build_encoder("tiny", **TINY | {"widths": [8, 8]}).backbone
    encoder = from_file({"teacher": teacher.state_dict(), "student": student.state_dict()}, tmp_path, "tiny", **TINY)
    assert_same_features(encoder, student)
    assert encoder.origin == "the student in weights.pth"


def test_the_padding_of_a_small_stem_is_said_and_stays_with_the_weights(tmp_path, resnet, capsys):
    resnet.conv1, resnet.maxpool = nn.Conv2d(3, 4, 3, padding=2, bias=False), nn.Identity()
    from_file(resnet.state_dict(), tmp_path, "resnet18")
    assert "stem_padding=1" in capsys.readouterr().out
    write_encoder(from_file(resnet.state_dict(), tmp_path, "resnet18", stem_padding=2), {}, tmp_path)
    exported = runpy.run_path(tmp_path / "load.py")["load"]()[0]
    for again in (exported, load_encoder(tmp_path), build_encoder("resnet18", weights=tmp_path)):
        assert_same_features(again, resnet)


@pytest.mark.slow
def test_cluster_takes_a_state_dict_whose_architecture_is_sure_and_its_export_tells_the_origin(tmp_path):
    network = torchvision.models.resnet18()
    network.conv1, network.maxpool, network.fc = (
        nn.Conv2d(3, 64, 3, padding=1, bias=False),
        nn.Identity(),
        nn.Identity(),
    )
    file = tmp_path / "<b>`my\n.ckpt"
    torch.save({"state_dict": with_prefix("backbone.", nn.Sequential(*network.children()).state_dict())}, file)
    cluster(write_patterns(tmp_path, 8) / "train.npz", 2, tmp_path / "out", encoder=file, size=16, precision="fp32")
    exported = export(tmp_path / "out")
    assert_same_features(NamedEncoder.of(str(exported)).stored.encoder, network, 16)
    card = (exported / "README.md").read_text()
    assert "- Initial weights: `the network in <b>?my?.ckpt, small_stem=True`\n" in card
    assert "trained" not in card
    with pytest.raises(InputError, match=r"another architecture than tiny.*it holds resnet18"):
        build_encoder("tiny", weights=file)


@pytest.mark.slow
def test_a_runs_card_has_its_training_and_whatever_starts_from_it_its_first_weights(tmp_path):
    name = publish_dinov2(tmp_path / "hub")
    (tmp_path / "first").mkdir()
    save_encoder(build_encoder(name, pretrained=True), tmp_path / "first/encoder.safetensors")
    began = "the network in first/encoder.safetensors, which began as: published for hf:hub"
    assert build_encoder(name, weights=tmp_path / "first").origin == began
    assert NamedEncoder.of(str(tmp_path / "first/encoder.safetensors")).stored.encoder.origin == began

    small_run(write_patterns(tmp_path, 16), tmp_path / "run", "train.max_steps=1")
    exported = export(tmp_path / "run")
    assert "- Initial weights: `random`\n- Then trained: 1 step(s) of `SwAV`" in (exported / "README.md").read_text()
    run, again = (NamedEncoder.of(str(each)).stored.encoder for each in (tmp_path / "run", exported))
    assert run.origin == "the network in run/model.safetensors, which began as: random"
    torch.testing.assert_close(again.identity()[1], run.identity()[1])


def test_a_hubs_folder_is_named_by_its_config_and_read_from_shards_with_its_normalisation(tmp_path):
    name = publish_dinov2(tmp_path)
    assert NamedEncoder.of(str(tmp_path)).spec == name
    expected = build_encoder(name, pretrained=True)
    expected.backbone.save_pretrained(tmp_path / "shards", max_shard_size="20KB")
    shutil.copy(tmp_path / "preprocessor_config.json", tmp_path / "shards")
    sizes = {"embed_dim": 16, "depth": 3, "num_heads": 2}
    encoder = build_encoder("timm:vit_small_patch16_224", weights=tmp_path / "shards", **sizes)
    assert_same_features(encoder, expected, 16)
    assert encoder.preprocessing.mean == expected.preprocessing.mean != IMAGENET_MEAN

    config = json.loads((tmp_path / "config.json").read_text())
    shallower = {key: value for key, value in config.items() if not key.startswith(("out_", "stage_"))}
    (tmp_path / "config.json").write_text(json.dumps(shallower | {"num_hidden_layers": 2}))
    with pytest.raises(InputError, match="describes another network"):
        build_encoder(name, pretrained=True)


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
        assert_same_features(load_encoder(weights), encoder)


def test_one_of_joined_encoders_brings_its_own_normalisation(tmp_path, resnet):
    small = build_encoder("tiny", size=16, pixel_mean=[0.1, 0.2, 0.3], **TINY)
    save_encoder(join_encoders([build_encoder("resnet18", size=32), small]), tmp_path / "encoder.safetensors")
    again = build_encoder("tiny", weights=tmp_path, **TINY)
    assert_same_features(again, small)
    assert again.preprocessing == small.preprocessing


def test_an_export_of_joined_encoders_opens_and_has_a_card_for_each(tmp_path, resnet):
    parts = [build_encoder(publish_dinov2(tmp_path / "hub"), pretrained=True), build_encoder("resnet18", size=16)]
    out = tmp_path / "export"
    out.mkdir()
    write_encoder(join_encoders(parts), {}, out, "9 steps")
    assert_same_features(load_encoder(out), join_encoders(parts), 16)
    cards = [(out / folder / "README.md").read_text() for folder in ("", "0", "1")]
    assert ["9 steps" in card for card in cards] == [True, False, True]
    assert "`published for hf:hub`" in cards[0] and str(tmp_path) not in "".join(cards)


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


@pytest.mark.parametrize("table", ["rel_pos_bias.relative_position_bias_table", "registers"])
def test_a_table_beside_the_network_is_not_taken_for_a_head(tmp_path, table):
    with pytest.raises(InputError, match=f"{table} has no place"):
        from_file(tiny().state_dict() | {table: torch.randn(4, 8)}, tmp_path, "tiny", **TINY)


def test_a_typed_prefix_is_found_at_any_depth_and_without_wrappers(tmp_path):
    student = tiny()
    networks = {"student": with_prefix("module.backbone.", student.state_dict()), "teacher": tiny().state_dict()}
    for prefix in ("student", "student.backbone"):
        loaded = from_file({"state_dict": networks}, tmp_path, "tiny", weights_prefix=prefix, **TINY)
        assert_same_features(loaded, student)
    with pytest.raises(InputError, match=r"has no pupil, but .*state_dict\.student"):
        from_file({"state_dict": networks}, tmp_path, "tiny", weights_prefix="pupil", **TINY)


def test_a_hub_folder_states_its_heads_and_colours(tmp_path):
    for heads in (3, 6):
        sizes = {"hidden_size": 12, "intermediate_size": 48, "num_hidden_layers": 1, "image_size": 32}
        config = transformers.ViTConfig(num_attention_heads=heads, **sizes)
        transformers.ViTModel(config).save_pretrained(tmp_path / str(heads))
        processor = transformers.ViTImageProcessor(size={"height": 32, "width": 32}, image_mean=[heads / 10] * 3)
        processor.save_pretrained(tmp_path / str(heads))
    with pytest.raises(InputError, match=r"is for 6 attention heads, and hf:.* has 3"):
        build_encoder(f"hf:{tmp_path / '3'}", weights=tmp_path / "6")
    shutil.copy(tmp_path / "3/config.json", tmp_path / "6")
    assert build_encoder(f"hf:{tmp_path / '3'}", weights=tmp_path / "6").preprocessing.mean == (0.6, 0.6, 0.6)
