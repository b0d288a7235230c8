"""Encoders from transformers: their processors' colours, and stored files under another version of the library."""

import re
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

from commands import assert_same_run
from equipart.clusters.model import ClusterModel
from equipart.errors import InputError
from equipart.models import Encoder, build_encoder, load_encoder, save_encoder
from equipart.models.encoder import join_encoders
from equipart.storage.tensor_file import load_tensors, save_tensors
from equipart.training import compose_settings, train
from small_runs import assert_same_steps, last_state, write_patterns

VIT = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 2, "num_attention_heads": 2}
VIT |= {"image_size": 16, "patch_size": 4}
CONFIGS = {
    "dinov2": VIT,
    "dinov2_with_registers": VIT | {"use_swiglu_ffn": True},  # Version 5 splits one of its tensors in two.
    "vit": VIT,
    "swin": {"embed_dim": 8, "depths": [1], "num_heads": [2], "window_size": 2, "image_size": 16},
}
SIZES = {"size": {"shortest_edge": 16}, "crop_size": {"height": 16, "width": 16}}
SQUARE = {"size": {"height": 16, "width": 16}}


def publish(model_type, folder, processor=None):
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(model_type, **CONFIGS[model_type]))
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder)
    (processor or transformers.BitImageProcessor(**SIZES)).save_pretrained(folder)
    return f"hf:{folder}"


PROCESSORS = {
    "plain": ("ViT", SQUARE | {"image_mean": [0.48145466, 0.2, 0.3]}),
    "not normalised": ("ViT", SQUARE | {"do_normalize": False}),
    "not rescaled": ("ViT", SQUARE | {"do_rescale": False, "do_normalize": False}),
    "divided twice": ("EfficientNet", SQUARE | {"image_std": [0.47, 0.48, 0.49]}),
    "offset": ("EfficientNet", SQUARE | {"rescale_factor": 1 / 127.5, "rescale_offset": True}),
    "BGR": ("MobileViT", SIZES),
}


@pytest.mark.parametrize("kind", PROCESSORS)
def test_pixels_reach_the_network_as_its_processor_gives_them(tmp_path, kind):
    family, settings = PROCESSORS[kind]
    processor = getattr(transformers, f"{family}ImageProcessor")(**settings)
    name = publish("dinov2", tmp_path, processor)
    image = np.random.default_rng(0).integers(0, 256, (16, 16, 3), dtype=np.uint8)
    expected = transformers.AutoModel.from_pretrained(tmp_path)(**processor(image, return_tensors="pt")).pooler_output
    published = build_encoder(name, pretrained=True)
    from_file = build_encoder(name, weights=tmp_path / "model.safetensors")
    save_encoder(published, tmp_path / "encoder.safetensors")
    for encoder in (published, from_file, load_encoder(tmp_path), build_encoder(name, weights=tmp_path)):
        mean, std = torch.tensor([encoder.preprocessing.mean, encoder.preprocessing.std])
        pixels = ((torch.from_numpy(image) / 255 - mean) / std).permute(2, 0, 1)
        torch.testing.assert_close(encoder.eval()(pixels[None]), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("model_type", CONFIGS)
def test_an_encoder_is_stored_as_its_library_saves_it_and_opens_under_either_name(tmp_path, model_type):
    encoder = build_encoder(publish(model_type, tmp_path), pretrained=True).eval()
    published = load_file(tmp_path / "model.safetensors")  # These names are also those of version 4 in memory.
    save_encoder(encoder, tmp_path / "encoder.safetensors")
    torch.testing.assert_close(load_file(tmp_path / "encoder.safetensors"), published)
    images = torch.randn(2, 3, 16, 16)
    description = encoder.describe()
    description["architecture"]["options"] = encoder.options | {
        "config": encoder.options["config"] | {"transformers_version": "4.57.6", "torchscript": False}
    }
    for state in (published, encoder.backbone.state_dict()):
        restored = Encoder.restore(description, state)
        assert torch.equal(restored(images), encoder(images))
        assert restored.identity()[0] == encoder.identity()[0]
        torch.testing.assert_close(restored.identity()[1], encoder.identity()[1])


def test_names_from_the_memory_of_version_5_open_where_the_library_does_not_know_them(tmp_path):
    """Data2VecVision has a ViT's tensors under the names of version 4, and the library has no others for it."""
    config = VIT | {"model_type": "data2vec-vision"}
    encoder = build_encoder("hf:any", size=16, config=config).eval()
    spellings = {
        r"encoder\.layer\.": "layers.",
        r"attention\.attention\.(.)\w+": r"attention.\1_proj",
        r"attention\.output\.dense": "attention.o_proj",
        r"intermediate\.dense": "mlp.fc1",
        r"output\.dense": "mlp.fc2",
    }
    state = encoder.saved_weights()
    for pattern, replacement in spellings.items():
        state = {re.sub(pattern, replacement, name): tensor for name, tensor in state.items()}
    assert "layers.0.attention.q_proj.weight" in state
    images = torch.randn(2, 3, 16, 16)
    assert torch.equal(Encoder.restore(encoder.describe(), state)(images), encoder(images))


def test_a_setting_that_no_tensor_shows_is_part_of_the_identity(tmp_path):
    name = publish("vit", tmp_path)
    usual, other = build_encoder(name, pretrained=True), build_encoder(name, pretrained=True, hidden_act="relu")
    assert usual.identity()[0] != other.identity()[0]


def test_joined_encoders_are_stored_as_their_library_saves_them(tmp_path):
    parts = [build_encoder(publish(each, tmp_path / each), pretrained=True) for each in ("dinov2", "vit")]
    joined = join_encoders(parts)
    ClusterModel(joined, None, torch.eye(2, joined.dim)).save(tmp_path)
    expected = {f"encoder.parts.1.backbone.{name}" for name in load_file(tmp_path / "vit/model.safetensors")}
    assert expected <= load_file(tmp_path / "model.safetensors").keys()
    images = torch.randn(2, 3, 16, 16)
    assert torch.equal(ClusterModel.load(tmp_path).encoder(images), joined(images))


def run_for(steps, data, run_dir, *overrides):
    encoder = ["encoder=dinov2_small", f"encoder.name=hf:{data / 'hub'}", "optim.name=adamw", "eval.every=0"]
    method = ["method=dino", "method.hidden_dim=8", "method.dim=4", "method.prototypes=5", "eval.kmeans_restarts=1"]
    views = ["views.large.size=16", "views.small.count=0", "train.batch_size=8", "train.workers=0", "train.device=cpu"]
    where = ["data=arrays", f"data.root={data}", "preset=tiny", f"run_dir={run_dir}", f"train.max_steps={steps}"]
    return train(compose_settings([*where, *encoder, *method, *views, "train.log_every=1", *overrides]))


@pytest.mark.slow
def test_a_checkpoint_has_the_saved_names_for_teacher_and_optimiser_and_resumes_also_sharded(ranks, tmp_path):
    publish("dinov2_with_registers", write_patterns(tmp_path, 16) / "hub")
    exact = "train.precision=fp64"
    run_for(2, tmp_path, tmp_path / "whole", exact)
    run_for(1, tmp_path, tmp_path / "resumed", exact)
    names = [name for name in load_file(tmp_path / "hub/model.safetensors") if ".layer.1." in name]  # not frozen
    owners = ["method.student", "method.teacher.network", "optimizer.exp_avg.student", "optimizer.step.student"]
    stored = last_state(tmp_path / "resumed")
    assert {f"{owner}.encoder.backbone.{name}" for owner in owners for name in names} <= stored.keys()
    shutil.copytree(tmp_path / "resumed", tmp_path / "sharded")
    run_for(2, tmp_path, tmp_path / "resumed", exact)
    assert_same_run(tmp_path / "whole", tmp_path / "resumed")
    ranks(2).run(run_for, 2, tmp_path, tmp_path / "sharded", exact, "parallel.shard=true")
    assert_same_steps(tmp_path / "sharded", tmp_path / "whole")


@pytest.mark.slow
def test_an_optimiser_that_counts_parameters_is_not_resumed_under_another_major_version(tmp_path):
    publish("vit", write_patterns(tmp_path, 16) / "hub")
    run_for(1, tmp_path, tmp_path / "run", "optim._target_=torch.optim.Adamax")
    (path,) = tmp_path.glob("run/checkpoints/step_*")
    state, header = load_tensors(path, "checkpoint")
    header["encoder"]["architecture"]["options"]["config"]["transformers_version"] = "3.0.0"
    save_tensors(path, "checkpoint", state, header)
    with pytest.raises(InputError, match=r"pip install transformers==3\.0\.0"):
        run_for(2, tmp_path, tmp_path / "run", "optim._target_=torch.optim.Adamax")
