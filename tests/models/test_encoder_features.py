"""Each family gives the features that its weights were made for, and a stored encoder those that it gave before."""

import re
import runpy
from dataclasses import replace

import pytest
import timm
import torch
import torchvision
import transformers
from torch import nn

from equipart.clusters.export.networks import write_encoder
from equipart.errors import InputError
from equipart.models import Encoder, build_encoder, load_encoder, save_encoder
from equipart.storage import tensor_file
from equipart.storage.tensor_file import load_tensors, save_tensors
from equipart.training import compose_settings, train
from equipart_data import Preprocessing
from small_runs import write_patterns

IMAGENET_MEAN = (0.485, 0.456, 0.406)
VIT = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
VIT |= {"image_size": 32, "patch_size": 8}
CONFIGS = {
    "clip_vision_model": VIT,
    "siglip_vision_model": VIT,
    "beit": VIT,
    "convnext": {"hidden_sizes": [8, 8], "depths": [1, 1], "num_stages": 2},
    "vit_mae": VIT,
}
SMALL_TIMM = {"depth": 1, "embed_dim": 12, "num_heads": 2}


def publish(model_type, folder):
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(model_type, **CONFIGS[model_type]))
    model.save_pretrained(folder)
    geometry = {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}}
    transformers.BitImageProcessor(**geometry).save_pretrained(folder)
    return model.eval()


@pytest.mark.parametrize("model_type", CONFIGS)
def test_a_hugging_face_model_gives_its_pooled_output_wherever_it_goes(model_type, tmp_path):
    model = publish(model_type, tmp_path / "hub")
    images = torch.randn(2, 3, 32, 32)
    if model_type == "vit_mae":
        model.config.mask_ratio = 0.0
        expected = model(images).last_hidden_state[:, 0]
    else:
        expected = model(images).pooler_output
    encoder = build_encoder(f"hf:{tmp_path / 'hub'}", pretrained=True)
    assert encoder(torch.randn(2, 3, 16, 16)).shape == expected.shape
    encoder.eval()
    assert torch.equal(encoder(images), encoder(images))
    save_encoder(encoder, tmp_path / "encoder.safetensors")
    write_encoder(encoder, {}, tmp_path)
    exported, _ = runpy.run_path(str(tmp_path / "load.py"))["load"](tmp_path)
    for network in (encoder, load_encoder(tmp_path), exported):
        torch.testing.assert_close(network(images), expected, atol=1e-4, rtol=1e-4)


def test_vit_mae_gives_its_patch_tokens_in_order(tmp_path):
    model = publish("vit_mae", tmp_path)
    model.config.mask_ratio = 0.0
    images = torch.randn(2, 3, 32, 32)
    output = model(images)
    expected = output.last_hidden_state[:, 1:].take_along_dim(output.ids_restore[..., None], dim=1)
    encoder = build_encoder(f"hf:{tmp_path}", pretrained=True)
    encoder.enable_patches()
    torch.testing.assert_close(encoder.forward_patches(images)[1], expected, atol=1e-4, rtol=1e-4)


def stored_in_format_1(name, options, model):
    preprocessing = {"size": 32, "mean": [0.5] * 3, "std": [0.5] * 3}
    description = {"architecture": {"name": name, "options": options}, "preprocessing": preprocessing}
    return Encoder.restore(description, model.state_dict())


@pytest.mark.parametrize("model_type", ["clip_vision_model", "beit", "convnext", "vit_mae"])
def test_a_stored_encoder_keeps_its_pooling(model_type, tmp_path):
    model = publish(model_type, tmp_path)
    encoder = stored_in_format_1("hf:any", {"config": model.config.to_dict()}, model)
    images = torch.randn(2, 3, 32, 32)
    hidden = model(images).last_hidden_state
    if model_type == "vit_mae":  # Its centroids were fitted to masked images.
        assert encoder.backbone.config.mask_ratio == 0.75 and torch.equal(encoder(images), encoder(images))
    else:
        expected = {"beit": hidden[:, 0], "convnext": hidden.flatten(2).mean(2)}.get(model_type, hidden.mean(1))
        torch.testing.assert_close(encoder(images), expected)


def run_for(steps, data, run_dir, *overrides):
    small = ["method.hidden_dim=8", "method.dim=4", "method.prototypes=5", "eval.kmeans_restarts=1", "train.workers=0"]
    views = ["views.large.size=32", "views.small.count=0", "train.batch_size=8", "eval.every=0", "train.device=cpu"]
    where = ["data=arrays", f"data.root={data}", "preset=tiny", f"run_dir={run_dir}", f"train.max_steps={steps}"]
    return train(compose_settings([*where, *small, *views, *overrides]))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["hf", "timm"])
def test_a_resumed_run_keeps_its_pooling_and_normalisation(tmp_path, family):
    if family == "hf":
        publish("convnext", tmp_path / "hub")
        overrides = ["encoder=resnet18", f"encoder.name=hf:{tmp_path / 'hub'}"]
        todays, earlier = "pooler", "tokens"
    else:
        overrides = ["encoder=vit_small", *(f"+encoder.{key}={value}" for key, value in SMALL_TIMM.items())]
        todays, earlier = IMAGENET_MEAN, (0.5, 0.5, 0.5)

    def after(steps):
        run_for(steps, tmp_path, tmp_path / "run", *overrides)
        encoder = load_encoder(tmp_path / "run")
        return encoder.pooling if family == "hf" else encoder.preprocessing.mean

    write_patterns(tmp_path, 24)
    assert after(1) == after(2) == todays
    path = max(tmp_path.glob("run/checkpoints/step_*"))
    state, header = load_tensors(path, "checkpoint")
    # As the first release stored it. The last norm was not trained then, so the optimiser had no state for it.
    state = {key: value for key, value in state.items() if not re.match(r"optim.*backbone\.layernorm", key)}
    save_tensors(path, "checkpoint", state, header | {"encoder": None})
    assert after(3) == after(4) == earlier


@pytest.mark.slow
def test_vit_small_is_normalised_as_its_weights_expect(tmp_path):
    def mean(*overrides):
        settings = compose_settings(["encoder=vit_small", *overrides])
        return settings.encoder(size=32, **SMALL_TIMM).preprocessing.mean

    labelled = timm.create_model("vit_small_patch16_224", **SMALL_TIMM).state_dict()
    dino = {name: tensor for name, tensor in labelled.items() if not name.startswith("head.")}
    torch.save(labelled, tmp_path / "labelled.pth")
    torch.save(dino, tmp_path / "dino.pth")
    assert mean() == mean(f"encoder.weights={tmp_path / 'dino.pth'}") == IMAGENET_MEAN
    assert mean(f"encoder.weights={tmp_path / 'labelled.pth'}") == (0.5, 0.5, 0.5)
    assert mean("+encoder.pixel_mean=[0.1,0.2,0.3]") == (0.1, 0.2, 0.3)
    with pytest.raises(InputError, match=r"encoder\.pixel_std needs 3 values"):
        mean("+encoder.pixel_std=[0.1]")

    earlier = build_encoder("timm:vit_small_patch16_224", size=32, **SMALL_TIMM)
    earlier.preprocessing = replace(earlier.preprocessing, mean=(0.5,) * 3)
    save_encoder(earlier, tmp_path / "encoder.safetensors")
    assert mean(f"encoder.weights={tmp_path}") == (0.5, 0.5, 0.5)


def test_efficientnet_v2_l_takes_its_published_statistics(monkeypatch):
    small = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(3, 4, 1), nn.Flatten(), nn.Linear(4, 2))
    monkeypatch.setattr(torchvision.models, "get_model", lambda *_, **__: small)
    preprocessing = build_encoder("efficientnet_v2_l", pretrained=True).preprocessing
    assert preprocessing.mean == preprocessing.std == (0.5, 0.5, 0.5)


def test_a_timm_transformer_takes_crops_that_are_no_multiple_of_its_patches():
    encoder = build_encoder("timm:vit_small_patch14_dinov2", size=224, **SMALL_TIMM)
    assert encoder(torch.randn(2, 3, 96, 96)).shape == (2, 12)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["googlenet", "inception_v3"])
def test_published_inceptions_train_and_come_back_with_their_input_transform(name, tmp_path, monkeypatch):
    monkeypatch.setattr(nn.init, "trunc_normal_", lambda *_, **__: None)  # It is slow, and all weights are loaded.
    model = torchvision.models.get_model(name, init_weights=False, transform_input=True)
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.running_var.fill_(0.15)  # Keeps the signal alive through the random layers.
    monkeypatch.setattr(torchvision.models.WeightsEnum, "get_state_dict", lambda *_, **__: model.state_dict())
    encoder = build_encoder(name, size=96, pretrained=True).eval()
    save_encoder(encoder, tmp_path / "encoder.safetensors")
    torch.save(model.state_dict(), tmp_path / "published.pth")
    from_file = build_encoder(name, size=96, weights=tmp_path / "published.pth").eval()
    model.fc = nn.Identity()
    images = torch.randn(2, 3, 96, 96)
    with torch.no_grad():
        expected = model.eval()(images)
        model.transform_input = False
        assert not torch.allclose(model(images), expected, rtol=1e-3)
        assert torch.equal(load_encoder(tmp_path)(images), expected)
        assert torch.equal(from_file(images), expected)
        description = encoder.describe()
        description["architecture"] = {"name": name, "options": {}}  # as in format 1
        monkeypatch.setattr(tensor_file, "FORMAT_VERSION", 1)
        save_tensors(tmp_path / "encoder.safetensors", "encoder", model.state_dict(), description)
        assert torch.equal(load_encoder(tmp_path)(images), expected)
        assert encoder.train()(images).shape == expected.shape


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches = nn.Conv2d(3, 4, 16, 16)
        self.mask_token = nn.Parameter(torch.zeros(4))
        self.given_mask_token = nn.Parameter(torch.zeros(4))
        self.noise = nn.Linear(4, 4)
        self.classifier = nn.Linear(4, 2)

    def forward(self, images, mask=None):
        tokens = self.patches(images).flatten(2).mT
        if mask is not None:
            tokens = torch.where(mask, self.given_mask_token, tokens)
        if self.training:
            tokens = self.noise(torch.where(torch.rand(*tokens.shape[:2], 1) < 0.5, self.mask_token, tokens))
        return tokens.mean(1)


def test_only_a_wholly_idle_layer_of_a_users_encoder_is_frozen():
    backbone = Masked()
    random_state = torch.get_rng_state()
    encoder = Encoder(backbone, "own", {}, Preprocessing(32, [0] * 3, [1] * 3))
    assert torch.equal(torch.get_rng_state(), random_state)
    assert encoder.unused_parameters == ["classifier.bias", "classifier.weight"]
    encoder(torch.randn(8, 3, 32, 32)).sum().backward()
    without_gradient = [name for name, weight in backbone.named_parameters() if weight.grad is None]
    assert without_gradient == ["classifier.weight", "classifier.bias"]  # DDP waits for all others.
    assert backbone.mask_token.grad.any() and not backbone.given_mask_token.grad.any()


def test_a_mask_token_learns_and_what_is_frozen_is_named(tmp_path, capsys):
    run_for(
        2, write_patterns(tmp_path, 24), tmp_path / "run", "encoder=resnet18", f"encoder.name=class:{__name__}.Masked"
    )
    assert "frozen:    classifier, on which" in capsys.readouterr().out
    weights, _ = load_tensors(tmp_path / "run/encoder.safetensors", "encoder")
    assert weights["mask_token"].any()
