"""Benchmarks the data pipeline on generated data: views, JPEG decoding, a step fed from files, a folder scan.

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

from equipart_data import Crop, ImageBatch, Images, Loader, MultiCrop, epoch_batches, load_folder
from equipart_data.augment import render

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ON_GPU = DEVICE.type == "cuda"
DTYPE = torch.bfloat16 if ON_GPU else torch.float32
MEAN = (0.485, 0.456, 0.406)
STD = (0.229, 0.224, 0.225)
COLOUR = {"flip": 0.5, "jitter": 0.8, "brightness": 0.8, "contrast": 0.8, "saturation": 0.8, "hue": 0.2, "grey": 0.2}
SWAV = [Crop(224, 2, scale=[0.14, 1], blur=0.5, **COLOUR), Crop(96, 6, scale=[0.05, 0.14], blur=0.5, **COLOUR)]
CIFAR = Crop(32, 2, scale=[0.14, 1], **COLOUR)
DIGITS = Crop(12, 2, rotation=15, shear=10, zoom=[0.8, 1.2], shift=0.1, elastic=0.05, gamma=[0.5, 2])
PHOTOS = [Image.fromarray(photo) for photo in load_sample_images().images]


def make_photo(seed: int, size: tuple[int, int] = (500, 375)) -> Image.Image:
    """A random crop of one of scikit-learn's two photographs."""
    left, top = np.random.default_rng(seed).integers(0, (140, 52)).tolist()
    crop = PHOTOS[seed % 2].crop((left, top, left + 500, top + 375))
    return crop.resize(size)


def write_photos(folder: Path, count: int, size: tuple[int, int], suffix: str) -> Path:
    folder.mkdir()
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda seed: make_photo(seed, size).save(folder / f"{seed}{suffix}", quality=92), range(count)))
    return folder


def synchronize() -> None:
    if ON_GPU:
        torch.cuda.synchronize()


def time_ms(work: Callable[[], object], seconds: float = 0.3) -> tuple[float, float]:
    """Median times in ms: until `work` returns on the host, and until the device has finished too."""
    work()
    host = []
    total = []
    end = time.perf_counter() + seconds
    while len(host) < 3 or time.perf_counter() < end:
        synchronize()
        start = time.perf_counter()
        work()
        host.append(time.perf_counter() - start)
        synchronize()
        total.append(time.perf_counter() - start)
    return 1000 * statistics.median(host), 1000 * statistics.median(total)


def torchvision_transform(crop: Crop) -> v2.Compose:
    """torchvision's nearest equivalent, on a Pillow image."""
    steps = [v2.RandomResizedCrop(crop.size, crop.scale), v2.RandomHorizontalFlip(crop.flip)]
    if crop.rotation:
        steps.append(v2.RandomAffine(crop.rotation, [crop.shift] * 2, crop.zoom, crop.shear))
    jitter = v2.ColorJitter(crop.brightness, crop.contrast, crop.saturation, crop.hue)
    steps += [v2.RandomApply([jitter], crop.jitter), v2.RandomGrayscale(crop.grey)]
    steps += [v2.RandomApply([v2.GaussianBlur(13, crop.blur_sigma)], crop.blur), v2.ToImage()]
    return v2.Compose([*steps, v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN[:1], STD[:1])])


def time_views(name: str, crops: list[Crop], batch_size: int, size: tuple[int, int], mode: str) -> None:
    photos = [make_photo(seed, size).convert(mode) for seed in range(8)]
    arrays = [np.atleast_3d(np.asarray(photos[index % 8])) for index in range(batch_size)]
    batch = ImageBatch.of(arrays, device=DEVICE)
    views = MultiCrop(crops, MEAN[: len(mode)], STD[: len(mode)])

    def make_views(dtype: torch.dtype = DTYPE) -> list[torch.Tensor]:
        return views(batch, seed=0, epoch=0, dtype=dtype)

    for actual, exact in zip(make_views(torch.float32), make_views(torch.float64), strict=True):
        torch.testing.assert_close(actual.double(), exact, atol=0.02, rtol=0)
    host, total = time_ms(make_views)
    line = f"{name:34} {total:8.2f} ms"
    if ON_GPU:
        with mock.patch.object(render, "use_kernels", return_value=False):
            line += f" (host {host:.2f})   without Triton {time_ms(make_views, 0)[1]:7.1f} ms"
    transforms = [torchvision_transform(crop) for crop in crops for _ in range(crop.count)]
    _, baseline = time_ms(lambda: [transform(photo) for transform in transforms for photo in photos], 0.1)
    print(f"{line}   torchvision, one core {baseline * batch_size / len(photos):7.0f} ms", flush=True)


def benchmark_views(scratch: Path) -> None:
    time_views("256 x 8 px to 2 x 12, warped", [DIGITS], 256, (8, 8), "L")
    time_views("256 x 28 px to 2 x 20", [Crop(20, 2, scale=[0.4, 1], flip=0.5, gamma=[0.5, 2])], 256, (28, 28), "L")
    time_views("512 x 32 px to 2 x 32", [CIFAR], 512, (32, 32), "RGB")
    if ON_GPU:
        time_views("512 x 32 px to 2 x 32 + 6 x 16", [CIFAR, Crop(16, 6, [0.05, 0.3], **COLOUR)], 512, (32, 32), "RGB")
    batch_size = 256 if ON_GPU else 8
    time_views(f"{batch_size} x 500 px to 2 x 224 + 6 x 96", SWAV, batch_size, (500, 375), "RGB")


def endless_batches(images: Images, batch_size: int) -> Iterator[np.ndarray]:
    for epoch in itertools.count():
        yield from epoch_batches(len(images), batch_size, seed=0, epoch=epoch, drop_last=True)


def report_throughput(name: str, num_images: int, start: float) -> None:
    print(f"{name:48} {num_images / (time.perf_counter() - start):8,.0f} images/s", flush=True)


def time_loader(name: str, images: Images, batch_size: int, workers: int | None = None) -> None:
    with Loader(images, DEVICE, workers=workers) as loader:
        batches = loader.load(endless_batches(images, batch_size))
        for _ in range(4):
            next(batches)
        count = 0
        start = time.perf_counter()
        while count < 4 * batch_size or time.perf_counter() - start < 1:
            count += len(next(batches))
        synchronize()
        report_throughput(f"{name}, {loader.workers} workers", count, start)


def load_jpegs(scratch: Path, **options: object) -> Images:
    if not (scratch / "jpegs").exists():
        write_photos(scratch / "jpegs", 512, (500, 375), ".jpg")
    return load_folder(scratch / "jpegs", **options).splits["train"].images


def benchmark_decode(scratch: Path) -> None:
    images = load_jpegs(scratch)
    batch_size = 256 if ON_GPU else 64
    mean_bytes = statistics.mean(path.stat().st_size for path in scratch.glob("jpegs/*"))
    print(f"JPEGs of 500 x 375 and {mean_bytes / 1000:.0f} kB")
    time_loader("JPEG", images, batch_size)
    time_loader("JPEG", images, 64, workers=2)
    cached = load_jpegs(scratch, cache=scratch / "cache")
    with Loader(cached, "cpu") as loader:
        list(loader.load([np.arange(len(cached))]))
    time_loader("JPEG from the cache", cached, batch_size, workers=2 if ON_GPU else 1)
    small = load_folder(write_photos(scratch / "pngs", 512, (32, 32), ".png")).splits["train"].images
    time_loader("PNG of 32 x 32", small, 512)
    if ON_GPU:
        files = [torchvision.io.read_file(str(images.path(index))) for index in range(batch_size)]
        first = decode_nvjpeg(files)[0].permute(1, 2, 0).cpu().numpy()
        error = np.abs(first.astype(int) - images.read(0)).mean()
        host, total = time_ms(lambda: decode_nvjpeg(files))
        print(f"{'JPEG by nvJPEG, files in memory':48} {1000 * batch_size / total:8,.0f} images/s", end="")
        print(f"   holds its thread for {host:.0f} ms a batch; {error:.2f} levels from Pillow", flush=True)


def decode_nvjpeg(files: list[torch.Tensor]) -> list[torch.Tensor]:
    # Unless the caller's stream is drained, the decoder may overwrite memory that is still in use.
    torch.cuda.current_stream().synchronize()
    return torchvision.io.decode_jpeg(files, torchvision.io.ImageReadMode.RGB, device=DEVICE)


def benchmark_step(scratch: Path) -> None:
    """ResNet-50 forward and backward on SwAV's views: ready-made, from the loader, and from nvJPEG."""
    images = load_jpegs(scratch)
    batch_size = 256 if ON_GPU else 2
    steps = 10 if ON_GPU else 1
    multi_crop = MultiCrop(SWAV, MEAN, STD)
    model = torchvision.models.resnet50(num_classes=128).to(DEVICE, memory_format=torch.channels_last)

    def time_steps(name: str, inputs: Iterator[list[torch.Tensor]]) -> None:
        for number, tensors in enumerate(itertools.islice(inputs, steps + 2)):
            with torch.autocast(DEVICE.type, DTYPE, enabled=ON_GPU):
                sum(model(tensor.flatten(0, 1)).square().mean() for tensor in tensors).backward()
            if number == 1:  # The first two steps are warm-up.
                synchronize()
                start = time.perf_counter()
        synchronize()
        report_throughput(name, steps * batch_size, start)

    def make_views(batch: ImageBatch) -> list[torch.Tensor]:
        return multi_crop(batch, seed=0, epoch=0, dtype=DTYPE)

    def nvjpeg_batches(files: list[torch.Tensor]) -> Iterator[ImageBatch]:
        with ThreadPoolExecutor(1, initializer=torch.cuda.set_stream, initargs=(torch.cuda.Stream(),)) as thread:
            pending = [thread.submit(decode_nvjpeg, files) for _ in range(2)]
            while True:
                decoded = pending.pop(0).result()
                pending.append(thread.submit(decode_nvjpeg, files))
                pixels = torch.stack(decoded).permute(0, 2, 3, 1).reshape(-1)
                yield ImageBatch(np.arange(batch_size), pixels, np.tile([375, 500], (batch_size, 1)), 3)

    with Loader(images, DEVICE) as loader:
        ready_views = make_views(next(loader.load(endless_batches(images, batch_size))))
        time_steps("step on ready-made views", itertools.repeat(ready_views))
        batches = loader.load(endless_batches(images, batch_size))
        time_steps(f"step from JPEGs, {loader.workers} workers", map(make_views, batches))
    if ON_GPU:
        files = [torchvision.io.read_file(str(images.path(index))) for index in range(batch_size)]
        time_steps("step from JPEGs, nvJPEG in a thread", map(make_views, nvjpeg_batches(files)))


def benchmark_scan(scratch: Path) -> None:
    for folder in range(200):
        first = scratch / "scan" / str(folder) / "image_0.jpg"
        first.parent.mkdir(parents=True)
        first.touch()
        for number in range(1, 1000):
            os.link(first, first.with_name(f"image_{number}.jpg"))
    source = load_folder(scratch / "scan")
    _, scan_ms = time_ms(lambda: load_folder(scratch / "scan"), 0)
    _, pickle_ms = time_ms(lambda: pickle.loads(pickle.dumps(source)), 0)
    megabytes = len(pickle.dumps(source)) / 1e6
    print(f"scan of 200,000 files {scan_ms:.0f} ms; {megabytes:.1f} MB, pickled in {pickle_ms:.0f} ms")


def main() -> None:
    parts = {"views": benchmark_views, "decode": benchmark_decode, "step": benchmark_step, "scan": benchmark_scan}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; all by default")
    chosen = parser.parse_args().parts or list(parts)
    unknown = set(chosen) - set(parts)
    if unknown:
        parser.error(f"no such part: {', '.join(unknown)}")
    torch.set_num_threads(1)
    hardware = torch.cuda.get_device_name() if ON_GPU else "CPU, one thread"
    print(f"{hardware}; {os.cpu_count()} cores; torch {torch.__version__}")
    with tempfile.TemporaryDirectory() as folder:
        for name in chosen:
            parts[name](Path(folder))


if __name__ == "__main__":
    main()
