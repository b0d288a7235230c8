"""Times the data path on generated data: views, JPEG decoding, a training step fed from files, and a folder scan.

python scripts/benchmark_views.py [views] [decode] [step] [scan]
"""

import argparse
import itertools
import os
import pickle
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import torchvision
from PIL import Image
from sklearn.datasets import load_sample_images
from torchvision.transforms import v2

from equipart_data import Crop, ImageBatch, Images, Loader, MultiCrop, epoch_batches, load_folder, render

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ON_GPU = DEVICE.type == "cuda"
DTYPE = torch.bfloat16 if ON_GPU else torch.float32
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
COLOUR = {"flip": 0.5, "jitter": 0.8, "brightness": 0.8, "contrast": 0.8, "saturation": 0.8, "hue": 0.2, "grey": 0.2}
SWAV = [Crop(224, 2, scale=[0.14, 1], blur=0.5, **COLOUR), Crop(96, 6, scale=[0.05, 0.14], blur=0.5, **COLOUR)]
CIFAR = Crop(32, 2, scale=[0.14, 1], **COLOUR)
DIGITS = Crop(12, 2, rotation=15, shear=10, zoom=[0.8, 1.2], shift=0.1, elastic=0.05, gamma=[0.5, 2])
PHOTOS = [Image.fromarray(photo) for photo in load_sample_images().images]


def photograph(seed: int, size: tuple[int, int] = (500, 375)) -> Image.Image:
    """A random part of one of scikit-learn's two photographs."""
    left, top = np.random.default_rng(seed).integers(0, (140, 52)).tolist()
    part = PHOTOS[seed % 2].crop((left, top, left + 500, top + 375))
    return part.resize(size)


def write_photographs(folder: Path, count: int, size: tuple[int, int], suffix: str) -> Path:
    folder.mkdir()
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda seed: photograph(seed, size).save(folder / f"{seed}{suffix}", quality=92), range(count)))
    return folder


def wait() -> None:
    if ON_GPU:
        torch.cuda.synchronize()


def milliseconds(work: Callable[[], object], seconds: float = 0.3) -> tuple[float, float]:
    """The medians of the time until `work` returns, and until the device has finished too."""
    work()
    host, whole, end = [], [], time.perf_counter() + seconds
    while len(host) < 3 or time.perf_counter() < end:
        wait()
        start = time.perf_counter()
        work()
        host.append(time.perf_counter() - start)
        wait()
        whole.append(time.perf_counter() - start)
    return 1000 * statistics.median(host), 1000 * statistics.median(whole)


def per_image(crop: Crop) -> v2.Compose:
    """torchvision's nearest equivalent, on a Pillow image."""
    steps = [v2.RandomResizedCrop(crop.size, crop.scale), v2.RandomHorizontalFlip(crop.flip)]
    if crop.rotation:
        steps.append(v2.RandomAffine(crop.rotation, [crop.shift] * 2, crop.zoom, crop.shear))
    jitter = v2.ColorJitter(crop.brightness, crop.contrast, crop.saturation, crop.hue)
    steps += [v2.RandomApply([jitter], crop.jitter), v2.RandomGrayscale(crop.grey)]
    steps += [v2.RandomApply([v2.GaussianBlur(13, crop.blur_sigma)], crop.blur), v2.ToImage()]
    return v2.Compose([*steps, v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN[:1], STD[:1])])


def time_views(name: str, crops: list[Crop], rows: int, size: tuple[int, int], mode: str) -> None:
    pictures = [photograph(seed, size).convert(mode) for seed in range(8)]
    batch = ImageBatch.of([np.atleast_3d(np.asarray(pictures[row % 8])) for row in range(rows)], device=DEVICE)
    views = MultiCrop(crops, MEAN[: len(mode)], STD[: len(mode)])

    def make(dtype: torch.dtype = DTYPE) -> list[torch.Tensor]:
        return views(batch, seed=0, epoch=0, dtype=dtype)

    for ours, exact in zip(make(torch.float32), make(torch.float64), strict=True):
        torch.testing.assert_close(ours.double(), exact, atol=0.02, rtol=0)
    host, whole = milliseconds(make)
    line = f"{name:34} {whole:8.2f} ms"
    if ON_GPU:
        with mock.patch.object(render, "use_kernels", return_value=False):
            line += f" (host {host:.2f})   without Triton {milliseconds(make, 0)[1]:7.1f} ms"
    transforms = [per_image(crop) for crop in crops for _ in range(crop.count)]
    theirs = milliseconds(lambda: [transform(picture) for transform in transforms for picture in pictures], 0.1)[1]
    print(f"{line}   torchvision, one core {theirs * rows / len(pictures):7.0f} ms", flush=True)


def views(scratch: Path) -> None:
    time_views("256 x 8 px to 2 x 12, warped", [DIGITS], 256, (8, 8), "L")
    time_views("256 x 28 px to 2 x 20", [Crop(20, 2, scale=[0.4, 1], flip=0.5, gamma=[0.5, 2])], 256, (28, 28), "L")
    time_views("512 x 32 px to 2 x 32", [CIFAR], 512, (32, 32), "RGB")
    if ON_GPU:
        time_views("512 x 32 px to 2 x 32 + 6 x 16", [CIFAR, Crop(16, 6, [0.05, 0.3], **COLOUR)], 512, (32, 32), "RGB")
    rows = 256 if ON_GPU else 8
    time_views(f"{rows} x 500 px to 2 x 224 + 6 x 96", SWAV, rows, (500, 375), "RGB")


def endless(images: Images, rows: int) -> Iterator[np.ndarray]:
    for epoch in itertools.count():
        yield from epoch_batches(len(images), rows, seed=0, epoch=epoch, drop_last=True)


def loader_rate(name: str, images: Images, rows: int, workers: int | None = None) -> None:
    with Loader(images, DEVICE, workers=workers) as loader:
        batches = loader.load(endless(images, rows))
        for _ in range(4):
            next(batches)
        count, start = 0, time.perf_counter()
        while count < 4 * rows or time.perf_counter() - start < 1:
            count += len(next(batches))
        wait()
        print(
            f"{name + f', {loader.workers} workers':48} {count / (time.perf_counter() - start):8,.0f} images/s",
            flush=True,
        )


def jpegs(scratch: Path, **options: object) -> Images:
    if not (scratch / "jpegs").exists():
        write_photographs(scratch / "jpegs", 512, (500, 375), ".jpg")
    return load_folder(scratch / "jpegs", **options).splits["train"].images


def decode(scratch: Path) -> None:
    images, rows = jpegs(scratch), 256 if ON_GPU else 64
    print(f"JPEGs of 500 x 375 and {statistics.mean(p.stat().st_size for p in scratch.glob('jpegs/*')) / 1000:.0f} kB")
    loader_rate("JPEG", images, rows)
    loader_rate("JPEG", images, 64, workers=2)
    cached = jpegs(scratch, cache=scratch / "cache")
    with Loader(cached, "cpu") as loader:
        list(loader.load([np.arange(len(cached))]))
    loader_rate("JPEG from the cache", cached, rows, workers=2 if ON_GPU else 1)
    small = load_folder(write_photographs(scratch / "pngs", 512, (32, 32), ".png")).splits["train"].images
    loader_rate("PNG of 32 x 32", small, 512)
    if ON_GPU:
        files = [torchvision.io.read_file(str(images.path(index))) for index in range(rows)]
        error = np.abs(on_gpu(files)[0].permute(1, 2, 0).cpu().numpy().astype(int) - images.read(0)).mean()
        host, whole = milliseconds(lambda: on_gpu(files))
        print(f"{'JPEG by nvJPEG, files in memory':48} {1000 * rows / whole:8,.0f} images/s", end="")
        print(f"   holds its thread for {host:.0f} ms a batch; {error:.2f} levels from Pillow", flush=True)


def on_gpu(files: list[torch.Tensor]) -> list[torch.Tensor]:
    # Unless the caller's stream is drained, the decoder may overwrite memory that is still in use.
    torch.cuda.current_stream().synchronize()
    return torchvision.io.decode_jpeg(files, torchvision.io.ImageReadMode.RGB, device=DEVICE)


def step(scratch: Path) -> None:
    """ResNet-50 forward and backward on SwAV's views: ready-made, from the loader, and from nvJPEG."""
    images, rows, steps = jpegs(scratch), *((256, 10) if ON_GPU else (2, 1))
    multi_crop = MultiCrop(SWAV, MEAN, STD)
    model = torchvision.models.resnet50(num_classes=128).to(DEVICE, memory_format=torch.channels_last)

    def rate(name: str, feed: Iterator[list[torch.Tensor]]) -> None:
        for number, tensors in enumerate(itertools.islice(feed, steps + 2)):
            with torch.autocast(DEVICE.type, DTYPE, enabled=ON_GPU):
                sum(model(tensor.flatten(0, 1)).square().mean() for tensor in tensors).backward()
            if number == 1:
                wait()
                start = time.perf_counter()
        wait()
        print(f"{name:48} {steps * rows / (time.perf_counter() - start):8,.0f} images/s", flush=True)

    def make(batch: ImageBatch) -> list[torch.Tensor]:
        return multi_crop(batch, seed=0, epoch=0, dtype=DTYPE)

    def decoded_on_gpu(files: list[torch.Tensor]) -> Iterator[ImageBatch]:
        with ThreadPoolExecutor(1, initializer=torch.cuda.set_stream, initargs=(torch.cuda.Stream(),)) as thread:
            ahead = [thread.submit(on_gpu, files) for _ in range(2)]
            while True:
                planes = ahead.pop(0).result()
                ahead.append(thread.submit(on_gpu, files))
                pixels = torch.stack(planes).permute(0, 2, 3, 1).reshape(-1)
                yield ImageBatch(np.arange(rows), pixels, np.tile([375, 500], (rows, 1)), 3)

    with Loader(images, DEVICE) as loader:
        rate("step on ready-made views", itertools.repeat(make(next(loader.load(endless(images, rows))))))
        rate(f"step from JPEGs, {loader.workers} workers", map(make, loader.load(endless(images, rows))))
    if ON_GPU:
        files = [torchvision.io.read_file(str(images.path(index))) for index in range(rows)]
        rate("step from JPEGs, nvJPEG in a thread", map(make, decoded_on_gpu(files)))


def scan(scratch: Path) -> None:
    for folder in range(200):
        (scratch / "scan" / str(folder)).mkdir(parents=True)
        (first := scratch / "scan" / str(folder) / "image_0.jpg").touch()
        for number in range(1, 1000):
            os.link(first, first.with_name(f"image_{number}.jpg"))
    source = load_folder(scratch / "scan")
    found = milliseconds(lambda: load_folder(scratch / "scan"), 0)[1]
    sent = milliseconds(lambda: pickle.loads(pickle.dumps(source)), 0)[1]
    print(f"scan of 200,000 files {found:.0f} ms; {len(pickle.dumps(source)) / 1e6:.1f} MB, pickled in {sent:.0f} ms")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (views, decode, step, scan)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; all by default")
    chosen = parser.parse_args().parts or list(parts)
    if unknown := set(chosen) - set(parts):
        parser.error(f"no such part: {', '.join(unknown)}")
    torch.set_num_threads(1)
    hardware = torch.cuda.get_device_name() if ON_GPU else "CPU, one thread"
    print(f"{hardware}; {os.cpu_count()} cores; torch {torch.__version__}")
    with tempfile.TemporaryDirectory() as folder:
        for name in chosen:
            parts[name](Path(folder))
