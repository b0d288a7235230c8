"""Runs of SimCLR, BYOL, distillation, CAPI and a method with its own head: ranks, resuming, teachers and results."""

import csv
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from equipart.clusters import export, predict
from equipart.errors import InputError
from equipart.methods import Distill
from equipart.models import build_encoder, save_encoder
from equipart.training.evaluate import evaluate
from simulated_device import simulated_device
from small_runs import assert_same_steps, last_state, logged, small_run, write_patterns

pytestmark = pytest.mark.slow

# Adam would hide a gradient that is wrong by a constant factor.
EXACT = "train.precision=fp64", "optim.name=sgd", "optim.lr=0.1", "train.epochs=2"
ONE_VIEW = "views.large.count=1", "views.small.count=0"
CASES = {
    "simclr": ("simclr",),
    "byol": ("byol",),
    "distill": ("distill", "method.cache_targets=false", "method.hidden_dim=8"),
    "cached": ("distill", "method.cache_targets=true", *ONE_VIEW),
    "capi": ("capi",),
    "own head": ("simclr", "method._target_=custom_parts.VICReg"),
}


def write_teacher(path, seed=0):
    """Of another size and normalisation than the students."""
    torch.manual_seed(seed)
    shape = {"widths": [6, 24], "strides": [2, 2], "grid": 2}
    save_encoder(build_encoder("tiny", size=16, pixel_mean=[0.2] * 3, pixel_std=[0.7] * 3, **shape), path)
    return path


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Two batches of 13 an epoch."""
    folder = write_patterns(tmp_path_factory.mktemp("data"), 27)
    write_teacher(folder.with_suffix(".safetensors"))
    return folder


def run(data, run_dir, case, *overrides):
    method, *options = CASES[case]
    if method == "distill":
        options.append(f"method.teacher={data.with_suffix('.safetensors')}")
    return small_run(data, run_dir, *options, *overrides, method=method)


def run_on_device(*arguments):
    with simulated_device():
        return run(*arguments, "train.device=cuda")


@pytest.fixture(scope="module")
def reference(data, tmp_path_factory):
    root = tmp_path_factory.mktemp("reference")

    def folder(case):
        if not (root / case).exists():
            run(data, root / case, case, *EXACT)
        return root / case

    return folder


def clusters(path):
    with path.open() as file:
        return [row["cluster"] for row in csv.DictReader(file)]


@pytest.mark.parametrize("case", CASES)
def test_three_ranks_take_the_steps_of_one_process(ranks, data, reference, tmp_path, case):
    ranks(3).run(run, data, tmp_path, case, *EXACT, "train.max_steps=3")
    ranks(3).run(run, data, tmp_path, case, *EXACT, "parallel.shard=true")
    assert len(logged(tmp_path)) == 4
    assert_same_steps(tmp_path, reference(case))
    assert clusters(tmp_path / "clusters.csv") == clusters(reference(case) / "clusters.csv")


@pytest.mark.parametrize("case", CASES)
def test_a_run_resumes_bit_for_bit_and_predicts_its_own_clusters(data, reference, tmp_path, case):
    folder = tmp_path / "run"
    run(data, folder, case, *EXACT, "train.max_steps=1")
    run(data, folder, case, *EXACT)
    assert logged(folder) == logged(reference(case))
    torch.testing.assert_close(last_state(folder), last_state(reference(case)), atol=0, rtol=0)
    predict(folder, data, out=tmp_path / "again.csv")
    assert clusters(tmp_path / "again.csv") == clusters(folder / "clusters.csv")


@pytest.mark.parametrize("case", ["distill", "cached", "capi"])
def test_micro_batches_that_leave_a_rank_empty(ranks, data, tmp_path, case):
    options = *EXACT, "train.epochs=1", "train.micro_batch_size=11"
    run(data, tmp_path / "one", case, *options)
    ranks(3).run(run, data, tmp_path / "three", case, *options)
    assert_same_steps(tmp_path / "three", tmp_path / "one")


@pytest.mark.parametrize("case", ["simclr", "byol", "distill", "cached", "capi"])
def test_the_device_takes_the_steps_of_the_cpu(data, reference, tmp_path, case):
    run_on_device(data, tmp_path, case, *EXACT)
    assert_same_steps(tmp_path, reference(case))


def test_a_checkpoint_does_not_hold_the_teacher_and_refuses_another(data, tmp_path):
    teacher = write_teacher(tmp_path / "teacher.safetensors")
    run(data, tmp_path / "run", "distill", f"method.teacher={teacher}", "train.max_steps=1")
    stored = {name: tensor.numel() for name, tensor in last_state(tmp_path / "run").items() if "teacher" in name}
    assert stored == {"teachers.teacher": 1}

    moved = shutil.move(teacher, tmp_path / "moved.safetensors")
    write_teacher(teacher, seed=1)
    with pytest.raises(InputError, match="has other weights than this run has learnt from"):
        run(data, tmp_path / "run", "distill", f"method.teacher={teacher}")
    assert run(data, tmp_path / "run", "distill", f"method.teacher={moved}")["status"] == "done"


def test_a_run_can_be_the_teacher_and_an_unfinished_student_is_scored(data, reference, tmp_path, monkeypatch):
    monkeypatch.chdir(reference("byol").parent)
    run(data, tmp_path, "cached", "method.teacher=byol", "train.max_steps=2")
    monkeypatch.chdir(tmp_path)
    expected = evaluate(tmp_path, out=tmp_path / "finished.json")
    (tmp_path / "model.safetensors").unlink()
    assert evaluate(tmp_path, out=tmp_path / "unfinished.json")["knn"] == expected["knn"]


def test_the_teacher_gets_the_students_crops_in_the_detail_of_the_files(tmp_path, monkeypatch):
    """Stripes that are too fine for the student's 8 pixels, over a slope that shows where a crop lies."""
    (tmp_path / "images").mkdir()
    for number in range(13):
        pixels = 60 + 4 * np.arange(32)[:, None] + 50 * (np.arange(32) // 2 % 2) + number
        Image.fromarray(pixels.astype(np.uint8)).convert("RGB").save(tmp_path / f"images/{number}.png")
    seen = []
    forward = Distill.forward

    def watched(method, views):
        wanted = method.teacher.encoder.preprocessing
        seen.append((views[0], views.render(wanted), method.student.encoder.preprocessing, wanted))
        assert torch.equal(views.render(replace(seen[-1][2], size=8)), views[0])
        return forward(method, views)

    monkeypatch.setattr(Distill, "forward", watched)
    options = [f"method.teacher={write_teacher(tmp_path / 'teacher.safetensors')}", "method.cache_targets=false"]
    options += [f"views.large.{key}" for key in ("scale=[0.5,0.7]", "rotation=0", "shear=0", "elastic=0", "shift=0")]
    options += ["views.large.gamma=[1,1]", "views.large.zoom=[1,1]"]
    small_run(tmp_path / "images", tmp_path / "run", *options, "train.epochs=1", method="distill", kind="folder")

    student, teacher, given, wanted = seen[-1]
    assert teacher.shape == (2, 13, 3, 16, 16)
    student = student[:, :, 0] * given.std[0] + given.mean[0]
    teacher = teacher[:, :, 0] * wanted.std[0] + wanted.mean[0]
    torch.testing.assert_close(teacher.mean((2, 3)), student.mean((2, 3)), atol=0.01, rtol=0)
    assert student.mean((2, 3)).std() > 0.03  # The crops differ by far more than that.
    assert teacher.diff(dim=3).abs().mean() > 2 * student.diff(dim=3).abs().mean()


def test_a_cache_of_images_keeps_the_detail_that_the_teacher_needs(tmp_path):
    (tmp_path / "images").mkdir()
    for number, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (13, 64, 64, 3), np.uint8)):
        Image.fromarray(pixels).save(tmp_path / f"images/{number}.png")
    save_encoder(build_encoder("tiny", size=64, widths=[4], strides=[2]), tmp_path / "teacher.safetensors")
    targets = []
    for cached in ("true", "false"):
        options = f"method.teacher={tmp_path}/teacher.safetensors", f"train.cache_images={cached}", "train.epochs=1"
        small_run(tmp_path / "images", tmp_path / cached, *options, method="distill", kind="folder")
        targets.append(last_state(tmp_path / cached)["method.bank.embeddings"])
    torch.testing.assert_close(*targets)
    card = (export(tmp_path / "true") / "README.md").read_text()
    assert "from the teacher `teacher.safetensors`" in card


def test_a_student_learns_its_teachers_features(data, tmp_path):
    summary = run(data, tmp_path, "cached", "train.epochs=20", "optim.lr=0.5")
    assert logged(tmp_path)[-1] < 0.2 * logged(tmp_path)[0]
    assert summary["health"]["verdict"] == "learning"


def test_only_a_method_that_says_so_takes_one_view(data, tmp_path):
    with pytest.raises(InputError, match="views needs a count of at least 2 with the role global"):
        run(data, tmp_path, "simclr", *ONE_VIEW)
    summary = run(data, tmp_path, "simclr", *ONE_VIEW, "method._target_=custom_parts.Lonely")
    assert (summary["status"], summary["health"]["verdict"]) == ("done", "not measured")
    assert "matching" not in summary["health"]
