"""The GPU's part of `equipart check`: on the simulated device, in Triton's interpreter, and with planted faults."""

import inspect
import os
import signal
import time
from contextlib import nullcontext
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch

from commands import equipart
from equipart.assign import dispatch
from equipart.launch.check import gpu
from equipart.launch.processes import Failure, run_isolated
from equipart_data.augment import render
from simulated_device import install

CPU = torch.device("cpu")
SMALL = {
    "views": {"batch_size": 1, "size": 7},
    "Sinkhorn": {"rows": 9, "clusters": 20},
    "swapped loss": {"rows": 9, "clusters": 20},
    "hard-label loss": {"rows": 9, "clusters": 20},
    "k-means": {"rows_per_cluster": 3, "clusters": 5},
}
prepare_process = gpu._prepare_process


def prepare_simulated_process(device):
    install()
    prepare_process(device)


@pytest.mark.slow
def test_the_command_trains_on_the_device_and_says_why_it_has_no_kernels():
    def before():
        install()
        gpu._prepare_process = prepare_simulated_process
        gpu.train_briefly = train_small

    endings = equipart("check", "--rows", 4, "--columns", 3, ranks=2, before=before)
    assert [ending.status for ending in endings] == [0, 0], endings
    assert "Passed: 12 steps of SwAV with tiny" in endings[0].output
    assert "Triton kernels are not used: " in endings[0].output
    assert "steps of SwAV" not in endings[1].output


def train_small(device):
    return gpu.train_briefly(device, "tiny", batch_size=4)


@pytest.mark.gpu
def test_the_command_finds_every_kernel_right():
    [ending] = equipart("check", variables=None, timeout=500)
    assert ending.status == 0 and "The kernels are right" in ending.output, ending.output


def prepare_interpreter():
    def use_kernels(device, dtype):
        return os.environ["EQUIPART_KERNELS"] == "1"

    dispatch.use_kernels = render.use_kernels = use_kernels
    dispatch.MIN_MATRIX_SCORES = dispatch.MIN_PRODUCT_SCORES = dispatch.MIN_CLUSTERS = 1
    torch.cuda.device = nullcontext
    gpu._REPEATS = 1


@pytest.mark.slow
def test_each_workload_runs_its_kernels_and_they_agree_in_the_interpreter(monkeypatch):
    triton = pytest.importorskip("triton")
    if triton.__version__.startswith("3.6.") and np.lib.NumpyVersion(np.__version__) >= "2.4.0":
        pytest.skip("Triton 3.6's interpreter needs NumPy before 2.4 for loops over a runtime bound")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    jobs = {
        name: partial(gpu.compare, partial(workload, **SMALL[name]), CPU)
        for name, workload in gpu.KERNEL_WORKLOADS.items()
    }
    for name, result in run_isolated(jobs, prepare_interpreter, 600):
        assert isinstance(result, gpu.Comparison), (name, result)
        assert 0 < result.error < gpu._TOLERANCE / 3, name  # Without a kernel, the results would be equal.


def test_the_full_sizes_are_large_enough_for_the_kernels():
    def sizes(workload):
        return [parameter.default for parameter in list(inspect.signature(workload).parameters.values())[1:]]

    with mock.patch.object(dispatch, "use_kernels", return_value=True):
        assert dispatch.fuse_matrix(torch.empty(sizes(gpu.sinkhorn_workload), device="meta"))
        for rows, clusters in map(sizes, (gpu.swapped_loss_workload, gpu.hard_loss_workload)):
            assert dispatch.fuse_products(torch.empty(2, rows, 128), clusters, None)
        assert dispatch.fuse_kmeans(CPU, torch.float32, sizes(gpu.kmeans_workload)[1], 128)


@pytest.mark.slow
def test_a_job_that_crashes_or_raises_does_not_stop_the_others():
    jobs = {"first": os.getpid, "crash": partial(signal.raise_signal, signal.SIGKILL), "second": os.getpid}
    jobs |= {"raise": partial(int, "x"), "third": os.getpid, "fourth": os.getpid}
    results = dict(run_isolated(jobs, os.getpid, 120))
    assert results["crash"] == Failure("its process was ended by signal 9 (Killed)")
    assert results["raise"].reason.startswith("ValueError: invalid literal")
    assert len({os.getpid(), results["first"], results["second"], results["third"]}) == 4
    assert results["third"] == results["fourth"]


def test_a_job_that_hangs_is_ended():
    results = run_isolated({"hang": partial(time.sleep, 1000)}, os.getpid, 0.5)
    assert dict(results) == {"hang": Failure("no result after 0.5 s")}


def faulty_workload(fault):
    return lambda device: (
        lambda: [torch.ones(3), torch.ones(3) + (fault if os.environ["EQUIPART_KERNELS"] == "1" else 0)]
    )


@pytest.mark.parametrize("fault", [0.1, torch.nan])
def test_a_wrong_kernel_is_found(fault, monkeypatch, capsys):
    monkeypatch.setenv("EQUIPART_KERNELS", "0")
    assert not gpu.report_kernels({"views": gpu.compare(faulty_workload(fault), CPU)})
    assert "WRONG" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("training", "kernel", "switch", "passes", "words"),
    [
        ("12 steps", gpu.Comparison(1e-3, 3, 1), "0", True, "right and faster"),
        ("12 steps", gpu.Comparison(1e-3, 1, 2), "1", True, "Slower: views"),
        ("12 steps", Failure("illegal address"), "0", True, "Do not set EQUIPART_KERNELS=1 on this GPU. Faulty: views"),
        ("12 steps", Failure("illegal address"), "1", False, "FAILED: illegal address"),
        (Failure("no cuDNN"), None, "0", False, "error: training on cpu failed: no cuDNN"),
    ],
)
def test_the_advice_and_the_verdict(training, kernel, switch, passes, words, monkeypatch, capsys):
    results = {"training": training, "obstacle": "", "views": kernel}
    monkeypatch.setattr(gpu, "run_isolated", lambda *_: (item for item in results.items()))
    monkeypatch.setenv("EQUIPART_KERNELS", switch)
    assert gpu.check_gpu(CPU) is passes
    assert words in "".join(capsys.readouterr())
