"""`train`, `eval`, `cluster` and `predict` take one path from an encoder to results."""

import csv
import re
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from equipart.clusters import cluster, predict
from equipart.clusters import embed as features
from equipart.errors import InputError
from equipart.models import load_encoder
from equipart.training import loop, scoring
from equipart.training.evaluate import evaluate
from fresh_ranks import run_fresh
from small_runs import METHODS, last_state, logged, small_run, write_patterns

pytestmark = pytest.mark.slow


def table(path):
    with path.open() as file:
        return list(csv.DictReader(file))


def assert_same_table(first, second):
    first, second = table(first), table(second)
    assert [(row["id"], row["cluster"]) for row in first] == [(row["id"], row["cluster"]) for row in second]
    assert [float(row["score"]) for row in first] == pytest.approx([float(row["score"]) for row in second], abs=3e-6)


def write_files(folder, count, side, white=()):
    """Noise in two class folders, which any change in resampling makes into another picture."""
    rng = np.random.default_rng(0)
    for number in range(count):
        pixels = rng.integers(0, 256, (side, side, 3), np.uint8) | np.uint8(255 * (number in white))
        (folder / f"kind{number % 2}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"kind{number % 2}/{number}.png")
    return folder


@pytest.mark.parametrize(
    ("method", "options"),
    [
        *((method, []) for method in METHODS),
        ("swav", ["train.precision=bf16"]),
        ("swav", ["eval.cluster_on=encoder"]),
        ("swav", ["eval.cluster_method=neighbours"]),
    ],
)
def test_clusters_are_numbered_by_size_and_predicted_again(tmp_path, method, options):
    run = tmp_path / "run"
    small_run(write_patterns(tmp_path), run, "clusters=7", "train.epochs=2", *options, method=method)
    sizes = Counter(int(row["cluster"]) for row in table(run / "clusters.csv"))
    assert [sizes[number] for number in range(7)] == sorted(sizes.values(), reverse=True)
    predict(run, tmp_path / "train.npz", tmp_path / "again.csv")
    assert_same_table(run / "clusters.csv", tmp_path / "again.csv")


def test_a_run_from_a_cache_is_predicted_again_from_the_files(tmp_path):
    photos, run = write_files(tmp_path / "photos", 26, 40), tmp_path / "run"
    small_run(photos, run, f"data.cache={tmp_path}/cache", "+data.cache_side=10", "train.epochs=1", kind="folder")
    predict(run, photos, tmp_path / "again.csv")
    assert_same_table(run / "clusters.csv", tmp_path / "again.csv")


@pytest.mark.parametrize("cluster_method", ["kmeans", "neighbours"])
def test_small_chunks_on_three_ranks_give_what_one_process_does(tmp_path, ranks, cluster_method):
    write_patterns(tmp_path, test=2)  # One rank has no test image.
    options = "train.precision=fp64", "train.epochs=1", f"eval.cluster_method={cluster_method}", "clusters=5"

    def in_small_chunks():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(features, "_CHUNK_VALUES", 23 * 8)
            return small_run(tmp_path, tmp_path / "three", *options)

    alone = small_run(tmp_path, tmp_path / "one", *options)
    for summary in ranks(3).run(in_small_chunks):
        assert [summary[name] for name in ("acc", "knn")] == [alone[name] for name in ("acc", "knn")]
    assert_same_table(tmp_path / "one/clusters.csv", tmp_path / "three/clusters.csv")


def test_every_command_skips_an_image_whose_features_are_nan(tmp_path):
    photos, run = write_files(tmp_path / "photos", 26, 8, white=[4]), tmp_path / "run"
    summary = small_run(photos, run, "+encoder._target_=custom_parts.BlindSpot", "data.labels=true", kind="folder")
    cluster(photos, 2, tmp_path / "out", encoder=run)
    predict(run, photos, tmp_path / "again.csv")
    for path in (run / "skipped.csv", tmp_path / "out/skipped.csv", tmp_path / "again.skipped.csv"):
        assert table(path) == [{"id": "kind0/4.png", "reason": "its embedding holds NaN or infinity"}]
    assert len(table(run / "clusters.csv")) == 25
    assert_same_table(run / "clusters.csv", tmp_path / "again.csv")
    assert evaluate(run, device="cpu")["knn"] == summary["knn"]


def test_mostly_nan_features_cost_the_scores_and_the_clusters_but_not_the_training(tmp_path, capsys):
    photos, run = write_files(tmp_path / "photos", 26, 8, white=range(20)), tmp_path / "run"
    options = "+encoder._target_=custom_parts.BlindSpot", "data.labels=true", "eval.every=2"
    with pytest.raises(InputError, match=r"NaN.* for 20 of 26 images"):
        small_run(photos, run, *options, kind="folder")
    assert "epoch 2 was not scored" in capsys.readouterr().err
    assert logged(run, "step")[-1] == 8


def test_the_encoder_is_saved_before_the_final_clustering(tmp_path, monkeypatch):
    def out_of_memory(*_, **__):
        raise MemoryError

    monkeypatch.setattr(scoring, "embed", out_of_memory)
    with pytest.raises(MemoryError):
        small_run(write_patterns(tmp_path), tmp_path / "run", "train.epochs=1")
    trained = last_state(tmp_path / "run")
    for name, tensor in load_encoder(tmp_path / "run").state_dict().items():
        assert torch.equal(tensor, trained[f"method.student.encoder.{name}"])


@pytest.mark.parametrize(("cluster_on", "count", "dim"), [("head", 20_000, 8192), ("encoder", 80_000, 2048)])
def test_the_final_clustering_holds_the_features_once(tmp_path, cluster_on, count, dim):
    write_patterns(tmp_path, count, test=50)
    options = "+encoder._target_=custom_parts.Wide", f"eval.cluster_on={cluster_on}", "eval.kmeans_restarts=1"
    options += (f"+encoder.dim={dim}",)

    def memory(field):
        return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])

    def measure():
        finish = loop.finish_run

        def watched(*arguments):
            before = memory("VmRSS")
            fields = finish(*arguments)
            (tmp_path / "growth").write_text(str(memory("VmHWM") - before))
            return fields

        loop.finish_run = watched
        assert "knn" in small_run(tmp_path, tmp_path / "run", "train.max_steps=1", *options)

    (ending,) = run_fresh(measure, 1, variables=lambda rank: {}).values()
    assert ending.status == 0, ending.output
    assert 1 < int((tmp_path / "growth").read_text()) / (4 * count * dim) < 1.5
