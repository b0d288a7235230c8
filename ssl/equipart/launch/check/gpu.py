"""The part of `equipart check` for one GPU: does it train, and are the Triton kernels right and faster?"""

import logging
import os
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from equipart.common.console import print_table
from equipart.launch.check import workloads
from equipart.launch.check.isolation import Failure, run_isolated
from equipart_data import kernel_switch

_SWITCH = "EQUIPART_KERNELS"
_TIMEOUT_SECONDS = 300  # for each workload, including compilation
_REPEATS = 5
_TOLERANCE = 1e-2  # The kernels multiply in fp16, which gives relative errors of about 1e-3.


@dataclass(frozen=True)
class Comparison:
    error: float  # relative, of the kernel's output that is farthest from its twin's
    twin_seconds: float
    kernel_seconds: float


def check_gpu(device: torch.device) -> bool:
    """Print the findings, and return whether `device` works. Faulty kernels count only if they are switched on."""
    print(f"Training on {device}, and comparing each Triton kernel with plain PyTorch", flush=True)
    jobs: dict[str, Callable[[], Any]] = {
        "training": partial(workloads.train_briefly, device),
        "obstacle": partial(_why_no_kernels, device),
        **{name: partial(compare, workload, device) for name, workload in workloads.KERNEL_WORKLOADS.items()},
    }
    with closing(run_isolated(jobs, partial(_prepare_process, device), _TIMEOUT_SECONDS)) as results:
        _, training = next(results)
        if isinstance(training, Failure):
            print(f"error: training on {device} failed: {training.reason}", file=sys.stderr, flush=True)
            return False
        print(f"Passed: {training}", flush=True)

        _, obstacle = next(results)
        if obstacle:
            print(obstacle.reason if isinstance(obstacle, Failure) else obstacle, flush=True)
            return True
        are_right = report_kernels(dict(results))
    if not are_right and os.environ.get(_SWITCH) == "1":
        print(f"error: {_SWITCH}=1 is set, and a kernel is faulty on {device}", file=sys.stderr, flush=True)
        return False
    return True


def compare(workload: workloads.Workload, device: torch.device) -> Comparison:
    """Run `workload` without the kernels and with them."""
    torch.manual_seed(0)
    job = workload(device)
    os.environ[_SWITCH] = "0"
    expected, twin_seconds = _run_and_time(job, device)
    os.environ[_SWITCH] = "1"
    found, kernel_seconds = _run_and_time(job, device)
    errors = [_relative_error(*pair) for pair in zip(found, expected, strict=True)]
    return Comparison(float(torch.stack(errors).max()), twin_seconds, kernel_seconds)


def report_kernels(results: Mapping[str, Comparison | Failure]) -> bool:
    """Print a table and advice. Return False if a kernel failed or gave a wrong result."""
    lines = []
    faulty = []
    slower = []
    for name, result in results.items():
        if isinstance(result, Failure):
            faulty.append(name)
            lines.append([name, f"FAILED: {result.reason}", "-", "-", "-", "-"])
            continue
        is_right = result.error <= _TOLERANCE
        speed_up = result.twin_seconds / result.kernel_seconds
        if not is_right:
            faulty.append(name)
        if speed_up < 1:
            slower.append(name)
        times = [f"{seconds * 1e3:.2f} ms" for seconds in (result.twin_seconds, result.kernel_seconds)]
        lines.append([name, "ok" if is_right else "WRONG", f"{result.error:.0e}", *times, f"{speed_up:.2f} x"])

    print_table(["kernel", "result", "relative error", "PyTorch", "Triton", "speed-up"], lines)
    advice = f"The kernels are right and faster. Set {_SWITCH}=1 to use them."
    if faulty:
        advice = f"Do not set {_SWITCH}=1 on this GPU. Faulty: {', '.join(faulty)}"
    elif slower:
        advice = f"The kernels are right, but time your own run before you set {_SWITCH}=1. Slower: {', '.join(slower)}"
    print(advice, flush=True)
    return not faulty


def _prepare_process(device: torch.device) -> None:
    """Make the child a quiet single process, though it has inherited a rank's environment."""
    for name in ("RANK", "SLURM_STEP_NUM_TASKS", "SM_HOSTS", _SWITCH):
        os.environ.pop(name, None)
    logging.getLogger("equipart").setLevel(logging.ERROR)
    torch.cuda.set_device(device)


def _why_no_kernels(device: torch.device) -> str:
    """Empty if the kernels can run on `device`."""
    os.environ[_SWITCH] = "1"
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        return "" if kernel_switch.use_kernels(device, torch.float32) else str(caught[-1].message)


def _run_and_time(job: workloads.Job, device: torch.device) -> tuple[Sequence[Tensor], float]:
    """The last outputs, and the median seconds after a first call that compiles."""
    times = []
    for _ in range(1 + _REPEATS):
        start = time.perf_counter()
        outputs = job()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - start)
    return outputs, statistics.median(times[1:])


def _relative_error(found: Tensor, expected: Tensor) -> Tensor:
    """A scalar, for two tensors of any one shape. It is NaN if either holds NaN."""
    return (found.float() - expected.float()).norm() / expected.float().norm()
