"""SwAV training in images per second, beside lightly with its own transforms.

python scripts/benchmark_training.py jpeg [--root FOLDER]     ResNet-50, 2 x 224 + 6 x 96, batch 256
python scripts/benchmark_training.py cifar [--root ARRAYS]    ResNet-18, 2 x 32, batch 512
python scripts/benchmark_training.py small [--root ARRAYS]    five convolutions, 2 x 32, batch 256
python scripts/benchmark_training.py cpu [--root ARRAYS]      experiment=cpu, whose loss and optimiser lightly lacks

Without --root it makes its own images: crops of scikit-learn's two photographs.
"""

import argparse
import contextlib
import gc
import importlib.util
import itertools
import os
import statistics
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from measure import default_device, describe, floor_seconds, print_table, time_once
from PIL import Image
from sklearn.datasets import load_sample_images
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, RandomSampler
from torch.utils.flop_counter import FlopCounterMode

from equipart.common.allocator import keep_freed_memory
from equipart.common.precision import Precision
from equipart.methods import Batch
from equipart.training import compose_settings
from equipart.training.config.settings import Settings
from equipart.training.run import Run
from equipart.training.step import Trainer
from equipart_data import Images, Source

Step = Callable[[], object]

SMALL_NETWORK = ["encoder=tiny", "encoder.widths=[32,64,128,128,256]", "encoder.strides=[1,2,2,1,2]", "encoder.grid=1"]
CASES = {
    "jpeg": ["data=folder", "preset=imagenet", "encoder=resnet50", "views=multicrop_224", "train.batch_size=256"],
    "cifar": [
        "data=arrays",
        "preset=cifar",
        "encoder=resnet18",
        "views=two_32",
        "train.batch_size=512",
        "method.prototypes=512",
    ],
    "small": [
        "data=arrays",
        "preset=cifar",
        *SMALL_NETWORK,
        "views=two_32",
        "train.batch_size=256",
        "method.prototypes=512",
    ],
    "cpu": ["data=arrays", "experiment=cpu"],
}
OURS = {
    "eager": [],
    "compiled": ["train.compile=true"],
    "graphs": ["train.compile=true", "train.cuda_graphs=true"],
}
CONTENDERS = ["eager", "lightly", "compiled", "graphs"]


def make_images(case: str, count: int | None, folder: Path) -> None:
    photographs = load_sample_images().images
    rng = np.random.default_rng(0)

    def crop(height: int, width: int) -> np.ndarray:
        photograph = photographs[rng.integers(2)]
        top, left = rng.integers(np.array(photograph.shape[:2]) - (height, width))
        return photograph[top : top + height, left : left + width]

    if case != "jpeg":
        np.savez(folder / "train.npz", images=np.stack([crop(32, 32) for _ in range(count or 50_000)]))
        return
    crops = [crop(rng.integers(350, 400), rng.integers(475, 525)) for _ in range(count or 2048)]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda n: Image.fromarray(crops[n]).save(folder / f"{n}.jpg", quality=95), range(len(crops))))


def our_steps(run: Run, *, ready_views: bool = False) -> Step:
    """With `ready_views`, every step gets the first one's views: the rate that loading and augmenting cannot beat."""
    trainer = Trainer(run)
    batches = run.batches.from_step(0)
    numbers = itertools.count()
    if ready_views:
        pieces = next(batches)
        views = run.views(pieces[0].images, seed=0, epoch=0, dtype=run.precision.compute)
        run.views = lambda *_, **__: views
        batches = itertools.repeat(pieces)
    return lambda: trainer.train_step(next(numbers), next(batches))


class Transformed(Dataset):
    def __init__(self, images: Images, transform: Callable[[Image.Image], list[Tensor]]) -> None:
        self.images = images
        self.transform = transform

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> list[Tensor]:
        path = self.images.path(index)
        return self.transform(Image.open(path).convert("RGB") if path else Image.fromarray(self.images.read(index)))


def lightly_batches(settings: Settings, source: Source, workers: int, device: torch.device) -> Iterator[list[Tensor]]:
    """The same views from lightly's transform, on all cores, with no pause between epochs."""
    from lightly.transforms import SwaVTransform

    crops = settings.views
    colours = settings.views[0]
    transform = SwaVTransform(
        crop_sizes=[crop.size for crop in crops],
        crop_counts=[crop.count for crop in crops],
        crop_min_scales=[crop.scale[0] for crop in crops],
        crop_max_scales=[crop.scale[1] for crop in crops],
        cj_strength=colours.brightness / 0.8,
        gaussian_blur=colours.blur,
    )
    dataset = Transformed(source.splits["train"].images, transform)
    sampler = RandomSampler(dataset, replacement=True, num_samples=2**40)
    pin = device.type == "cuda"
    return iter(DataLoader(dataset, settings.train.batch_size, sampler=sampler, num_workers=workers, pin_memory=pin))


def lightly_steps(settings: Settings, batches: Iterator[list[Tensor]], device: torch.device) -> Step:
    from lightly.loss import SwaVLoss
    from lightly.models.modules import SwaVProjectionHead, SwaVPrototypes
    from lightly.utils.lars import LARS

    encoder = settings.encoder(size=settings.views[0].size)
    head = SwaVProjectionHead(encoder.dim)
    prototypes = SwaVPrototypes(128, settings.config["method"]["prototypes"])
    model = nn.Sequential(encoder.backbone, head, prototypes).to(device, memory_format=torch.channels_last)
    optimizer = LARS(model.parameters(), lr=0.1, momentum=0.9, weight_decay=1e-6)
    criterion = SwaVLoss()
    precision = Precision.choose(settings.train.precision, device)
    large = settings.views[0].count

    def step() -> None:
        views = [view.to(device, non_blocking=True) for view in next(batches)]
        prototypes.normalize()
        with precision.autocast():
            # One pass per size is faster than the pass per view of lightly's examples.
            sizes = [torch.cat(same) for same in (views[:large], views[large:]) if same]
            features = torch.cat([encoder.backbone(x.contiguous(memory_format=torch.channels_last)) for x in sizes])
            scores = prototypes(F.normalize(head(features), dim=1)).chunk(len(views))
            loss = criterion(list(scores[:large]), list(scores[large:]))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def check_losses_agree(run: Run) -> None:
    from lightly.loss import SwaVLoss

    views = sum(crop.count for crop in run.settings.views)
    rows = run.schedule.batch_size
    method = run.method
    embeddings = F.normalize(torch.randn(views, rows, 128, device=run.device), dim=-1)
    batch = Batch({"embeddings": embeddings}, torch.arange(rows), slice(None), ranks=1, step=0, epoch=0.0)
    scores = list(embeddings @ method.prototypes.weight.T)
    torch.testing.assert_close(method.loss(batch), SwaVLoss()(scores[:2], scores[2:])[0], rtol=1e-3, atol=0)


def seconds_per_step(step: Step, device: torch.device, *, warmup: int, steps: int, rounds: int) -> list[float]:
    def take(count: int) -> None:
        for _ in range(count):
            step()

    take(warmup)
    return [time_once(lambda: take(steps), device) / steps for _ in range(rounds)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("overrides", nargs="*", help="as for train.py")
    parser.add_argument("--root", type=Path)
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=CONTENDERS, help="in this order")
    parser.add_argument("--images", type=int, help="how many to make, without --root")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, help="per round; at least one per core, since workers deliver in bursts")
    arguments = parser.parse_intermixed_args()
    if "lightly" in arguments.only and (arguments.case == "cpu" or not importlib.util.find_spec("lightly")):
        print("lightly: not installed, or has no such recipe")
        arguments.only.remove("lightly")
    keep_freed_memory()
    device = default_device()
    cores = len(os.sched_getaffinity(0))
    steps = arguments.steps or (cores if arguments.case == "jpeg" else 4 * cores)
    results: dict[str, tuple[list[float], int]] = {}

    def measure(name: str, step: Step, warmup: int = 4) -> None:
        seconds = seconds_per_step(step, device, warmup=warmup, steps=steps, rounds=arguments.rounds)
        results[name] = seconds, torch.cuda.max_memory_reserved() if device.type == "cuda" else 0
        rate = settings.train.batch_size / statistics.median(seconds)
        print(f"{name}: {rate:,.0f} images/s", flush=True)  # Not lost if a later contender fails.

    def start_afresh() -> None:
        torch.compiler.reset()
        gc.collect()
        if device.type == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()

    with contextlib.ExitStack() as stack:
        root = arguments.root or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        if arguments.root is None:
            make_images(arguments.case, arguments.images, root)
        common = [*CASES[arguments.case], f"data.root={root}", "train.epochs=1000", *arguments.overrides]
        settings = compose_settings(common)
        source = settings.data()
        with Run(settings, source, device) as run, FlopCounterMode(display=False) as counter:
            our_steps(run)()
            operations = counter.get_total_flops()
            if "lightly" in arguments.only:
                check_losses_agree(run)
        floor = floor_seconds(device, operations=operations, dtype=run.precision.compute)
        for name in arguments.only:
            start_afresh()
            if name in OURS:
                with Run(compose_settings(common + OURS[name]), source, device) as run:
                    measure(f"equipart, {name}", our_steps(run))
                    measure(f"equipart, {name}, views ready", our_steps(run, ready_views=True))
                continue
            batches = lightly_batches(settings, source, cores, device)
            measure("lightly", lightly_steps(settings, batches, device), warmup=2 * cores)
            ready = itertools.repeat([view.to(device) for view in next(batches)])
            del batches
            measure("lightly, views ready", lightly_steps(settings, ready, device))

    size = settings.train.batch_size
    peer = statistics.median(results["lightly"][0]) if "lightly" in results else np.nan
    rows = [
        [
            name,
            f"{size / statistics.median(seconds):,.0f}",
            f"{size / max(seconds):,.0f} to {size / min(seconds):,.0f}",
            f"{peer / statistics.median(seconds):.2f}",
            f"{statistics.median(seconds) / floor:.2f}",
            f"{peak / 2**30:.1f}",
        ]
        for name, (seconds, peak) in results.items()
    ]
    title = f"SwAV, {arguments.case}: {describe(device)}, {cores} cores; arithmetic floor {floor * 1e3:.1f} ms per step"
    print_table(title, ["", "images/s", "range", "x lightly", "x floor", "peak GPU GiB"], rows)


if __name__ == "__main__":
    main()
