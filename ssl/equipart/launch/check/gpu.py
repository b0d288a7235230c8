"""The part of `equipart check` for one GPU: does it train, and are the Triton kernels right and faster?

The workloads run on generated data, and their default sizes are large enough to get the kernels.
"""

import json
import logging
import math
import os
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from equipart import assign
from equipart.common.console import print_table
from equipart.errors import InputError
from equipart.launch.processes import RANK_VARIABLES, Failure, run_isolated
from equipart.training import compose_settings, train
from equipart_data import Crop, ImageBatch, MultiCrop, kernel_switch

Job = Callable[[], Sequence[Tensor]]  # returns tensors of any shape, which are the same in every call
Workload = Callable[[torch.device], Job]

_SWITCH = "EQUIPART_KERNELS"
_TIMEOUT_SECONDS = 300  # for each workload, including compilation
_REPEATS = 5
_TOLERANCE = 1e-2  # The kernels multiply in fp16, which gives relative errors of about 1e-3.
_STEPS = 12
_EPS = 0.05
_TEMPERATURE = 0.1


@dataclass(frozen=True)
class Comparison:
    error: float  # relative, of the kernel's output that is farthest from its twin's
    twin_seconds: float
    kernel_seconds: float


def check_gpu(device: torch.device) -> bool:
    """Print the findings, and return whether `device` works. Faulty kernels count only if they are switched on."""
    print(f"Training on {device}, and comparing each Triton kernel with plain PyTorch", flush=True)
    jobs: dict[str, Callable[[], Any]] = {
        "training": partial(train_briefly, device),
        "obstacle": partial(_why_no_kernels, device),
        **{name: partial(compare, workload, device) for name, workload in KERNEL_WORKLOADS.items()},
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


def compare(workload: Workload, device: torch.device) -> Comparison:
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
    print()
    advice = f"The kernels are right and faster. Set {_SWITCH}=1 to use them."
    if faulty:
        advice = f"Do not set {_SWITCH}=1 on this GPU. Faulty: {', '.join(faulty)}"
    elif slower:
        advice = f"The kernels are right, but time your own run before you set {_SWITCH}=1. Slower: {', '.join(slower)}"
    print(advice, flush=True)
    return not faulty


def _prepare_process(device: torch.device) -> None:
    """Make the child a quiet single process, though it has inherited a rank's environment."""
    for name in (*RANK_VARIABLES, "SM_HOSTS", _SWITCH):
        os.environ.pop(name, None)
    logging.getLogger("equipart").setLevel(logging.ERROR)
    torch.cuda.set_device(device)


def _why_no_kernels(device: torch.device) -> str:
    """Empty if the kernels can run on `device`."""
    os.environ[_SWITCH] = "1"
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        return "" if kernel_switch.use_kernels(device, torch.float32) else str(caught[-1].message)


def _run_and_time(job: Job, device: torch.device) -> tuple[Sequence[Tensor], float]:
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


def train_briefly(device: torch.device, encoder: str = "resnet18", batch_size: int = 128) -> str:
    """Take a whole SwAV run through its steps, checkpoint and clusters, and describe its speed."""
    with tempfile.TemporaryDirectory() as folder:
        np.savez(Path(folder, "train.npz"), images=_noise(_STEPS * batch_size, 32, 32))
        overrides = ["data=arrays", f"data.root='{folder}'", f"run_dir='{folder}/run'", "views=multicrop_32"]
        overrides += [f"encoder={encoder}", f"train.device={device.type}", f"train.batch_size={batch_size}"]
        overrides += ["train.epochs=1", "train.log_every=1", "train.workers=0", "clusters=10"]
        train(compose_settings(overrides))
        rows = [json.loads(line) for line in Path(folder, "run/metrics.jsonl").read_text().splitlines()]

    steps = [row for row in rows if "loss" in row]
    # Only the last gradient, since fp16 overflows until its loss scale has settled.
    figures = [row["loss"] for row in steps] + [steps[-1]["gradient_norm"]]
    if not all(figure is not None and math.isfinite(figure) for figure in figures):
        raise InputError("the loss or its gradient is not finite")
    speed = statistics.median(row["speed/images_per_second"] for row in steps)
    return f"{len(steps)} steps of SwAV with {encoder} on 32-pixel images, at {speed:,.0f} images/s"


def views_workload(device: torch.device, batch_size: int = 64, size: int = 224) -> Job:
    images = [_noise(1, 3 * size // 2 + number, 2 * size - number)[0] for number in range(batch_size)]
    batch = ImageBatch.of(images, device=device)
    crops = [
        Crop(side, count, scale, flip=0.5, jitter=0.8, brightness=0.8, contrast=0.8, saturation=0.8, hue=0.2, blur=0.5)
        for side, count, scale in [(size, 2, [0.14, 1]), (3 * size // 7, 6, [0.05, 0.14])]
    ]
    multi_crop = MultiCrop(crops, mean=(0.5, 0.5, 0.5), std=(0.25, 0.25, 0.25))
    return lambda: multi_crop(batch, seed=0, epoch=0, dtype=torch.float32)


def sinkhorn_workload(device: torch.device, rows: int = 4096, clusters: int = 16_384) -> Job:
    scores = _unit_vectors(device, rows, 128) @ _unit_vectors(device, clusters, 128).T
    return lambda: [assign.sinkhorn(scores, _EPS)]


def swapped_loss_workload(device: torch.device, rows: int = 512, clusters: int = 16_384) -> Job:
    students = _unit_vectors(device, 8, rows, 128).requires_grad_()
    prototypes = _unit_vectors(device, clusters, 128).requires_grad_()

    def job() -> Sequence[Tensor]:
        targets = students[:2]
        codes = assign.Codes(targets, prototypes, assign.sinkhorn_potentials(targets, prototypes, _EPS), _EPS)
        return _with_gradients(
            assign.swapped_prediction_loss(students, prototypes, codes, _TEMPERATURE), students, prototypes
        )

    return job


def hard_loss_workload(device: torch.device, rows: int = 512, clusters: int = 16_384) -> Job:
    students = _unit_vectors(device, 8, rows, 128).requires_grad_()
    prototypes = _unit_vectors(device, clusters, 128).requires_grad_()
    labels = torch.randint(clusters, (rows,), device=device)
    return lambda: _with_gradients(
        assign.hard_assignment_loss(students, prototypes, labels, _TEMPERATURE), students, prototypes
    )


def kmeans_workload(device: torch.device, rows_per_cluster: int = 100, clusters: int = 3000) -> Job:
    """The clusters are well apart, so that rounding moves no row to another one."""
    centres = _unit_vectors(device, clusters, 128)
    feats = (centres + 0.5 * _unit_vectors(device, rows_per_cluster, clusters, 128)).flatten(0, 1)
    return lambda: assign.spherical_kmeans(feats, clusters, 4, init=feats[:clusters])


KERNEL_WORKLOADS: dict[str, Workload] = {
    "views": views_workload,
    "Sinkhorn": sinkhorn_workload,
    "swapped loss": swapped_loss_workload,
    "hard-label loss": hard_loss_workload,
    "k-means": kmeans_workload,
}


def _noise(count: int, height: int, width: int) -> np.ndarray:
    return np.random.default_rng(0).integers(0, 256, (count, height, width, 3), np.uint8)


def _unit_vectors(device: torch.device, *shape: int) -> Tensor:
    return F.normalize(torch.randn(shape, device=device), dim=-1)


def _with_gradients(losses: Tensor, *inputs: Tensor) -> Sequence[Tensor]:
    return losses.detach(), *torch.autograd.grad(losses.mean(), inputs)
