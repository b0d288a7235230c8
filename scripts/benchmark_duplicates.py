"""The figures on near-duplicates in docs/measurements.md: copies are planted among real images, and looked for."""

import argparse
import csv
import io
import itertools
from collections import defaultdict
from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

from equipart.clusters import cluster
from equipart_data import open_source


def mirrored(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    return ImageOps.mirror(image)


def cropped(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    """70% to 95% of each side, anywhere."""
    size = np.round(rng.uniform(0.7, 0.95, 2) * image.size).astype(int)
    corner = rng.integers(0, image.size - size + 1)
    return image.crop((*corner, *(corner + size)))


def thumbnail(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    """A third to a half of each side."""
    size = np.round(rng.uniform(1 / 3, 1 / 2) * np.array(image.size)).astype(int)
    return image.resize(tuple(size), rng.choice([Image.Resampling.BILINEAR, Image.Resampling.LANCZOS]))


def retouched(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    """Brighter or darker by up to a fifth, and saved as a JPEG of quality 60 to 90."""
    file = io.BytesIO()
    ImageEnhance.Brightness(image).enhance(rng.uniform(0.8, 1.2)).save(file, "JPEG", quality=int(rng.integers(60, 91)))
    return Image.open(file)


EDITS = (mirrored, cropped, thumbnail, retouched)


def plant(source: Path, folder: Path, originals: int, copies: int, seed: int) -> None:
    """Write `N.png` for the first `originals` images, and `N-EDIT.png` for `copies` of them under each edit."""
    images = open_source(source).splits["train"].images
    rng = np.random.default_rng(seed)
    folder.mkdir(parents=True)
    for index in range(originals):
        image = Image.fromarray(images.read(index).squeeze())
        image.save(folder / f"{index}.png")
        if index < copies * len(EDITS):
            edit = EDITS[index % len(EDITS)]
            edit(image, rng).save(folder / f"{index}-{edit.__name__}.png")


def score(folder: Path, table: Path) -> None:
    """Over pairs of images in one group. A pair that was not planted counts as wrong, even if it is a true copy."""
    groups = defaultdict(list)
    with table.open(newline="") as file:
        for row in csv.DictReader(file):
            groups[row["group"]].append(row["id"])
    found = {frozenset(pair) for group in groups.values() for pair in itertools.combinations(group, 2)}
    planted = set()
    for edit in EDITS:
        copies = folder.glob(f"*-{edit.__name__}.png")
        pairs = {frozenset([path.name, f"{path.name.split('-')[0]}.png"]) for path in copies}
        print(f"{edit.__name__}: recall {len(pairs & found) / len(pairs):.2f}")
        planted |= pairs
    hits = len(planted & found)
    print(f"all: recall {hits / len(planted):.3f}, precision {hits / max(len(found), 1):.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="images")
    parser.add_argument("folder", type=Path, help="where the files and their embeddings are kept, and reused")
    parser.add_argument("--originals", type=int, default=1000)
    parser.add_argument("--copies", type=int, default=75, help="of each kind")
    parser.add_argument("--size", type=int, default=112)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    images = arguments.folder / "images"
    if not images.exists():
        plant(arguments.source, images, arguments.originals, arguments.copies, arguments.seed)
    cluster(images, 10, arguments.folder / "out", size=arguments.size)
    score(images, arguments.folder / "out/duplicates.csv")


if __name__ == "__main__":
    main()
