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


def finetune(photos, run_dir, frozen, *overrides, **options):
    small = "encoder.widths=[8,16]", "encoder.strides=[2,2]", "views.large.size=12", "views.small.size=8"
    paths = f"data.root={photos}", f"run_dir={run_dir}", f"eval.frozen_encoder={frozen}"
    common = "train.device=cpu", "train.workers=0", "train.epochs=3", "method.neighbour_start_epoch=1"
    return equipart("train", "experiment=finetune", *paths, *small, *common, *overrides, **options)[0]


def clusters_in(folder):
    return list(read_clusters(folder / "clusters.csv"))


def test_trained_features_are_joined_to_a_weak_frozen_encoder(tints, frozen, tmp_path):
    for ranks in (1, 2):
        ending = finetune(tints, tmp_path / f"run{ranks}", frozen, "train.precision=fp64", *IN_COLOUR, ranks=ranks)
        assert ending.status == 0, ending.output
    run_dir = tmp_path / "run1"
    summary = read_summary(run_dir)
    assert summary["gain"]["outcome"] == "joined"
    assert summary["initial"]["acc"] == cluster(tints, 6, tmp_path / "plain", encoder=frozen)["acc"]
    assert summary["acc"] > summary["initial"]["acc"]
    assert clusters_in(run_dir) == clusters_in(tmp_path / "run2")
    assert clusters_in(run_dir) == [(row["id"], row["cluster"]) for row in predict(run_dir, tints)]
    assert load_encoder(run_dir).name == "tiny"


def test_useless_training_leaves_the_clusters_of_cluster(tints, frozen, tmp_path):
    blind = "+encoder._target_=custom_parts.Constant"
    ending = finetune(tints, tmp_path / "run", frozen, blind, "data.labels=false", "clusters=6")
    assert "the clusters are the frozen encoder's" in ending.output
    assert read_summary(tmp_path / "run")["gain"]["outcome"] == "kept"
    cluster(tints, 6, tmp_path / "plain", encoder=frozen)
    assert clusters_in(tmp_path / "run") == clusters_in(tmp_path / "plain")


def test_dinov2_gives_both_its_spaces_to_a_run_in_bf16(tints, tmp_path):
    ending = finetune(
        tints, tmp_path / "run", publish_dinov2(tmp_path / "hub"), "train.precision=bf16", "train.epochs=1"
    )
    assert ending.status == 0, ending.output
    assert ClusterModel.load(tmp_path / "run").encoder.widths == [16, 16, 16]
    assert read_summary(tmp_path / "run")["precision"] == "bf16"


def test_a_missing_frozen_encoder_costs_no_training(tints, tmp_path):
    ending = finetune(tints, tmp_path / "run", "nowhere")
    assert ending.status == 1 and "the encoder nowhere is not a folder" in ending.output
    assert not (tmp_path / "run/checkpoints").exists()


def test_training_decodes_each_file_once_and_leaves_no_copies(tints, tmp_path):
    def count_decoding():
        decode = Decoder.__call__

        def counted(self, content, max_side=None):
            with (tmp_path / f"side_{max_side}").open("a") as file:
                file.write("x")
            return decode(self, content, max_side)

        Decoder.__call__ = counted

    ending = finetune(tints, tmp_path / "run", "null", before=count_decoding)
    assert ending.status == 0, ending.output
    assert 224 <= len((tmp_path / "side_48").read_text()) <= 240
    assert not list((tmp_path / "run").rglob("*.bin"))
