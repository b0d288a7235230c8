"""Compares ways to show a picture that is not square to the default encoder. Labels only score."""

import argparse
import math
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from sklearn.preprocessing import normalize

from equipart import Clusterer
from equipart.clusters.commands.encoders import DEFAULT_ENCODER, DEFAULT_POOLING
from equipart.evaluation import cluster_scores, knn_accuracy
from equipart.models import build_encoder
from equipart_data import ImageBatch, Images, open_source

MEAN_COLOUR = (124, 116, 104)  # which the encoder normalises to 0


def pad(pixels: np.ndarray) -> list[np.ndarray]:
    height, width, _ = pixels.shape
    side = max(height, width)
    square = Image.new("RGB", (side, side), MEAN_COLOUR)
    square.paste(Image.fromarray(pixels), ((side - width) // 2, (side - height) // 2))
    return [np.asarray(square)]


def squash(pixels: np.ndarray) -> list[np.ndarray]:
    return [np.asarray(Image.fromarray(pixels).resize((224, 224), Image.Resampling.BICUBIC))]


def tile(pixels: np.ndarray) -> list[np.ndarray]:
    """The fewest squares that cover the picture."""
    short, long = sorted(pixels.shape[:2])
    starts = np.linspace(0, long - short, math.ceil(long / short)).round().astype(int)
    return [pixels.take(range(start, start + short), axis=int(len(pixels) == short)) for start in starts]


# Each maps uint8 [H, W, 3] to the pictures whose centre squares are embedded, and whose features are averaged.
WAYS = {"centre crop": lambda pixels: [pixels], "squashed": squash, "padded": pad, "tiled": tile}


def strips(images: Images, labels: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
    """100 strips of 1000 x 200. Each has an image of one of the four largest classes, clear of its middle fifth."""
    rng = np.random.default_rng(0)
    classes = np.argsort(-np.bincount(labels), kind="stable")[:4]
    made = []
    for label in classes:
        for row in rng.permutation(np.flatnonzero(labels == label))[:25]:
            strip = Image.fromarray(rng.integers(90, 166, (4, 20, 3), dtype=np.uint8)).resize((1000, 200))
            left = int(rng.choice([0, 600]) + rng.integers(0, 201))
            strip.paste(Image.fromarray(images.read(int(row))).resize((200, 200)), (left, 0))
            made.append(np.asarray(strip))
    return made, classes.repeat(25)


def scores(features: np.ndarray, labels: np.ndarray) -> str:
    """Each of ten seeds clusters its own nine tenths of `features` [N, D]."""
    labels = np.unique(labels, return_inverse=True)[1]
    found = []
    for seed in range(10):
        rows = np.sort(np.random.default_rng(seed).permutation(len(labels))[: int(0.9 * len(labels))])
        clusters = Clusterer(labels.max() + 1, seed).fit_predict(features[rows])
        found.append(cluster_scores(clusters, labels[rows])["acc"])
    spaces = [normalize(space - space.mean(0)) for space in np.hsplit(features, 2)]
    knn = max(knn_accuracy((torch.tensor(rows), torch.tensor(labels))) for rows in (spaces[0], np.hstack(spaces)))
    return f"{np.mean(found):.3f} ± {np.std(found):.3f} | {knn:.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="labelled photographs")
    parser.add_argument("--count", type=int, default=450, help="how many of them to draw")
    parser.add_argument("--strips", action="store_true", help="paste them into strips instead")
    arguments = parser.parse_args()
    split = open_source(arguments.source).splits["train"]
    if arguments.strips:
        pictures, labels = strips(split.images, split.labels)
    else:
        rows = np.sort(np.random.default_rng(0).permutation(len(split.labels))[: arguments.count])
        pictures, labels = [split.images.read(int(row)) for row in rows], split.labels[rows]

    encoder = build_encoder(DEFAULT_ENCODER, pretrained=True, pooling=DEFAULT_POOLING, crop_fraction=1.0).eval()
    crop = encoder.preprocessing
    print("| Way | Accuracy | kNN |\n|---|---|---|")
    for name, way in WAYS.items():
        with torch.no_grad():
            features = torch.stack([encoder(crop(ImageBatch.of(way(each)))).mean(0) for each in pictures])
        print(f"| {name} | {scores(features.numpy(), labels)} |", flush=True)


if __name__ == "__main__":
    main()
