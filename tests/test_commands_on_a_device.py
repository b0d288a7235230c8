"""Every method and command on the simulated device, on one and two ranks, against the CPU."""

import json
import shutil
import sys
from unittest import mock

import numpy as np
import pytest
import torch

from clusters.cluster_cases import assert_same_table, assigned, planted, write_images, write_tiny_encoder
from commands import equipart
from equipart import cli
from equipart.clusters import cluster, predict, select, similar
from equipart.clusters.fit import fitter
from equipart.launch.sweep.jobs import Job
from equipart.launch.sweep.local import Runner
from equipart.launch.sweep.worker import work
from equipart.methods import SwAV
from fresh_ranks import results, run_fresh
from simulated_device import install, simulated_device
from small_runs import METHODS, assert_same_steps, last_state, small_overrides, small_run, write_patterns

pytestmark = pytest.mark.slow

EXACT = "train.precision=fp64", "optim.name=sgd", "optim.lr=1", "train.epochs=2", "train.batch_size=23"
EVERY_TERM = "method.contrastive_weight=1", "method.neighbour_weight=1", "method.neighbour_count=3"


class ForgetfulSwAV(SwAV):
    def loss(self, batch):
        return super().loss(batch) + torch.zeros(3).sum(0, keepdim=True)


def few_restarts():
    """Every operation on the simulated device is slow, and more restarts or images would run the same lines."""
    return mock.patch.multiple(fitter, _MAX_RESTARTS=2, _MAX_DIFFUSION_RESTARTS=2, _MIN_DIFFUSION_CLUSTER_SIZE=10)


@pytest.fixture(autouse=True)
def few_restarts_on_the_cpu_too():
    with few_restarts():
        yield


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_patterns(tmp_path_factory.mktemp("data"), test=11)


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = write_images(tmp_path_factory.mktemp("photos"), [15, 10, 5])
    (folder / "kind0/broken.png").write_bytes(b"no image")
    return folder


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return write_tiny_encoder(tmp_path_factory.mktemp("encoder"))


def on_device(function, *arguments, backend="nccl", **options):
    with simulated_device(backend) as device, few_restarts():
        result = function(*arguments, **options)
    assert device.operations, "nothing ran on the device"
    return result


def command(*arguments):
    cli.app([str(argument) for argument in arguments], standalone_mode=False)


@pytest.mark.parametrize("method", [*METHODS, "dinov2"])
def test_a_run_takes_the_steps_of_the_cpu_and_resumes_on_two_ranks(ranks, data, tmp_path, method):
    options = [*EXACT, *(EVERY_TERM if method == "swav" else ())]
    if method == "dinov2":
        options += ["optim.lr=0.1"]  # timm resizes positions in float32, and a high rate would magnify that rounding.
        options += ["eval.cluster_on=encoder"]  # So small a head gives all images one direction, but for rounding.
    small_run(data, tmp_path / "cpu", *options, method=method)
    options += ["train.device=cuda", "eval.every=1"]
    on_device(small_run, data, tmp_path / "device", *options, "train.max_steps=4", method=method)
    ranks(2).run(on_device, small_run, data, tmp_path / "device", *options, method=method)
    assert_same_steps(tmp_path / "device", tmp_path / "cpu")
    assert assigned(tmp_path / "device/clusters.csv") == assigned(tmp_path / "cpu/clusters.csv")


def test_a_planted_fault_passes_on_the_cpu_and_is_caught_on_the_device(data, tmp_path):
    options = f"method._target_={__name__}.ForgetfulSwAV", "train.max_steps=1"
    small_run(data, tmp_path / "cpu", *options)
    with pytest.raises(RuntimeError, match=r"add: expected all tensors on the device, but \[\[1\]\] are on the host"):
        on_device(small_run, data, tmp_path / "device", *options, "train.device=cuda")


@pytest.mark.parametrize(
    ("backend", "option"),
    [("gloo", "train.workers=1"), ("nccl", "train.micro_batch_size=12"), ("nccl", "parallel.spatial=2")],
)
def test_other_ways_to_use_two_ranks(ranks, photos, tmp_path, backend, option):
    options = [*EXACT, option, "train.batch_size=15", "train.epochs=1", "eval.cluster_method=neighbours"]
    ranks(2).run(small_run, photos, tmp_path / "cpu", *options, kind="folder")
    options += ["train.device=cuda"]
    ranks(2).run(on_device, small_run, photos, tmp_path / "device", *options, kind="folder", backend=backend)
    assert_same_steps(tmp_path / "device", tmp_path / "cpu")


@pytest.mark.parametrize(("precision", "optimizer"), [("fp16", "lars"), ("bf16", "adamw"), ("fp32", "muon")])
def test_mixed_precision_resumes_to_the_same_state(data, tmp_path, precision, optimizer):
    options = f"train.precision={precision}", f"optim.name={optimizer}", "train.device=cuda", "train.max_steps=3"
    on_device(small_run, data, tmp_path / "whole", *options)
    on_device(small_run, data, tmp_path / "resumed", *options, "train.max_steps=2")
    on_device(small_run, data, tmp_path / "resumed", *options)
    torch.testing.assert_close(last_state(tmp_path / "resumed"), last_state(tmp_path / "whole"), atol=0, rtol=0)


def test_train_and_eval_start_their_own_ranks(data, tmp_path):
    overrides = small_overrides(data, tmp_path, "train.device=auto", "train.epochs=1")
    trained = equipart("train", *overrides, ranks=2, before=install)
    assert [ending.status for ending in trained] == [0, 0], trained
    assert "cuda" in trained[0].output and "nccl" in trained[0].output
    assert "bf16" in (tmp_path / "config.yaml").read_text()

    knn = json.loads((tmp_path / "summary.json").read_text())["knn"]
    for size in (1, 2):
        scored = equipart("eval", tmp_path, "--device", "cuda", ranks=size, before=install)
        assert [ending.status for ending in scored] == [0] * size, scored
        assert f"{knn:.3f}" in scored[0].output


@pytest.mark.parametrize("size", [1, 2])
def test_a_sweep_gives_its_job_the_device_and_status_reports_it(data, tmp_path, monkeypatch, capsys, size):
    """The job is started here, since a new interpreter would have no simulated device."""
    monkeypatch.setattr(sys, "path", list(sys.path))  # A sweep adds the working folder.
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    overrides = small_overrides(data, None, "train.device=cuda", "train.epochs=1", "train.batch_size=35")
    overrides.remove("run_dir=None")
    with simulated_device(), mock.patch.object(Runner, "run") as run:
        command("sweep", tmp_path, *overrides, f"--ranks={size}")
    [slot] = run.call_args.args[0]
    assert slot["CUDA_VISIBLE_DEVICES"] == "0"

    def status():
        capsys.readouterr()
        with simulated_device():
            command("status", tmp_path, "--json")
        return json.loads(capsys.readouterr().out)[0]

    run_dir = tmp_path / status()["run_dir"]
    job = Job.load(run_dir)
    endings = run_fresh(lambda: on_device(work, run_dir, job.config, backend="gloo" if size > 1 else "nccl"), size)
    assert results(endings) == [None] * size
    assert status()["status"] == "done"


@pytest.mark.parametrize("method", ["kmeans", "neighbours"])
def test_cluster_and_predict_give_the_clusters_of_the_cpu(ranks, photos, encoder, tmp_path, method):
    options = {"encoder": encoder, "method": method, "precision": "fp32"}
    cluster(photos, "2,3,6", tmp_path / "cpu", device="cpu", **options)
    on_device(cluster, photos, "2,3,6", tmp_path / "one", device="cuda", **options)
    ranks(2).run(on_device, cluster, photos, "2,3,6", tmp_path / "two", device="cuda", **options)
    on_device(command, "predict", tmp_path / "cpu", photos, "--out", tmp_path / "one.csv", "--device", "cuda")
    ranks(2).run(on_device, predict, tmp_path / "cpu", photos, tmp_path / "two.csv", device="cuda")
    for name in ("one", "two"):
        embeddings = [np.load(tmp_path / folder / "embeddings.npy") for folder in (name, "cpu")]
        np.testing.assert_allclose(*embeddings, atol=1e-4)
        assert assigned(tmp_path / name / "clusters.csv") == assigned(tmp_path / "cpu/clusters.csv")
        assert_same_table(tmp_path / f"{name}.csv", tmp_path / "cpu/clusters.csv")


def test_select_draws_the_subset_of_the_cpu(ranks, photos, encoder, tmp_path):
    cluster(photos, 3, tmp_path, encoder=encoder, method="kmeans", precision="fp32", device="cpu")
    ids = select(tmp_path, 9, tmp_path / "cpu.csv", device="cpu")
    shutil.rmtree(tmp_path / "embedding_store")
    on_device(command, "select", tmp_path, "--n", 9, "--out", tmp_path / "one.csv", "--device", "cuda")
    assert (tmp_path / "one.csv").read_bytes() == (tmp_path / "cpu.csv").read_bytes()
    assert ranks(2).run(on_device, select, tmp_path, 9, device="cuda") == [ids, ids]


def test_similar_finds_the_images_of_the_cpu(ranks, photos, encoder, tmp_path):
    cluster(photos, 3, tmp_path, encoder=encoder, method="kmeans", precision="fp32", device="cpu")
    ids = [row["id"] for row in similar(tmp_path, "kind1/3.png", device="cpu")]
    found = [on_device(similar, tmp_path, photos / "kind1/3.png", device="cuda")]
    shutil.rmtree(tmp_path / "embedding_store")
    (tmp_path / "embeddings.npy").unlink()
    found += ranks(2).run(on_device, similar, tmp_path, photos / "kind1/3.png", device="cuda")
    assert [[row["id"] for row in rows] for rows in found] == [ids] * 3


@pytest.mark.parametrize(("dim", "method"), [(32, "neighbours"), (32, "kmeans"), (3, "auto")])
def test_labels_are_followed_as_on_the_cpu(dim, method, tmp_path):
    rows, _ = planted([60, 50, 40, 30], dim, noise=0.1)
    for folder in ("cpu", "cuda"):
        (tmp_path / folder).mkdir()
        labels = zip([0, 1, 60, 110, 111, 2], "aaabbb", strict=True)
        (tmp_path / folder / "labels.csv").write_text("id,name\n" + "".join(f"train/{n},{x}\n" for n, x in labels))
    cluster(rows, 3, tmp_path / "cpu", method=method, device="cpu")
    on_device(cluster, rows, 3, tmp_path / "cuda", method=method, device="cuda")
    assert_same_table(tmp_path / "cpu/clusters.csv", tmp_path / "cuda/clusters.csv")
    found = on_device(predict, tmp_path / "cuda", rows, report=tmp_path / "new.html", device="cuda")
    assert [row["cluster"] for row in found] == list(assigned(tmp_path / "cpu/clusters.csv").values())


def test_a_result_made_on_the_device_is_exported(photos, encoder, tmp_path):
    with simulated_device():
        command("cluster", photos, "--k", "auto", "--encoder", encoder, "--out", tmp_path)
        for format in ("encoder", "folders"):
            command("export", tmp_path, "--format", format)
            assert any((tmp_path / "export" / format).iterdir())


@pytest.mark.parametrize(("backend", "size"), [("nccl", 1), ("nccl", 2), ("gloo", 2)])
def test_check_passes(backend, size):
    options = "--rows", 4, "--columns", 3, "--collectives-only"
    endings = equipart("check", *options, ranks=size, before=lambda: install(backend), variables=None)
    assert [ending.status for ending in endings] == [0] * size, endings
    assert "cuda:0 simulated" in endings[0].output
    assert f"over {backend}" in endings[0].output
