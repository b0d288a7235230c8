"""The work that `equipart check` gives a GPU, on generated data: a short run, and a use of each Triton kernel.

The default sizes are large enough for `assign/dispatch.py` to choose the kernels.
"""

import json
import math
import statistics
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from equipart import assign
from equipart.errors import InputError
from equipart.training import compose_settings, train
from equipart_data import Crop, ImageBatch, MultiCrop

Job = Callable[[], Sequence[Tensor]]  # returns tensors of any shape, which are the same in every call
Workload = Callable[[torch.device], Job]

_STEPS = 12
_EPS = 0.05
_TEMPERATURE = 0.1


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


def views(device: torch.device, batch_size: int = 64, size: int = 224) -> Job:
    images = [_noise(1, 3 * size // 2 + number, 2 * size - number)[0] for number in range(batch_size)]
    batch = ImageBatch.of(images, device=device)
    crops = [
        Crop(side, count, scale, flip=0.5, jitter=0.8, brightness=0.8, contrast=0.8, saturation=0.8, hue=0.2, blur=0.5)
        for side, count, scale in [(size, 2, [0.14, 1]), (3 * size // 7, 6, [0.05, 0.14])]
    ]
    multi_crop = MultiCrop(crops, mean=(0.5, 0.5, 0.5), std=(0.25, 0.25, 0.25))
    return lambda: multi_crop(batch, seed=0, epoch=0, dtype=torch.float32)


def sinkhorn(device: torch.device, rows: int = 4096, clusters: int = 16_384) -> Job:
    scores = _unit_vectors(device, rows, 128) @ _unit_vectors(device, clusters, 128).T
    return lambda: [assign.sinkhorn(scores, _EPS)]


def swapped_loss(device: torch.device, rows: int = 512, clusters: int = 16_384) -> Job:
    students = _unit_vectors(device, 8, rows, 128).requires_grad_()
    prototypes = _unit_vectors(device, clusters, 128).requires_grad_()

    def job() -> Sequence[Tensor]:
        targets = students[:2]
        codes = assign.Codes(targets, prototypes, assign.sinkhorn_potentials(targets, prototypes, _EPS), _EPS)
        return _with_gradients(
            assign.swapped_prediction_loss(students, prototypes, codes, _TEMPERATURE), students, prototypes
        )

    return job


def hard_loss(device: torch.device, rows: int = 512, clusters: int = 16_384) -> Job:
    students = _unit_vectors(device, 8, rows, 128).requires_grad_()
    prototypes = _unit_vectors(device, clusters, 128).requires_grad_()
    labels = torch.randint(clusters, (rows,), device=device)
    return lambda: _with_gradients(
        assign.hard_assignment_loss(students, prototypes, labels, _TEMPERATURE), students, prototypes
    )


def kmeans(device: torch.device, rows_per_cluster: int = 100, clusters: int = 3000) -> Job:
    """The clusters are well apart, so that rounding moves no row to another one."""
    centres = _unit_vectors(device, clusters, 128)
    feats = (centres + 0.5 * _unit_vectors(device, rows_per_cluster, clusters, 128)).flatten(0, 1)
    return lambda: assign.spherical_kmeans(feats, clusters, 4, init=feats[:clusters])


KERNEL_WORKLOADS: dict[str, Workload] = {
    "views": views,
    "Sinkhorn": sinkhorn,
    "swapped loss": swapped_loss,
    "hard-label loss": hard_loss,
    "k-means": kmeans,
}


def _noise(count: int, height: int, width: int) -> np.ndarray:
    return np.random.default_rng(0).integers(0, 256, (count, height, width, 3), np.uint8)


def _unit_vectors(device: torch.device, *shape: int) -> Tensor:
    return F.normalize(torch.randn(shape, device=device), dim=-1)


def _with_gradients(losses: Tensor, *inputs: Tensor) -> Sequence[Tensor]:
    return losses.detach(), *torch.autograd.grad(losses.mean(), inputs)
