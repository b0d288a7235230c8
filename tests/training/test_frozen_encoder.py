"""`experiment=finetune`: the clusters of `equipart cluster`, unless the trained features improve on them."""

import numpy as np
import pytest
import torch
from PIL import Image

from commands import equipart
from equipart.clusters import ClusterModel, cluster, predict
from equipart.clusters.folder.tables import read_clusters
from equipart.models import build_encoder, load_encoder, save_encoder
from equipart.storage.records import read_summary
from equipart.training import compose_settings, train
from equipart.training.evaluate import evaluate
from equipart_data.decoding.decoder import Decoder
from published import publish_dinov2

pytestmark = pytest.mark.slow

IN_COLOUR = [f"views.{view}.{key}=0" for view in ("large", "small") for key in ("jitter", "grey")]


@pytest.fixture(scope="module")
def tints(tmp_path_factory):
    """Six tints under heavy noise, which a network must average away."""
    folder = tmp_path_factory.mktemp("tints")
    rng = np.random.default_rng(0)
    for number in range(240):
        kind = number % 6
        pixels = 128 + 28 * np.vstack([np.eye(3), -np.eye(3)])[kind] + rng.normal(0, 40, (16, 16, 3))
        (folder / f"kind{kind}").mkdir(exist_ok=True)
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / f"kind{kind}/{number}.png")
    return folder


@pytest.fixture(scope="module")
def frozen(tmp_path_factory):
    """An untrained encoder that averages nothing."""
    torch.manual_seed(0)
    path = tmp_path_factory.mktemp("frozen") / "encoder.safetensors"
    save_encoder(build_encoder("tiny", size=16, widths=[16], strides=[4], grid=4), path)
    return path


def overrides(photos, run_dir, frozen, *more):
    small = "encoder.widths=[8,16]", "encoder.strides=[2,2]", "views.large.size=12", "views.small.size=8"
    paths = f"data.root={photos}", f"run_dir={run_dir}", f"eval.frozen_encoder={frozen}"
    common = "train.device=cpu", "train.workers=0", "train.epochs=3", "method.neighbour_start_epoch=1", "eval.every=0"
    return ["experiment=finetune", *paths, *small, *common, *more]


def finetune(*arguments):
    return train(compose_settings(overrides(*arguments)))


def clusters_in(folder):
    return list(read_clusters(folder / "clusters.csv"))


@pytest.fixture(scope="module")
def plain(tints, frozen, tmp_path_factory):
    """The result of `cluster` with the frozen encoder."""
    out = tmp_path_factory.mktemp("plain")
    cluster(tints, 6, out, encoder=frozen)
    return out


def test_trained_features_are_joined_to_a_weak_frozen_encoder(tints, frozen, plain, ranks, tmp_path):
    run_dir = tmp_path / "run1"
    summary = finetune(tints, run_dir, frozen, "train.precision=fp64", *IN_COLOUR)
    ranks(2).run(finetune, tints, tmp_path / "run2", frozen, "train.precision=fp64", *IN_COLOUR)
    assert summary["gain"]["outcome"] == "joined"
    assert summary["initial"]["acc"] == read_summary(plain)["acc"]
    assert summary["acc"] > summary["initial"]["acc"]
    assert clusters_in(run_dir) == clusters_in(tmp_path / "run2")
    assert clusters_in(run_dir) == [(row["id"], row["cluster"]) for row in predict(run_dir, tints)]
    assert load_encoder(run_dir).name == "tiny"
    (run_dir / "model.safetensors").unlink()  # So `eval` joins the two encoders itself.
    assert evaluate(run_dir, device="cpu")["acc"] == summary["acc"]


def test_useless_training_leaves_the_clusters_of_cluster(tints, frozen, plain, tmp_path, capsys):
    blind = "+encoder._target_=custom_parts.Constant"
    summary = finetune(tints, tmp_path, frozen, blind, "data.labels=false", "clusters=6", "train.max_steps=1")
    assert "the clusters are the frozen encoder's" in capsys.readouterr().out
    assert summary["gain"]["outcome"] == "kept"
    assert clusters_in(tmp_path) == clusters_in(plain)


def test_dinov2_gives_both_its_spaces_to_a_run_in_bf16(tints, tmp_path):
    published = publish_dinov2(tmp_path / "hub")
    options = "train.precision=bf16", "train.max_steps=1"
    assert finetune(tints, tmp_path / "run", published, *options)["precision"] == "bf16"
    assert ClusterModel.load(tmp_path / "run").encoder.widths == [16, 16, 16]


def test_a_missing_frozen_encoder_costs_no_training(tints, tmp_path):
    (ending,) = equipart("train", *overrides(tints, tmp_path / "run", "nowhere"))
    assert ending.status == 1 and "the encoder nowhere is not a folder" in ending.output
    assert not (tmp_path / "run/checkpoints").exists()


def test_training_decodes_each_file_once_and_leaves_no_copies(tints, tmp_path, monkeypatch):
    decode = Decoder.__call__
    sides = []

    def counted(self, content, max_side=None):
        sides.append(max_side)
        return decode(self, content, max_side)

    monkeypatch.setattr(Decoder, "__call__", counted)
    finetune(tints, tmp_path, "null", "train.epochs=2", "eval.every=1")
    assert 224 <= sides.count(48) <= 240
    assert not list(tmp_path.rglob("*.bin"))
