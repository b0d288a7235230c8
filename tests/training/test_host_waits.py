"""The host never waits for the simulated device in a step, and the share of time spent waiting for data."""

import itertools
import time
from unittest import mock

import pytest
import torch

from clusters.cluster_cases import write_images
from equipart.methods import Queue, SwAV
from equipart.models import build_encoder
from equipart.training.logging.profiling import Stopwatch
from equipart.training.step import Trainer
from equipart_data import MultiCrop
from simulated_device import simulated_device
from small_runs import logged, small_run, write_patterns

NO_BATCH_NORM = "encoder.name=class:custom_parts.Unnormalized", "+encoder.dropout=0.1"
EVERY_TERM = "method.contrastive_weight=1", "method.neighbour_weight=1"
# Each optimiser meets fp16's loss scaling or clipping, and each method another optimiser.
CASES = {
    "swav": ("swav", *EVERY_TERM, "optim.name=lars", "train.precision=fp16", "optim.grad_clip=1"),
    "micro-batches": ("swav", "train.micro_batch_size=7", "optim.name=muon", "train.precision=fp16"),
    "deepcluster": ("deepcluster", "optim.name=sgd", "train.precision=fp16"),
    "sela": ("sela", "optim.name=muon", "optim.frozen_batch_norm=true"),
    "propos": ("propos", "optim.name=lars", "optim.trust_clip=true"),
    "dino": ("dino", "method.targets=centre", "optim.name=adamw", "optim.grad_clip=1"),
    "dinov2": ("dinov2", "method.separate_head=true", "train.precision=fp16", "train.micro_batch_size=7"),
    "capi": ("capi", "train.precision=fp16"),
    "no batch norm": ("dino", *NO_BATCH_NORM, "optim.name=adamw", "train.precision=fp16"),
}
SMALL_VIT = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}
ENCODERS = {
    "resnet18": {},
    "timm:test_vit": {"drop_path_rate": 0.1},
    "timm:test_convnext": {},
    "hf:dinov2": {"config": {"model_type": "dinov2", **SMALL_VIT}},
}


class Finished(Exception):
    pass


class WaitingSwAV(SwAV):
    def after_step(self, batch):
        super().after_step(batch)
        assert batch.outputs["embeddings"].isfinite().all()


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """Three steps an epoch. One of them is short of a file."""
    folder = write_images(tmp_path_factory.mktemp("photos"), [19, 19])
    (folder / "kind0/broken.png").write_bytes(b"no image")
    return folder


def waits_in_steps(data, run_dir, method, *overrides, kind="folder"):
    """The waits in the first five steps of a run, and in its loop between steps of one epoch."""
    train_step = Trainer.train_step
    waits = []

    def watched(trainer, step, micro_batches):
        if step % 3 == 0:  # An epoch's end is logged, and its start may run k-means.
            device.reset()
        loss = train_step(trainer, step, micro_batches)
        assert device.operations.total() > 100
        waits.extend(device.waits)
        device.reset()
        if step == 4:
            raise Finished
        return loss

    options = "train.device=cuda", "train.log_every=100", *overrides
    with simulated_device() as device, mock.patch.object(Trainer, "train_step", watched), pytest.raises(Finished):
        small_run(data, run_dir, *options, method=method, kind=kind)
    return waits


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_no_step_waits(photos, tmp_path, case):
    assert waits_in_steps(photos, tmp_path, *CASES[case]) == []


def test_no_step_waits_for_arrays(tmp_path):
    assert waits_in_steps(write_patterns(tmp_path, 39), tmp_path / "run", "swav", kind="arrays") == []


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_no_step_waits_on_two_ranks(ranks, photos, tmp_path, case):
    assert ranks(2).run(waits_in_steps, photos, tmp_path, *CASES[case]) == [[], []]


def test_a_planted_wait_is_found_in_every_step(photos, tmp_path):
    waits = waits_in_steps(photos, tmp_path, "swav", f"method._target_={__name__}.WaitingSwAV")
    assert [wait.partition(":")[0] for wait in waits] == ["test_host_waits.py"] * 5


@pytest.mark.slow
@pytest.mark.parametrize("name", ENCODERS)
def test_no_encoder_waits(name):
    encoder = build_encoder(name, size=64, **ENCODERS[name])
    with simulated_device() as device:
        encoder.to("cuda").train()
        device.reset()
        for rows, size in [(2, 64), (3, 32), (0, 32)]:
            encoder(torch.randn(rows, 3, size, size, device="cuda")).sum().backward()
    assert device.waits == []


def test_a_filling_queue_on_a_device_leaves_zeros_for_a_batch_that_is_not_finite():
    with simulated_device() as device:
        queue = Queue(1, 3, 1).to("cuda")
        batches = torch.tensor([1, torch.nan, 2, 3, torch.inf], device="cuda").view(-1, 1, 1, 1)
        device.reset()
        held = []
        for batch in batches:
            queue.push(batch)
            held.append(queue.rows.flatten().clone())
    assert device.waits == []
    assert [rows.tolist() for rows in held] == [[1], [1, 0], [2, 1, 0], [3, 2, 1], [3, 2, 1]]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cpu", "cuda"])
def test_making_views_counts_as_waiting_for_data(tmp_path, monkeypatch, name):
    """On a clock that moves only by 3 s for a batch's views and by 1 s for its loss."""
    spent = []

    def taking(seconds, function):
        return lambda *arguments, **options: spent.append(seconds) or function(*arguments, **options)

    monkeypatch.setattr(time, "perf_counter", lambda: sum(spent))
    monkeypatch.setattr(MultiCrop, "__call__", taking(3, MultiCrop.__call__))
    monkeypatch.setattr(SwAV, "loss", taking(1, SwAV.loss))
    with simulated_device():
        small_run(write_patterns(tmp_path, 26), tmp_path / "run", f"train.device={name}", "train.epochs=1")
    assert logged(tmp_path / "run", "speed/share_waiting_for_data") == pytest.approx([0.75, 0.75])


def test_a_stopwatch_adds_a_span_once_the_device_has_finished_it(monkeypatch):
    monkeypatch.setattr(time, "perf_counter", itertools.count().__next__)
    with simulated_device() as device:
        stopwatch = Stopwatch(torch.device("cuda"))
        for _ in range(3):
            with stopwatch.running():
                pass
        assert (stopwatch.seconds, device.waits) == (0, [])
        torch.cuda.synchronize()
        assert stopwatch.seconds == 3
