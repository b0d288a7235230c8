import argparse
import collections
from collections import OrderedDict

import pytest
import torch
import transformers
from safetensors.torch import load_file

from equipart.common.precision import Precision
from equipart.errors import InputError
from equipart.models import Encoder, build_encoder, load_encoder, save_encoder
from equipart.models.inference import for_inference
from equipart_data import Preprocessing

pytestmark = pytest.mark.slow

SMALL_VIT = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}
FAMILIES = {
    "tiny": {},
    "resnet18": {},
    "mobilenet_v3_small": {},
    "timm:test_resnet": {},
    "timm:test_vit": {},
    "hf:dinov2": {"config": {"model_type": "dinov2", **SMALL_VIT}},
    "hf:vit": {"config": {"model_type": "vit", "intermediate_size": 16, **SMALL_VIT}},
    "hf:resnet": {"config": {"model_type": "resnet", "embedding_size": 4, "hidden_sizes": [8], "depths": [1]}},
}


@pytest.mark.parametrize("name", FAMILIES)
def test_an_encoder_takes_any_crop_size_and_comes_back_from_its_file(name, tmp_path):
    encoder = build_encoder(name, size=64, **FAMILIES[name])
    for rows, size in [(2, 64), (3, 32), (0, 32)]:
        encoder.zero_grad()
        features = encoder(torch.randn(rows, 3, size, size))
        features.sum().backward()
        assert features.shape == (rows, encoder.dim)
        assert all(weight.grad is not None for weight in encoder.parameters() if weight.requires_grad)
    save_encoder(encoder, tmp_path / "encoder.safetensors")
    restored, images = load_encoder(tmp_path), torch.randn(2, 3, 64, 64)
    assert torch.equal(restored(images), encoder.eval()(images))
    assert restored.preprocessing == encoder.preprocessing


@pytest.mark.parametrize("name", FAMILIES)
def test_an_encoder_with_bf16_weights_gives_nearly_the_same_features(name, request):
    if name == "resnet18":  # Most processors are slow in bf16.
        request.getfixturevalue("resnet")
    encoder, images = build_encoder(name, size=32, **FAMILIES[name]).eval(), torch.randn(2, 3, 32, 32)
    with torch.no_grad():
        exact = encoder(images)
        precision = Precision.choose("bf16", torch.device("cpu"))
        converted = for_inference(encoder, precision)
        with precision.autocast():
            fast = converted(images.bfloat16())
        assert torch.equal(encoder(images), exact)
    assert (fast - exact).norm() < 0.05 * exact.norm()


def test_freezing_counts_blocks_from_the_input(resnet):
    encoder = build_encoder("resnet18")
    encoder.freeze(0.5)
    trained = {name.partition(".")[0] for name, weight in encoder.backbone.named_parameters() if weight.requires_grad}
    assert trained == {"layer3", "layer4"}


def test_a_network_without_numbered_blocks_is_frozen_by_layers():
    layers = OrderedDict(first=torch.nn.Conv2d(3, 4, 8), flat=torch.nn.Flatten(), last=torch.nn.Linear(4, 4))
    encoder = Encoder(torch.nn.Sequential(layers), "own", {}, Preprocessing(8, [0] * 3, [1] * 3))
    encoder.freeze(0.5)
    assert [weight.requires_grad for weight in encoder.parameters()] == [False, False, True, True]


def test_a_hugging_face_model_brings_its_weights_and_preprocessing(tmp_path):
    """Run from the repository root, where transformers takes the folder `datasets/` for an installed package."""
    model = transformers.Dinov2Model(transformers.Dinov2Config(**SMALL_VIT)).eval()
    model.save_pretrained(tmp_path)
    geometry = {"size": {"shortest_edge": 40}, "crop_size": {"height": 32, "width": 32}, "resample": 3}
    transformers.BitImageProcessor(image_mean=[0.1, 0.2, 0.3], **geometry).save_pretrained(tmp_path)
    encoder, images = build_encoder(f"hf:{tmp_path}", pretrained=True).eval(), torch.randn(2, 3, 32, 32)
    torch.testing.assert_close(encoder(images), model(images).pooler_output)
    expected = encoder.preprocessing
    assert (expected.size, expected.crop_fraction, expected.interpolation) == (32, None, "bicubic")
    assert list(expected.mean) == [0.1, 0.2, 0.3]


def prefixed(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


@pytest.mark.parametrize("layout", ["bare", "module", "swav"])
def test_weights_in_any_usual_layout_give_the_same_features(resnet, tmp_path, layout):
    resnet.eval().fc = torch.nn.Linear(4, 2)
    state = resnet.state_dict()
    headless = {name: tensor for name, tensor in state.items() if not name.startswith("fc.")}
    swav = prefixed(
        "module.", headless | {"projection_head.0.weight": torch.ones(1), "prototypes.weight": torch.ones(1)}
    )
    content = {
        "bare": state,
        "module": prefixed("module.", state),
        "swav": {"state_dict": swav, "args": argparse.Namespace()},
    }
    torch.save(content[layout], tmp_path / "weights.pth")
    encoder, images = build_encoder("resnet18", weights=tmp_path / "weights.pth").eval(), torch.randn(1, 3, 32, 32)
    torch.testing.assert_close(resnet.fc(encoder(images)), resnet(images))
    assert encoder.preprocessing.std[0] == (0.228 if layout == "swav" else 0.229)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: {}, "conv1.weight is missing"),
        (lambda state: state | {"conv1.weight": torch.ones(4, 3, 5, 5)}, r"conv1.weight has shape \[4, 3, 5, 5\]"),
        (lambda state: state | {"layer1.2.conv1.weight": torch.ones(1)}, "layer1.2.conv1.weight has no place"),
        (lambda state: torch.nn.Linear(1, 1), "another architecture"),
        (lambda state: collections.deque([state]), "cannot read .* as plain tensors.*deque"),
    ],
)
def test_other_weights_are_refused(resnet, tmp_path, change, message):
    torch.save(change(resnet.state_dict()), tmp_path / "weights.pth")
    with pytest.raises(InputError, match=message):
        build_encoder("resnet18", weights=tmp_path / "weights.pth")


def test_the_stored_encoder_is_bare_and_keeps_its_stem(resnet, tmp_path):
    save_encoder(build_encoder("resnet18", size=32), tmp_path / "encoder.safetensors")
    assert load_file(tmp_path / "encoder.safetensors")["conv1.weight"].shape == (4, 3, 3, 3)
    assert build_encoder("resnet18", size=224, weights=tmp_path).backbone.conv1.kernel_size == (3, 3)


def test_a_frozen_part_of_an_own_encoder_stays_in_evaluation_mode():
    frozen, learning = torch.nn.BatchNorm2d(3).requires_grad_(False).eval(), torch.nn.BatchNorm2d(3)
    backbone = torch.nn.Sequential(frozen, learning, torch.nn.Flatten())
    Encoder(backbone, "own", {}, Preprocessing(2, [0] * 3, [1] * 3)).train()(torch.randn(4, 3, 2, 2))
    assert not frozen.running_mean.any() and learning.running_mean.all()


def test_a_stored_description_cannot_call_a_function():
    with pytest.raises(InputError, match=r"must be a subclass of torch\.nn\.Module"):
        Encoder.restore({"architecture": {"name": "class:torch.nn.functional.relu", "options": {}}}, {})
