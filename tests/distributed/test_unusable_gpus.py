"""A machine whose GPU torch cannot use, made of a script for `nvidia-smi` and a torch that reports none."""

import warnings
from types import SimpleNamespace

import pytest
import torch

from equipart import cli
from equipart.distributed import initialize
from equipart.distributed.startup import initialization
from equipart.errors import InputError

OLD_DRIVER = r"cannot use this machine's Tesla T4 \(the NVIDIA driver is 535\).*install driver 580 or newer"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def make(listing=None, *, cuda="13.0", warning=None):
        def is_available():
            if warning:
                warnings.warn(warning, stacklevel=1)
            return False

        if listing:
            (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{listing}'\n")
            (tmp_path / "nvidia-smi").chmod(0o755)
        monkeypatch.setattr(torch.cuda, "is_available", is_available)
        monkeypatch.setattr(torch.version, "cuda", cuda)

    monkeypatch.setenv("PATH", str(tmp_path))
    for name in ("CUDA_VISIBLE_DEVICES", "SLURM_GPUS_ON_NODE", "SLURM_JOB_GPUS", "SM_NUM_GPUS"):
        monkeypatch.delenv(name, raising=False)
    initialization._warn_once.cache_clear()
    return make


@pytest.mark.parametrize(
    ("listing", "options", "words"),
    [
        ("Tesla T4, 535.104.05", {}, "the NVIDIA driver is 535). For its CUDA 13.0, install driver 580 or newer"),
        ("Tesla T4, 580.65.06", {"cuda": None}, "built without CUDA"),
        ("Tesla T4, 580.65.06", {}, "Check CUDA_VISIBLE_DEVICES"),
        (None, {"warning": "CUDA initialization: The driver is too old. Please"}, "The driver is too old)"),
    ],
)
def test_auto_takes_the_cpu_and_says_why_once(machine, capsys, listing, options, words):
    machine(listing, **options)
    assert initialize().type == initialize().type == "cpu"
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("warning: RUNNING ON THE CPU") and words in line


def test_nothing_is_said_where_no_gpu_is_expected(machine, monkeypatch, capsys):
    machine("No devices were found")
    initialize()
    machine("Tesla T4, 535.104.05")
    monkeypatch.setenv("SLURM_GPUS_ON_NODE", "1")
    initialize(device="cpu")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    initialize()
    assert not capsys.readouterr().err


@pytest.mark.parametrize("variable", ["SLURM_GPUS_ON_NODE", "SM_NUM_GPUS"])
def test_a_job_that_was_given_gpus_is_refused(machine, monkeypatch, variable):
    machine("Tesla T4, 535.104.05")
    monkeypatch.setenv(variable, "4")
    with pytest.raises(InputError, match=f"{variable}=4.*{OLD_DRIVER}"):
        initialize()


def test_a_step_of_a_batch_job_that_holds_gpu_0_is_refused_without_slurms_commands(machine, monkeypatch):
    machine()
    monkeypatch.setenv("SLURM_JOB_GPUS", "0")
    with pytest.raises(InputError, match=r"holds GPUs.*--gpus-per-node"):
        initialize()


@pytest.mark.parametrize(
    "command", ["cluster . --k 2 --out out --device cuda", "check --device cuda", "sweep out train.device=cuda"]
)
def test_a_command_that_asks_for_a_gpu_is_refused(machine, monkeypatch, tmp_path, command):
    machine("Tesla T4, 535.104.05")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=OLD_DRIVER):
        cli.app(command.split(), standalone_mode=False)


def test_a_gpu_older_than_the_build_is_refused(monkeypatch):
    gpu = SimpleNamespace(name="Tesla V100", major=7, minor=0)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90a", "sm_120", "compute_120"])
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: gpu)
    with pytest.raises(InputError, match=r"needs compute capability 7\.5, and the Tesla V100 has 7\.0"):
        initialization._check_architecture(torch.device("cuda"))
    gpu.minor = 5
    initialization._check_architecture(torch.device("cuda"))
