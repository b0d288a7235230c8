"""What every release stored still opens, in another folder. `make.py` made the archives, and has their commands."""

import json

import numpy as np
import pytest
import torch
import yaml

from commands import equipart
from equipart.clusters import cluster, predict
from equipart.common import precision as precision_module
from equipart.errors import InputError
from equipart.launch.sweep.status import find_runs, survey
from equipart.models import load_encoder
from equipart.storage.records import read_config, read_summary
from equipart.training import compose_settings, train
from equipart.training.config.compose import to_settings
from equipart.training.evaluate import evaluate
from small_runs import METHODS, logged, small_overrides, small_run

pytestmark = pytest.mark.slow
first_release_only = pytest.mark.parametrize("stored", ["version_1"], indirect=True)


@pytest.fixture
def home(stored, monkeypatch):
    """The archive as the working folder, as if it had been made where it lies."""
    for path in [*stored.rglob("*.yaml"), *stored.rglob("*.json")]:
        path.write_text(path.read_text().replace("/moved", str(stored)))
    monkeypatch.chdir(stored)
    return stored


def typed(*arguments):
    (ending,) = equipart(*arguments)
    assert ending.status == 0, ending.output
    return ending.output


def assert_unbroken(run_dir):
    unbroken = [json.loads(line)["loss"] for line in run_dir.with_suffix(".jsonl").read_text().splitlines()]
    assert logged(run_dir) == pytest.approx(unbroken, rel=1e-6)
    assert read_summary(run_dir)["restarts"] == 1


def assignments(path):
    return [line.split(",")[:2] for line in path.read_text().splitlines()]


def files(folder):
    return {path: path.stat().st_mtime_ns for path in [folder, *folder.rglob("*")]}


@pytest.mark.parametrize("method", METHODS)
def test_its_command_resumes_a_run_with_the_steps_that_it_would_have_taken(home, method):
    overrides = small_overrides(".", f"runs/{method}", "train.precision=fp64", "train.max_steps=9", method=method)
    if method == "swav":
        assert "from step 7" in typed("train", *overrides)
    else:
        train(compose_settings(overrides))
    assert_unbroken(home / "runs" / method)


def test_a_moved_run_resumes_from_its_config_and_keeps_only_what_may_have_been_edited(stored):
    run_dir = stored / "runs/swav"
    # make.py has edited the paths in the config. Without checksums that cannot be seen, nor that a table is untouched.
    kept = "config.kept-1.yaml" if (run_dir / ".equipart").exists() else "clusters.kept-1.csv"
    config = read_config(run_dir) | {"run_dir": str(run_dir)}
    config["data"]["root"], config["train"]["max_steps"] = str(stored), 9
    train(to_settings(config))
    assert_unbroken(run_dir)
    assert [path.name for path in run_dir.glob("*.kept-*")] == [kept]


@pytest.mark.parametrize("stored", ["version_1.1"], indirect=True)
def test_a_run_from_weights_resumes_and_is_compared_with_its_start(home):
    run_dir = home / "runs/from_weights"
    start = read_summary(run_dir)["initial"]
    summary = train(compose_settings(["run_dir=runs/from_weights", "train.max_steps=9"]))
    assert_unbroken(run_dir)
    assert f"knn from {start['knn']:.3f}" in summary["gain"]["words"]


@first_release_only
def test_its_folder_alone_resumes_a_run_whose_config_lacks_keys(home):
    run_dir = home / "runs/dino"
    config = read_config(run_dir)
    del config["clusters"], config["parallel"], config["optim"]["final_lr_fraction"], config["eval"]["knn_k"]
    del config["method"]["centre_momentum"], config["views"]["large"]["solarize"], config["encoder"]["grid"]
    (run_dir / "config.yaml").write_text(yaml.safe_dump(config))
    assert evaluate("runs/dino")["step"] == 7
    train(compose_settings(["run_dir=runs/dino", "train.max_steps=9", "method.centre_momentum=0.9"]))
    assert_unbroken(run_dir)


def test_another_method_is_refused_though_the_run_recorded_no_choices(home):
    with pytest.raises(InputError, match="holds a run with other settings"):
        small_run(".", "runs/deepcluster", method="sela")


@first_release_only
def test_a_run_that_stored_auto_goes_on_in_fp32(home, monkeypatch, capsys):
    run_dir = next(home.glob("sweep/seed-0*"))
    summary = read_summary(run_dir) | {"status": "stopped"}
    (run_dir / "summary.json").write_text(json.dumps(summary))
    assert read_config(run_dir)["train"]["precision"] == "auto"
    monkeypatch.setattr(precision_module, "has_fast_bf16", lambda device: True)
    train(compose_settings([f"run_dir={run_dir}", "train.device=cpu"]))
    assert "precision fp32" in capsys.readouterr().out
    assert read_config(run_dir)["train"]["precision"] == "fp32"


@pytest.mark.parametrize("stored", ["version_1.1"], indirect=True)
def test_only_what_was_edited_counts_as_a_change(home):
    summary = train(compose_settings(["run_dir=runs/dino", "train.max_steps=8"]))
    assert [change["key"] for change in summary["changes"]] == ["data.root"]


@first_release_only
def test_a_run_that_has_lost_its_summary_is_scored(home):
    knn = read_summary(home / "runs/dino")["knn"]
    (home / "runs/dino/summary.json").unlink()
    assert evaluate("runs/dino")["knn"] == knn


def test_a_run_is_scored_and_gives_its_encoder(stored):
    run_dir = stored / "runs/swav"
    assert evaluate(run_dir, data_root=stored, device="cpu")["knn"] == read_summary(run_dir)["knn"]
    assert load_encoder(run_dir)(torch.zeros(1, 1, 8, 8)).shape == (1, 32)


def test_clusters_are_predicted_again_without_writing_to_their_folder(stored):
    out = stored / "clusters"
    before = files(out)
    predict(out, stored / "train.npz", stored / "again.csv")
    assert assignments(stored / "again.csv") == assignments(out / "clusters.csv")
    assert files(out) == before


@pytest.mark.parametrize(("encoder", "k"), [("runs/swav", 2), (None, 4)])
def test_clusters_keep_their_embeddings_on_hardware_with_bf16(home, encoder, k, monkeypatch, capsys):
    features = np.load("clusters/embeddings.npy")
    monkeypatch.setattr(precision_module, "has_fast_bf16", lambda device: True)
    cluster("train.npz", k, "clusters", encoder=encoder, method="neighbours", device="cpu")
    output = capsys.readouterr().out
    assert "70 images, 70 of them embedded already" in output and "in fp32" in output
    assert np.array_equal(np.load("clusters/embeddings.npy"), features)


def test_embeddings_that_are_alone_in_their_folder_are_reused(home, capsys):
    (home / "alone").mkdir()
    (home / "clusters/embeddings.npy").rename(home / "alone/embeddings.npy")
    cluster("train.npz", 4, "alone", encoder="runs/swav", device="cpu")
    assert "70 images, 70 of them embedded already" in capsys.readouterr().out


def test_a_sweep_knows_its_runs_and_has_nothing_to_do(home):
    before = files(home / "sweep")
    states = survey(find_runs(home / "sweep"))
    assert [(state.status, state.job.overrides["seed"]) for state in states] == [("done", "0"), ("done", "1")]
    assert files(home / "sweep") == before
    assert all(state.run_dir.name == state.job.folder_name for state in states)
    overrides = small_overrides(None, None, "train.epochs=1", "train.batch_size=512", kind="digits")
    overrides = [each for each in overrides if not each.endswith("=None")]
    assert "2 runs (2 done), of which 0 to start" in typed("sweep", "sweep", *overrides, "seed=0,1")
