"""A size past its limit, or a failed allocation, gives one line that names the setting to change."""

import errno
import sys

import numpy as np
import pytest
import torch

from commands import equipart
from equipart import cli
from equipart.clusters.embed import Features
from equipart.clusters.fit import fitter
from equipart.errors import InputError, one_line_errors
from equipart.methods import SwAV
from equipart.models import Encoder, Prototypes
from equipart.training import compose_settings, scoring
from small_runs import small_overrides, small_run, write_patterns


def allocate_too_much(*_, **__):
    """More than any machine can address, so that the real allocator fails and nothing is used."""
    torch.empty(2**60, dtype=torch.uint8)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = write_patterns(tmp_path_factory.mktemp("data"))
    small_run(folder, folder / "run", "train.max_steps=1")
    return folder


@pytest.fixture
def error_of(monkeypatch, capsys, tmp_path):
    """Run a command that must fail, and return its only line of error."""

    def run(*arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "path", list(sys.path))
        monkeypatch.setattr(sys, "argv", ["equipart", *map(str, arguments)])
        monkeypatch.setenv("HYDRA_FULL_ERROR", "1")
        monkeypatch.setattr(cli, "keep_freed_memory", lambda: None)
        monkeypatch.setattr("equipart.cli.training.keep_freed_memory", lambda: None)
        with pytest.raises(SystemExit) as ending:
            cli.main()
        (line,) = [line for line in capsys.readouterr().err.splitlines() if not line.startswith("warning:")]
        assert ending.value.code == 1
        return line

    return run


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("train method.prototypes=1000000000", "method.prototypes must be at most 4,000,000, not 1,000,000,000"),
        ("sweep sweep optim.lr=interval(0.0,1.0) --samples 1000000", "--samples must be at most 10,000"),
        ("train clusters=1000000000", "clusters=1000000000 is more than the 1797 training images"),
        ("sweep sweep method.prototypes=10,1000000000", "method.prototypes must be at most"),
        ("sweep sweep --ranks 1000000", "--ranks must be at most 1,000"),
        ("cluster {data} --out out --k 2 --size 1000000", "--size must be at most 8,192"),
        ("cluster {data} --out out --k 1000000000", "--k 1000000000 is more than the 70 images"),
    ],
)
def test_a_size_past_its_limit(error_of, data, command, words):
    assert words in error_of(*command.format(data=data / "train.npz").split())


@pytest.mark.parametrize(
    ("key", "limit"),
    [
        ("method.queue_length", "100,000,000"),
        ("views.large.size", "32,768"),
        ("views.small.count", "1,000"),
        ("eval.kmeans_restarts", "10,000"),
        ("method.sinkhorn_iters", "1,000,000"),
        ("train.workers", "1,000"),
    ],
)
def test_a_setting_past_its_limit(key, limit):
    with pytest.raises(InputError, match=f"{key} must be at most {limit},"):
        compose_settings([f"{key}=1000000000"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("owner", "name", "words"),
    [
        (Encoder, "forward", "choose a smaller encoder, or lower encoder.widths=[4, 8] or encoder.grid=2"),
        (Prototypes, "__init__", "lower method.prototypes=7 or method.queue_length=30"),
        (SwAV, "loss", "train.micro_batch_size below 13, or in a new run lower train.batch_size=13 or views.large"),
        (scoring, "collect", "lower eval.size_factor=1.0"),
        (fitter, "spherical_kmeans", "fewer than clusters=4"),
    ],
)
def test_each_phase_of_training_names_its_own_settings(error_of, data, monkeypatch, owner, name, words):
    monkeypatch.setattr(owner, name, allocate_too_much)
    line = error_of("train", *small_overrides(data, "run", "train.max_steps=1"))
    assert line.startswith(f"error: out of memory ({2**60} bytes more were needed)") and words in line


@pytest.mark.parametrize(
    ("command", "owner", "name", "words"),
    [
        ("cluster {data}/train.npz --k 2 --out out --encoder {data}/run", Encoder, "forward", "smaller --encoder"),
        ("cluster {data}/train.npz --k 2 --out out --encoder {data}/run", Features, "usable", "lower --batch-size"),
        ("cluster {data}/train.npz --k 2 --out out --encoder {data}/run", fitter, "spherical_kmeans", "lower --k"),
        ("predict {data}/run {data}/train.npz --out new.csv", Encoder, "forward", "lower --batch-size"),
        ("export {data}/run --format onnx --out out", torch.onnx, "export", "--format encoder"),
        ("eval {data}/run", fitter, "spherical_kmeans", "use more ranks"),
    ],
)
def test_each_command_names_its_own_flags(error_of, data, monkeypatch, command, owner, name, words):
    monkeypatch.setattr(owner, name, allocate_too_much)
    line = error_of(*command.format(data=data).split())
    assert line.startswith("error: out of memory") and words in line


def raising(error):
    def fail():
        raise error

    return fail


@pytest.mark.parametrize(
    ("fail", "words"),
    [
        (lambda: np.empty(2**60, np.uint8), "out of memory (1.00 EiB more were needed)"),
        (lambda: bytearray(2**60), "out of memory (MemoryError)"),
        (raising(OSError(errno.ENOMEM, "Cannot allocate memory")), "out of memory (OSError"),
        (raising(torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.\nSee")), "GPU memory (2.00"),
        (raising(RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED\nmore")), "out of GPU memory"),
    ],
)
def test_each_librarys_error_is_one_line(capsys, fail, words):
    with pytest.raises(SystemExit), one_line_errors():
        fail()
    (line,) = capsys.readouterr().err.splitlines()
    assert words in line


def test_any_other_error_keeps_its_traceback():
    with pytest.raises(RuntimeError, match="size of tensor"), one_line_errors():
        torch.ones(2) + torch.ones(3)


def test_a_program_still_catches_torchs_own_error(data, tmp_path, monkeypatch):
    monkeypatch.setattr(SwAV, "loss", lambda *_: raising(torch.OutOfMemoryError("CUDA out of memory"))())
    with pytest.raises(torch.OutOfMemoryError, match=r"set train\.micro_batch_size"):
        small_run(data, tmp_path)


@pytest.mark.slow
def test_every_rank_names_the_setting_when_one_runs_out(data, tmp_path):
    def starve_rank_1():
        import os

        if os.environ["RANK"] == "1":
            SwAV.after_step = lambda *_: torch.empty(2**60, dtype=torch.uint8)

    for ending in equipart("train", *small_overrides(data, tmp_path), ranks=2, before=starve_rank_1):
        assert ending.status == 1 and "Traceback" not in ending.output
        assert "out of memory" in ending.output and "train.micro_batch_size" in ending.output
