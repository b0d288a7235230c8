"""Time to a kNN accuracy on CIFAR-10: `experiment=cpu`, beside lightly with its published SwAV settings.

python scripts/benchmark_learning.py ARRAYS [overrides]

ARRAYS holds train.npz and test.npz. Both sides get one thread, the same precision and allocator, and are timed in
processor time, with their augmentation and without their scoring.
"""

import argparse
import math
import time
from pathlib import Path

import numpy as np
import torch
from benchmark_training import SMALL_NETWORK, lightly_batches
from lightly.loss import SwaVLoss
from lightly.models.modules import SwaVProjectionHead, SwaVPrototypes
from measure import describe, print_table
from torch import nn
from torch.nn import functional as F

from equipart.clusters.embed import collect, embed
from equipart.clusters.inputs import Inputs
from equipart.common.allocator import keep_freed_memory
from equipart.common.precision import Precision
from equipart.evaluation import knn_accuracy
from equipart.models import Encoder
from equipart.training import compose_settings
from equipart.training.run import Run
from equipart.training.step import Trainer
from equipart_data import Preprocessing, Source

CPU = torch.device("cpu")
LIGHTLY_COLOURS = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def train_ours(overrides: list[str], source: Source) -> tuple[Encoder, float, int]:
    """The encoder, the seconds that it took, and the images that it saw."""
    with Run(compose_settings(["experiment=cpu", *overrides]), source, CPU) as run:
        trainer = Trainer(run)
        began = time.process_time()
        for step, pieces in enumerate(run.batches.from_step(0)):
            epoch, position = divmod(step, run.schedule.steps_per_epoch)
            if position == 0:
                trainer.start_epoch(epoch)
            trainer.train_step(step, pieces)
        return run.method.result.encoder, time.process_time() - began, run.schedule.steps * run.schedule.batch_size


def train_lightly(data: list[str], source: Source, seconds: float, batch_size: int) -> tuple[Encoder, float, int]:
    """As in lightly's CIFAR-10 benchmark, with its cosine schedule laid over the time that there is."""
    settings = compose_settings([*data, *SMALL_NETWORK, "views=two_32", f"train.batch_size={batch_size}"])
    encoder = settings.encoder(size=32)
    encoder.preprocessing = Preprocessing(32, *LIGHTLY_COLOURS)
    head = SwaVProjectionHead(encoder.dim, 512, 128)
    prototypes = SwaVPrototypes(128, 512)
    model = nn.Sequential(encoder, head, prototypes).to(memory_format=torch.channels_last)
    peak = 1e-3 * batch_size / 128
    optimizer = torch.optim.Adam(model.parameters(), peak, weight_decay=1e-6)
    criterion = SwaVLoss()
    precision = Precision.choose("auto", CPU)
    batches = lightly_batches(settings, source, 0, CPU)
    began = time.process_time()
    seen = 0
    while (spent := time.process_time() - began) < seconds:
        optimizer.param_groups[0]["lr"] = peak * (1 + math.cos(math.pi * spent / seconds)) / 2
        views = torch.cat(next(batches)).contiguous(memory_format=torch.channels_last)
        prototypes.normalize()
        with precision.autocast():
            loss = criterion(list(prototypes(F.normalize(head(encoder(views)), dim=1)).chunk(2)), [])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        seen += batch_size
    return encoder, spent, seen


def knn_on_test_split(encoder: Encoder, source: Source) -> float:
    """With lightly's settings: 200 neighbours at temperature 0.1."""
    inputs = Inputs.from_source(source)
    parts = []
    for split in ("train", "test"):
        rows = np.array(inputs.splits[split])
        features = collect(embed(encoder.eval(), inputs, rows, Precision.choose("auto", CPU)), len(rows))
        parts.append((features.values, torch.from_numpy(inputs.labels[features.rows])))
    return knn_accuracy(*parts, k=200, temperature=0.1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("root", type=Path)
    parser.add_argument("overrides", nargs="*", help="for equipart, as for train.py; by default one epoch")
    parser.add_argument("--minutes", type=float, default=15, help="for lightly")
    parser.add_argument("--batch-size", type=int, default=128, help="for lightly, which publishes 128 and 512")
    arguments = parser.parse_args()
    keep_freed_memory()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    data = ["data=arrays", f"data.root={arguments.root}"]
    source = compose_settings(data).data()
    one_epoch = ["train.epochs=1", "optim.warmup_epochs=0.05", "method.neighbour_weight=0"]
    one_epoch += ["views=two_24", "encoder=tiny_colour", "optim.schedule=cosine"]  # sized for so short a run
    trained = {
        "equipart": train_ours([*data, *one_epoch, *arguments.overrides], source),
        "lightly": train_lightly(data, source, 60 * arguments.minutes, arguments.batch_size),
    }
    rows = [
        [name, f"{seconds:,.0f}", f"{seen:,}", f"{knn_on_test_split(encoder, source):.3f}"]
        for name, (encoder, seconds, seen) in trained.items()
    ]
    print_table(describe(CPU), ["", "seconds", "images seen", "kNN"], rows)


if __name__ == "__main__":
    main()
