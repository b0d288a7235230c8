"""The shipped recipes on colour images, and the verdict on a run from weights."""

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.datasets import load_sample_images

from equipart.clusters import predict
from equipart.evaluation.gain import gain_by_labels, support
from equipart.models import load_encoder
from equipart.storage.records import read_config
from equipart.training import compose_settings, train

pytestmark = pytest.mark.slow

# Windows of scikit-learn's two photographs (photograph, top, left): roofs, trees, water, petals.
KINDS = [(0, 130, 110), (0, 320, 430), (0, 215, 380), (1, 150, 220)]


def write_tiles(folder, count, *, labelled=True):
    """Each tile gets a random tint, so that its mean colour does not give its kind away."""
    rng, photographs = np.random.default_rng(0), load_sample_images().images
    labels, tiles = np.arange(count) % len(KINDS), []
    for label in labels:
        photograph, top, left = KINDS[label]
        top, left = top + rng.integers(50), left + rng.integers(80)
        tile = Image.fromarray(photographs[photograph][top : top + 48, left : left + 48]).resize((24, 24))
        tile = np.asarray(tile, dtype=float)
        tiles.append((tile - tile.mean((0, 1)) + rng.uniform(90, 160) + rng.uniform(-8, 8, 3)).clip(0, 255))
    folder.mkdir()
    np.savez(folder / "train.npz", images=np.array(tiles, np.uint8), **({"labels": labels} if labelled else {}))
    return folder


def run(data, run_dir, *overrides):
    common = "data=arrays", f"data.root={data}", f"run_dir={run_dir}", "clusters=4", "eval.every=0"
    return train(compose_settings([*common, "train.device=cpu", "train.precision=fp32", *overrides]))


SHORT_CPU_RECIPE = (
    "experiment=cpu",
    "encoder=tiny_colour",
    "train.epochs=5",
    "method.neighbour_start_epoch=2",
    "views.large.size=16",
)


def from_weights(weights):
    return "encoder=tiny_colour", f"encoder.weights={weights}", "train.epochs=2", "eval.cluster_method=kmeans"


@pytest.fixture(scope="module")
def tiles(tmp_path_factory):
    return write_tiles(tmp_path_factory.mktemp("tiles") / "data", 512)


@pytest.fixture(scope="module")
def trained(tiles):
    return tiles.parent / "run", run(tiles, tiles.parent / "run", *SHORT_CPU_RECIPE)


def test_the_cpu_recipe_learns_on_colour_images(tiles, trained, tmp_path):
    untrained = run(
        tiles, tmp_path, *SHORT_CPU_RECIPE, "optim.lr=0", "optim.name=sgd", "train.epochs=2", "train.max_steps=16"
    )
    _, summary = trained
    assert summary["health"]["verdict"] == "learning"
    assert summary["knn"] > 0.9
    assert summary["nmi"] > untrained["nmi"] + 0.15


def test_predict_repeats_clusters_that_were_fitted_through_neighbours(tmp_path):
    tiles = write_tiles(tmp_path / "data", 200)
    run(tiles, tmp_path / "run", *SHORT_CPU_RECIPE, "eval.cluster_method=neighbours", "train.max_steps=2")
    predict(tmp_path / "run", tiles, tmp_path / "again.csv", device="cpu")
    paths = tmp_path / "run/clusters.csv", tmp_path / "again.csv"
    tables = [np.loadtxt(path, delimiter=",", skiprows=1, usecols=1) for path in paths]
    assert np.array_equal(*tables)


def test_fine_tuning_keeps_frozen_blocks_and_statistics_and_fits_the_rate(tiles, trained, tmp_path):
    weights, _ = trained
    summary = run(tiles, tmp_path, *from_weights(weights), "train.max_steps=3")
    before, after = (load_encoder(folder).backbone.state_dict() for folder in (weights, tmp_path))
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed == {"7.weight", "7.bias", "9.weight", "10.weight", "10.bias", "12.weight", "13.weight", "13.bias"}
    assert read_config(tmp_path)["optim"]["encoder_lr_factor"] != 0.01
    assert summary["initial"]["knn"] == trained[1]["knn"]


@pytest.mark.parametrize(("labelled", "verdict"), [(True, "worse"), (False, "drifted")])
def test_a_run_that_wrecks_its_encoder_is_not_called_learning(trained, tmp_path, capsys, labelled, verdict):
    data = write_tiles(tmp_path / "data", 512, labelled=labelled)
    # With no colour augmentation, the tint is the easiest way to tell tiles apart.
    harm = "optim.encoder_lr_factor=100", "optim.frozen_fraction=0", "optim.frozen_batch_norm=false"
    summary = run(
        data, tmp_path / "run", *from_weights(trained[0]), *harm, "views.large.jitter=0", "views.large.grey=0"
    )
    assert (summary["health"]["verdict"], summary["gain"]["outcome"]) == (verdict, verdict)
    assert "made the encoder worse" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("knn", "nmi", "outcome"),
    [(0.77, 0.61, "worse"), (0.9, 0.5, "worse"), (0.838, 0.56, "level"), (0.84, 0.7, "better")],
)
def test_a_fall_in_either_score_is_worse(knn, nmi, outcome):
    assert gain_by_labels({"knn": 0.84, "nmi": 0.55}, {"knn": knn, "nmi": nmi}, 10_000).outcome == outcome


def test_support_is_high_for_sharper_groups_and_low_for_other_ones():
    generator = torch.Generator().manual_seed(0)
    centres = torch.randn(10, 32, generator=generator)[torch.arange(500) % 10]
    noise = torch.randn(500, 32, generator=generator)
    assert support(centres + noise, centres + 0.2 * noise, seed=0) > 0.95
    assert support(centres + noise, centres[torch.randperm(500, generator=generator)] + 0.2 * noise, seed=0) < 0.5
