"""For docs/measurements.md: reading beside webdataset's and datasets' loaders, and the cost of large sets."""

import argparse
import io
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import datasets
import measure
import numpy as np
import psutil
import torch
import webdataset
from PIL import Image
from torch.utils.data import DataLoader

from equipart_data import Loader, epoch_batches, open_source

BATCH_SIZE = 256
NUM_CLASSES = 10
PEER_SHUFFLE_BUFFER = 1000  # images, the default of both
SCALE_SHARD_IMAGES = 10_000
# Prints the high-water mark of its own memory in KiB. rusage would count the parent's memory from before the exec.
WITH_PEAK = (
    "import atexit; atexit.register(lambda: print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0]))\n"
)
INDEX = "import sys, equipart_data; equipart_data.open_source(sys.argv[1])"
EPOCH = """
import sys
from equipart_data import Loader, epoch_batches, open_source
images = open_source(sys.argv[1]).splits["train"].images
with Loader(images, "cpu", workers=1, blocks=images.blocks()) as loader:
    batches = epoch_batches(len(images), 256, seed=0, epoch=0, blocks=images.blocks())
    assert sum(map(len, loader.load(batches))) == len(images)
"""
# It leaves before the final evaluation, which would embed every image.
START = """
import os, sys
from equipart.methods import SwAV
from equipart.training import compose_settings, train
loss = SwAV.loss
calls = []
def counted(*args):
    calls.append(None)
    if len(calls) > 20:
        atexit._run_exitfuncs()
        os._exit(0)
    return loss(*args)
SwAV.loss = counted
train(compose_settings([
    "data=folder", f"data.root={sys.argv[1]}", f"run_dir={sys.argv[2]}", "preset=tiny", "eval.every=0",
    "train.shuffle=blocks", "train.workers=1", "train.device=cpu",
]))
"""


def jpegs(count: int, side: int) -> Iterator[bytes]:
    """Smooth colours under grain, which compress about as photographs do."""
    generator = np.random.default_rng(0)
    for _ in range(count):
        colours = Image.fromarray(generator.integers(0, 256, (4, 4, 3), np.uint8)).resize((side, side), Image.BICUBIC)
        grain = generator.normal(0, 8, (side, side, 1))
        file = io.BytesIO()
        Image.fromarray((np.asarray(colours) + grain).clip(0, 255).astype(np.uint8)).save(file, "JPEG", quality=90)
        yield file.getvalue()


def write_shards(folder: Path, files: list[bytes], per_shard: int) -> None:
    """`folder/tar` and `folder/parquet`, each by its own library."""
    (folder / "tar").mkdir(parents=True)
    (folder / "parquet").mkdir()
    with webdataset.ShardWriter(str(folder / "tar/train-%05d.tar"), maxcount=per_shard, verbose=0) as writer:
        for number, file in enumerate(files):
            writer.write({"__key__": f"{number:09}", "jpg": file, "cls": number % NUM_CLASSES})
    features = datasets.Features({"image": datasets.Image(), "label": datasets.ClassLabel(NUM_CLASSES)})
    for shard, start in enumerate(range(0, len(files), per_shard)):
        numbers = range(start, min(start + per_shard, len(files)))
        images = [{"bytes": files[number], "path": f"{number:09}.jpg"} for number in numbers]
        table = datasets.Dataset.from_dict({"image": images, "label": [n % NUM_CLASSES for n in numbers]}, features)
        table.to_parquet(folder / f"parquet/train-{shard:05}.parquet", batch_size=100)


def ours(folder: Path, workers: int, *, in_blocks: bool) -> Iterator[torch.Tensor]:
    images = open_source(folder).splits["train"].images
    blocks = images.blocks() if in_blocks else None
    with Loader(images, "cpu", workers=workers, blocks=blocks) as loader:
        for batch in loader.load(epoch_batches(len(images), BATCH_SIZE, seed=0, epoch=0, blocks=blocks)):
            yield batch.pixels


def ours_unindexed(folder: Path, workers: int) -> Iterator[torch.Tensor]:
    kept = os.environ["EQUIPART_INDEX_DIR"]
    os.environ["EQUIPART_INDEX_DIR"] = tempfile.mkdtemp(dir=folder.parent)
    yield from ours(folder, workers, in_blocks=True)
    os.environ["EQUIPART_INDEX_DIR"] = kept


def with_webdataset(folder: Path, workers: int) -> Iterable[torch.Tensor]:
    shards = webdataset.WebDataset(sorted(map(str, folder.iterdir())), shardshuffle=100, empty_check=False)
    batches = shards.shuffle(PEER_SHUFFLE_BUFFER).decode("rgb8").to_tuple("jpg").batched(BATCH_SIZE)
    return (pixels for (pixels,) in webdataset.WebLoader(batches, batch_size=None, num_workers=workers))


def with_datasets(folder: Path, workers: int, *, streaming: bool) -> Iterable[torch.Tensor]:
    """Without `streaming`, it reads its own Arrow copy, which the warm-up makes."""
    kind, column = ("parquet", "image") if folder.name == "parquet" else ("webdataset", "jpg")
    files = sorted(map(str, folder.iterdir()))
    builder = datasets.load_dataset(
        kind, data_files=files, split="train", streaming=streaming, cache_dir=str(folder.parent / "arrow")
    )
    rows = builder.select_columns(column)
    if streaming:
        rows = rows.shuffle(seed=0, buffer_size=PEER_SHUFFLE_BUFFER)

    def collate(batch: list[dict[str, Image.Image]]) -> torch.Tensor:
        return torch.from_numpy(np.stack([np.asarray(row[column]) for row in batch]))

    return DataLoader(rows, BATCH_SIZE, shuffle=not streaming, num_workers=workers, collate_fn=collate)


def processor_seconds() -> float:
    """Of this process and its children, whether or not they have ended."""
    process = psutil.Process()
    return sum(sum(each.cpu_times()[:4]) for each in (process, *process.children()))


def loaders(folder: Path, count: int, side: int, workers: int, rounds: int) -> None:
    """One shuffled epoch, from opening the shards to batches of uint8 pixels."""
    write_shards(folder, list(jpegs(count, side)), count // 8)
    tar = folder / "tar"
    parquet = folder / "parquet"
    jobs: dict[str, Callable[[], Iterable[torch.Tensor]]] = {
        "tar: equipart, blocks": lambda: ours(tar, workers, in_blocks=True),
        "tar: equipart, all shuffled": lambda: ours(tar, workers, in_blocks=False),
        "tar: equipart, blocks, with indexing": lambda: ours_unindexed(tar, workers),
        "tar: webdataset": lambda: with_webdataset(tar, workers),
        "tar: datasets, streaming": lambda: with_datasets(tar, workers, streaming=True),
        "Parquet: equipart, blocks": lambda: ours(parquet, workers, in_blocks=True),
        "Parquet: equipart, blocks, with indexing": lambda: ours_unindexed(parquet, workers),
        "Parquet: datasets, streaming": lambda: with_datasets(parquet, workers, streaming=True),
        "Parquet: datasets, from its Arrow copy": lambda: with_datasets(parquet, workers, streaming=False),
    }
    totals = {name: sum(int(pixels.numpy().sum()) for pixels in job()) for name, job in jobs.items()}
    if len(set(totals.values())) > 1:
        sys.exit(f"the loaders give different pixels: {totals}")

    speeds: dict[str, list[float]] = {name: [] for name in jobs}
    costs: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(rounds):
        for name, job in jobs.items():
            began = time.perf_counter()
            used = processor_seconds()
            for _ in job():
                pass
            speeds[name].append(count / (time.perf_counter() - began))
            costs[name].append(1e6 * (processor_seconds() - used) / count)
    rows = []
    for name in jobs:
        spread = f"{min(speeds[name]):,.0f} to {max(speeds[name]):,.0f}"
        rows.append([name, f"{statistics.median(speeds[name]):,.0f}", spread, f"{statistics.median(costs[name]):,.0f}"])
    title = f"{count:,} JPEGs of {side} pixels, {workers} workers"
    measure.print_table(title, ["", "images/s", f"range of {rounds}", "processor µs per image"], rows)


def in_new_process(code: str, *arguments: Path) -> str:
    began = time.perf_counter()
    used = processor_seconds()
    command = [sys.executable, "-u", "-c", WITH_PEAK + code, *map(str, arguments)]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    peak = int(output.split()[-1]) / 1024
    return f"{time.perf_counter() - began:,.1f} s ({processor_seconds() - used:,.1f} s), {peak:,.0f} MiB"


def scale(folder: Path, counts: list[int], kinds: list[str], max_epoch_images: int) -> None:
    """The shards of a set are hard links to one, which saves the disk and spares equipart no work."""
    write_shards(folder, list(jpegs(SCALE_SHARD_IMAGES, 16)), SCALE_SHARD_IMAGES)
    rows = []
    for kind in kinds:
        for count in counts:
            shards = folder / f"{kind}-{count}"
            shards.mkdir()
            for number in range(count // SCALE_SHARD_IMAGES):
                (shards / f"train-{number:05}.{kind}").hardlink_to(folder / f"{kind}/train-00000.{kind}")
            row = [f"{kind}, {count:,}", in_new_process(INDEX, shards), in_new_process(INDEX, shards)]
            row.append(in_new_process(START, shards, folder / f"run-{kind}-{count}"))
            row.append(in_new_process(EPOCH, shards) if count <= max_epoch_images else "")
            print(row, file=sys.stderr)
            rows.append(row)
    title = "Whole processes: time (processor time), and the main process's peak memory"
    measure.print_table(title, ["", "index", "open again", "train for 20 steps", "read an epoch"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    compare = commands.add_parser("loaders", help=loaders.__doc__)
    compare.add_argument("--images", type=int, default=8000)
    compare.add_argument("--side", type=int, default=256, help="pixels")
    compare.add_argument("--workers", type=int, default=2)
    compare.add_argument("--rounds", type=int, default=3)
    growth = commands.add_parser("scale", help="Indexing, starting a run and reading, as the set grows.")
    growth.add_argument("counts", type=int, nargs="*", default=[100_000, 1_000_000])
    growth.add_argument("--kinds", nargs="+", choices=["tar", "parquet"], default=["tar", "parquet"])
    growth.add_argument("--max-epoch-images", type=int, default=1_000_000, help="read no epoch of a larger set")
    options = parser.parse_args()

    datasets.disable_progress_bars()
    datasets.config.HF_HUB_OFFLINE = True  # It would report each use of a built-in loader.
    print(
        measure.describe(torch.device("cpu")), f"webdataset {webdataset.__version__}, datasets {datasets.__version__}"
    )
    with tempfile.TemporaryDirectory() as folder:
        os.environ["EQUIPART_INDEX_DIR"] = f"{folder}/index"
        if options.command == "loaders":
            loaders(Path(folder), options.images, options.side, options.workers, options.rounds)
        else:
            scale(Path(folder), options.counts, options.kinds, options.max_epoch_images)


if __name__ == "__main__":
    main()
