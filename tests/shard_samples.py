"""The same labelled images in each kind of storage, written by the libraries that people use."""

import io
import shutil
import tarfile

import numpy as np
from PIL import Image

CLASSES = ["cat", "dog", "emu"]


def picture(seed):
    colours = np.random.default_rng(seed).integers(0, 256, (3, 4, 3), dtype=np.uint8)
    return Image.fromarray(colours).resize((16, 12), Image.Resampling.BICUBIC)


def encoded(seed):
    file = io.BytesIO()
    picture(seed).save(file, "PNG")
    return file.getvalue()


def samples(count, first_seed=0):
    """(path, file, class number), in the order of a folder with one subfolder per class."""
    labels = [len(CLASSES) * number // count for number in range(count)]
    return [(f"{CLASSES[label]}/{n:04}.png", encoded(first_seed + n), label) for n, label in enumerate(labels)]


def write_folder(folder, rows):
    for path, content, _ in rows:
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(content)
    return folder


def write_archive(target, folder, form):
    """With the folder's own name on top, as archivers make them."""
    return shutil.make_archive(str(target), form, folder.parent, folder.name)


def write_webdataset(folder, rows, per_shard, *, name="shard-%03d.tar", label=lambda number: {"cls": number}):
    import webdataset

    folder.mkdir(parents=True, exist_ok=True)
    with webdataset.ShardWriter(str(folder / name), maxcount=per_shard, verbose=0) as writer:
        for number, (_, content, class_number) in enumerate(rows):
            writer.write({"__key__": str(number), "png": content, **label(class_number)})
    return folder


def write_parquet(folder, rows, per_shard, *, split="train", per_group=5, classes=CLASSES):
    import datasets

    datasets.disable_progress_bars()
    features = datasets.Features({"image": datasets.Image(), "label": datasets.ClassLabel(names=classes)})
    folder.mkdir(parents=True, exist_ok=True)
    starts = range(0, len(rows), per_shard)
    for number, start in enumerate(starts):
        part = rows[start : start + per_shard]
        images = [{"bytes": content, "path": path.rpartition("/")[2]} for path, content, _ in part]
        table = datasets.Dataset.from_dict({"image": images, "label": [label for *_, label in part]}, features)
        table.to_parquet(folder / f"{split}-{number:05}-of-{len(starts):05}.parquet", batch_size=per_group)
    return folder


def write_tar(path, members, mode="w"):
    with tarfile.open(path, mode) as archive:
        for name, content in members.items() if isinstance(members, dict) else members:
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return path
