"""What every released version stored still opens, in another folder. `make.py` made the archives."""

import json

import numpy as np
import pytest
import torch

from equipart.clusters import cluster, predict
from equipart.launch.sweep.status import find_runs, survey
from equipart.models import load_encoder
from equipart.storage.records import read_config
from equipart.training import train
from equipart.training.config.compose import to_settings
from equipart.training.evaluate import evaluate
from small_runs import METHODS, logged


def assignments(path):
    return [line.split(",")[:2] for line in path.read_text().splitlines()]


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_a_stopped_run_takes_the_steps_that_it_would_have_taken(stored, method):
    run_dir = stored / "runs" / method
    config = read_config(run_dir) | {"run_dir": str(run_dir)}
    config["data"]["root"], config["train"]["max_steps"] = str(stored), 9
    assert train(to_settings(config))["restarts"] == 1
    unbroken = [json.loads(line)["loss"] for line in run_dir.with_suffix(".jsonl").read_text().splitlines()]
    assert logged(run_dir) == pytest.approx(unbroken, rel=1e-6)


def test_a_run_is_scored_and_gives_its_encoder(stored):
    run_dir = stored / "runs/swav"
    summary = json.loads((run_dir / "summary.json").read_text())
    assert evaluate(run_dir, data_root=stored, device="cpu")["knn"] == summary["knn"]
    assert load_encoder(run_dir)(torch.zeros(1, 1, 8, 8)).shape == (1, 32)


def test_clusters_are_predicted_again_and_their_embeddings_reused(stored, capsys):
    out, features = stored / "clusters", np.load(stored / "clusters/embeddings.npy")
    predict(out, stored / "train.npz", stored / "again.csv")
    assert assignments(stored / "again.csv") == assignments(out / "clusters.csv")
    cluster(stored / "train.npz", 2, out, encoder=stored / "runs/swav")
    assert "70 images, 70 of them embedded already" in capsys.readouterr().out
    assert np.array_equal(np.load(out / "embeddings.npy"), features)


def test_a_sweep_knows_its_runs(stored):
    states = survey(find_runs(stored / "sweep"))
    assert [(state.status, state.job.overrides["seed"]) for state in states] == [("done", "0"), ("done", "1")]
    assert all(state.run_dir.name == state.job.folder_name for state in states)
