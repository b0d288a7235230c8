"""Images and settings that the data tests share."""

import numpy as np
from PIL import Image

from equipart_data import Crop, ImageBatch

MEAN = (0.485, 0.456, 0.406)
STD = (0.229, 0.224, 0.225)
COLOUR = {
    **{"flip": 0.5, "gamma": [0.7, 1.5], "grey": 0.2, "blur": 0.5, "solarize": 0.3},
    **{"jitter": 0.8, "brightness": 0.8, "contrast": 0.8, "saturation": 0.8, "hue": 0.4},
}
WARP = {"rotation": 30, "shear": 10, "zoom": [0.8, 1.25], "shift": 0.1, "elastic": 0.05}
AWKWARD_SHAPES = [(37, 53), (1, 1), (64, 9), (5, 7), (37, 53), (2, 90)]


def noise(height, width, channels=3, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, channels), dtype=np.uint8)


def scene(height=48, width=64, seed=0):
    """Smooth, so that codecs keep it, and without symmetry, so that a rotation shows."""
    return Image.fromarray(noise(3, 4, seed=seed)).resize((width, height), Image.Resampling.BICUBIC)


def noise_batch(shapes=AWKWARD_SHAPES, channels=3, device="cpu"):
    return ImageBatch.of([noise(*shape, channels, seed) for seed, shape in enumerate(shapes)], device=device)


def every_step(size, count=2):
    return [
        Crop(size, count, scale=[0.1, 1], vflip=0.3, rot90=0.5, **COLOUR),
        Crop(size, 1, scale=[0.5, 1], **COLOUR, **WARP),
    ]


def save_scenes(root, names):
    for seed, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        scene(12, 16, seed).save(root / name, format="JPEG" if name.lower().endswith(".jpg") else "PNG")


def difference(first, second):
    """The mean absolute difference of two 8-bit images of one shape."""
    first = np.asarray(first, dtype=float)
    second = np.asarray(second, dtype=float)
    assert first.shape == second.shape
    return np.abs(first - second).mean()


def contents(source):
    """{split: {id: class name or None}}."""
    described = {}
    for name, split in source.splits.items():
        labels = [-1] * len(split.images) if split.labels is None else split.labels
        described[name] = {
            id_: [*source.classes, None][label] for id_, label in zip(split.images.ids, labels, strict=True)
        }
    return described
