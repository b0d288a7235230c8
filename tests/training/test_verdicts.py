"""A run says where its weights came from, no more than it knows of its progress, and the true cause of a failure."""

import json

import numpy as np
import pytest
import torch
from torch import nn

from equipart.clusters import cluster
from equipart.errors import InputError
from equipart.evaluation.gain import gain_by_labels
from equipart.methods import SwAV
from equipart.models import build_encoder, save_encoder
from equipart.training import compose_settings, train
from small_runs import small_run, write_patterns

pytestmark = pytest.mark.slow


class Negated(SwAV):
    def loss(self, batch):
        return -super().loss(batch)


class NeverFinite(SwAV):
    def loss(self, batch):
        return torch.nan * super().loss(batch)


class OneSize(nn.Sequential):
    def __init__(self, **_):
        super().__init__(nn.Flatten(), nn.Linear(3 * 8 * 8, 4))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_patterns(tmp_path_factory.mktemp("data"))


def digits(run_dir, *overrides):
    small = "views.small.count=0", "train.batch_size=64"
    quick = "train.device=cpu", "train.workers=0", "eval.every=0", "eval.kmeans_restarts=1"
    return train(compose_settings([f"run_dir={run_dir}", *small, *quick, *overrides]))["health"]["verdict"]


def test_two_steps_are_too_early_to_tell_and_one_epoch_is_not(tmp_path, capsys):
    assert digits(tmp_path, "train.epochs=2", "train.max_steps=2") == "too early to tell"
    assert "health: too early to tell" in capsys.readouterr().out
    assert digits(tmp_path, "train.epochs=2", "train.max_steps=28") == "learning"


@pytest.mark.parametrize("fault", [f"method._target_={__name__}.Negated", "optim.lr=0"])
def test_a_run_that_does_not_learn_is_never_told_that_it_does(data, tmp_path, capsys, fault):
    assert small_run(data, tmp_path, fault, "train.epochs=17", "train.max_steps=20")["health"]["verdict"] != "learning"
    assert small_run(data, tmp_path, fault, "train.epochs=17")["health"]["verdict"] == "stalled"
    assert "learning" not in capsys.readouterr().out.replace("learning with", "").replace(str(tmp_path), "")


@pytest.mark.parametrize(("size", "steps"), [(1, 2), (2, 12), (1, 40)])
def test_a_diverged_run_says_so_and_does_not_blame_its_images(ranks, data, tmp_path, size, steps):
    def run():
        with pytest.raises(InputError, match=r"training has diverged: .*lower optim\.lr"):
            small_run(data, tmp_path, "optim.lr=1e30", "train.epochs=8", f"train.max_steps={steps}")

    ranks(size).run(run)
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["status"], summary["health"]["verdict"]) == ("failed", "diverged")


def test_the_rate_is_not_blamed_if_no_step_was_taken(data, tmp_path):
    with pytest.raises(InputError, match="no step has changed the weights"):
        small_run(data, tmp_path, f"method._target_={__name__}.NeverFinite", "train.epochs=6")


def test_identical_images_are_named_as_the_cause(tmp_path, capsys):
    image = np.random.default_rng(0).integers(0, 256, (1, 8, 8), np.uint8)
    np.savez(tmp_path / "train.npz", images=image.repeat(40, axis=0))
    health = small_run(tmp_path, tmp_path / "run")["health"]
    assert health["verdict"] == "stalled"
    assert "images are identical" in health["advice"]
    assert "images are identical" in capsys.readouterr().err


def test_cluster_blames_an_encoder_that_gives_nan(data, tmp_path):
    encoder = build_encoder("tiny", size=8, channels=1)
    nn.init.constant_(next(encoder.parameters()), torch.nan)
    save_encoder(encoder, tmp_path / "nan.safetensors")
    with pytest.raises(InputError, match=r"^the encoder gave NaN.*its weights are damaged"):
        cluster(data, 4, tmp_path / "out", encoder=tmp_path / "nan.safetensors")


@pytest.mark.parametrize(("images", "up", "down"), [(40, "level", "level"), (4000, "better", "worse")])
@pytest.mark.parametrize("score", ["knn", "nmi"])
def test_a_change_counts_only_beyond_the_noise_of_so_many_images(score, images, up, down):
    assert gain_by_labels({score: 0.8}, {score: 0.875}, images).outcome == up
    assert gain_by_labels({score: 0.8}, {score: 0.725}, images).outcome == down


def test_every_run_says_where_its_weights_came_from(data, tmp_path, capsys):
    def weights_line(name, *overrides):
        small_run(data, tmp_path / name, *overrides)
        (line,) = [line for line in capsys.readouterr().out.splitlines() if line.startswith("  weights:")]
        return line.removeprefix("  weights:").strip()

    assert weights_line("first", "train.max_steps=1") == "random"
    assert weights_line("first", "train.max_steps=2") == "random, trained for 1 step(s) so far"
    for name, key in [("second", "init_from"), ("third", "encoder.weights")]:
        assert "first" in weights_line(name, f"{key}={tmp_path / 'first'}", "train.max_steps=1")
        assert "first" in weights_line(name, f"{key}={tmp_path / 'first'}", "train.max_steps=2")


@pytest.mark.parametrize(
    ("options", "remedy"),
    [([], "views.small.count=0"), (["views.small.count=0", "eval.size_factor=2"], "eval.size_factor=1")],
)
def test_an_encoder_of_one_size_is_refused_before_the_first_step_with_what_to_type(data, tmp_path, options, remedy):
    options = [f"+encoder._target_={__name__}.OneSize", "train.max_steps=1", *options]
    with pytest.raises(InputError, match=f"takes images of 8 pixels, but not .*; add {remedy}$"):
        small_run(data, tmp_path, *options)
    assert small_run(data, tmp_path, *[each for each in options if "size_factor" not in each], remedy)["step"] == 1
