"""What a run leaves behind, and how it copes with trouble."""

import csv
import json
import math

import numpy as np
import pytest
import torch
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from equipart.clusters import ClusterModel
from equipart.common.nested import flatten
from equipart.errors import InputError
from equipart.models import load_encoder
from equipart.training.evaluate import evaluate
from equipart.training.logging.pictures import projector_sample
from small_runs import METHODS, last_state, logged, small_run, write_patterns


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_patterns(tmp_path_factory.mktemp("data"), test=11)


@pytest.fixture(scope="module")
def finished(data, tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("run")
    # Under wider warps, two views of white noise barely come to agree, and the verdict depends on the seed.
    warps = "views.large.rotation=5", "views.large.shear=5", "views.large.shift=0.03", "views.large.zoom=[1,1]"
    small_run(data, run_dir, "train.epochs=8", "eval.every=4", *warps)
    return run_dir


def test_every_image_of_every_split_has_a_cluster(finished):
    with (finished / "clusters.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [row["id"] for row in rows] == [f"train/{n}" for n in range(70)] + [f"test/{n}" for n in range(11)]
    assert {row["cluster"] for row in rows} == set("0123")
    assert all(-1 <= float(row["score"]) <= 1 for row in rows)
    assert (finished / "skipped.csv").read_text() == "id,reason\n"


def test_the_summary_holds_the_last_steps_scores_and_names_their_split(finished):
    summary = json.loads((finished / "summary.json").read_text())
    assert (summary["status"], summary["step"], summary["split"]) == ("done", 40, "test")
    assert summary["health"]["verdict"] == "learning"
    assert summary["knn"] > 0.7
    assert logged(finished, "step") == list(range(1, 41))
    assert len(logged(finished, "scores_test/acc")) == 2
    assert logged(finished, "scores_test/acc")[-1] == summary["acc"]
    assert yaml.safe_load((finished / "config.yaml").read_text())["train"]["epochs"] == 8


def test_the_stored_encoder_and_model_are_the_trained_ones(finished):
    trained = last_state(finished)
    for encoder in (load_encoder(finished), ClusterModel.load(finished).encoder):
        for name, tensor in encoder.state_dict().items():
            assert torch.equal(tensor, trained[f"method.student.encoder.{name}"])


def test_tensorboard_has_curves_and_pictures(finished):
    tags = EventAccumulator(str(finished / "tensorboard")).Reload().Tags()
    wanted = {"train/loss", "train/lr", "speed/images_per_second", "speed/share_waiting_for_data", "health/churn"}
    assert wanted | {f"scores_test/{name}" for name in ("acc", "nmi", "ari", "knn")} <= set(tags["scalars"])
    assert {"views", "clusters/nearest"} <= set(tags["images"])
    assert tags["histograms"] == ["health/prototype_usage"]
    assert len(next(finished.glob("tensorboard/*/*/metadata.tsv")).read_text().splitlines()) == 1 + 70


def test_the_projector_gets_a_seeded_sample_of_every_cluster():
    clusters = np.zeros(200_000, int)
    clusters[:300] = np.arange(300)
    sample = projector_sample(clusters, seed=0)
    assert len(sample) < 3000
    assert set(clusters[sample]) == set(range(300))
    assert np.array_equal(sample, projector_sample(clusters, seed=0))


def test_eval_repeats_the_runs_scores_on_any_number_of_ranks(finished, ranks):
    summary = json.loads((finished / "summary.json").read_text())
    alone, together = evaluate(finished, device="cpu"), ranks(2).run(evaluate, finished, device="cpu")[1]
    assert flatten(together) == pytest.approx(flatten(alone))
    assert json.loads((finished / "eval.json").read_text()) == together
    assert [alone[name] for name in ("acc", "nmi", "knn")] == [summary[name] for name in ("acc", "nmi", "knn")]
    assert alone["linear"] > 0.7


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_labels_do_not_reach_training(tmp_path, method):
    labelled, bare = tmp_path / "labelled", tmp_path / "bare"
    labelled.mkdir(), bare.mkdir()
    np.savez(bare / "train.npz", images=np.load(write_patterns(labelled) / "train.npz")["images"])
    summaries = [
        small_run(data, data / "run", "clusters=4", "eval.every=1", "train.max_steps=7", method=method)
        for data in (labelled, bare)
    ]
    torch.testing.assert_close(last_state(labelled / "run"), last_state(bare / "run"), atol=0, rtol=0)
    assert ["acc" in summary for summary in summaries] == [True, False]


def test_a_run_from_weights_is_scored_before_training(finished, data, tmp_path):
    summary = small_run(data, tmp_path, f"encoder.weights={finished}", "train.max_steps=1")
    assert summary["initial"]["knn"] == json.loads((finished / "summary.json").read_text())["knn"]
    assert EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("scores_test/knn")[0].step == 0


def test_a_constant_encoder_is_called_collapsed_and_can_stop_itself(data, tmp_path, capsys):
    options = "+encoder._target_=custom_parts.Constant", "method.prototypes=16", "train.collapse_patience=2"
    summary = small_run(data, tmp_path, *options)
    assert min(logged(tmp_path)) >= math.log(16) - 1e-5
    assert (summary["status"], summary["step"], summary["health"]["verdict"]) == ("collapsed", 10, "collapsed")
    warnings = capsys.readouterr().err
    assert warnings.count("has collapsed") == 1
    assert "optim.lr" in warnings


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_a_healthy_start_gets_no_warning(data, tmp_path, capsys, method):
    small_run(data, tmp_path, "train.max_steps=2", method=method)
    assert capsys.readouterr().err == ""


@pytest.mark.slow
@pytest.mark.parametrize(("method", "target"), [("swav", "SwAV"), ("deepcluster", "DeepCluster"), ("dino", "DINO")])
def test_all_ranks_skip_a_step_that_is_nan_on_one(ranks, data, tmp_path, method, target):
    options = [f"method._target_=custom_parts.Poisoned{target}", *["method.targets=centre"] * (method == "dino")]
    options.append("train.epochs=3")
    summary = ranks(2).run(small_run, data, tmp_path, *options, method=method)[0]
    assert (summary["status"], summary["skipped_steps"]) == ("done", 1)
    assert [step for step, loss in enumerate(logged(tmp_path)) if loss is None] == [5]
    assert all(tensor.isfinite().all() for tensor in last_state(tmp_path).values())


def test_a_run_that_stays_nan_stops_with_advice(data, tmp_path):
    with pytest.raises(InputError, match=r"not finite in the 25 steps up to step 30; try a lower optim\.lr"):
        small_run(data, tmp_path, "method._target_=custom_parts.HopelessSwAV", "train.epochs=10")
    assert json.loads((tmp_path / "summary.json").read_text())["status"] == "failed"


def test_phases_outside_the_run_and_a_queue_longer_than_the_data_warn_once(data, tmp_path, capsys):
    options = "train.epochs=5", "method.queue_start_epoch=15", "optim.warmup_epochs=10", "method.queue_length=100"
    small_run(data, tmp_path, *options, "train.max_steps=1")
    queue, warmup, start = capsys.readouterr().err.splitlines()
    assert "method.queue_length=100 is longer than the data" in queue
    assert "optim.warmup_epochs=10" in warmup and warmup.endswith("never ends")
    assert "method.queue_start_epoch=15" in start and start.endswith("never starts")


@pytest.mark.slow
def test_frozen_prototypes_neither_learn_nor_decay(data, tmp_path):
    def prototypes_after(steps):
        small_run(data, tmp_path, "optim.weight_decay=10", f"train.max_steps={steps}", method="dino")
        return last_state(tmp_path)["method.prototypes.weight"]

    first = prototypes_after(1)
    torch.testing.assert_close(first.norm(dim=1), torch.ones(7))
    assert torch.equal(prototypes_after(5), first)
    assert not torch.equal(prototypes_after(6), first)


def test_more_clusters_than_images_are_refused(data, tmp_path):
    with pytest.raises(InputError, match="clusters=71 is more than the 70 training images"):
        small_run(data, tmp_path, "clusters=71")


@pytest.mark.slow
def test_a_profile_says_where_the_time_goes(data, tmp_path):
    small_run(data, tmp_path, "train.profile=true", "train.max_steps=8")
    table = (tmp_path / "profile/table.txt").read_text()
    assert all(f"equipart: {part}" in table for part in ("views", "forward", "loss", "backward", "update"))
    assert json.loads((tmp_path / "profile/trace.json").read_text())["traceEvents"]
