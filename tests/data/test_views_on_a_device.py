"""The plain PyTorch views on the simulated device: the CPU's pictures, in few operations and bounded memory."""

from pathlib import Path

import numpy as np
import pytest
import torch
from data_samples import AWKWARD_SHAPES, COLOUR, MEAN, STD, every_step, noise, noise_batch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf

from equipart_data import Crop, ImageBatch, MultiCrop, Preprocessing
from equipart_data.augment import resampling
from simulated_device import simulated_device

TENTH_OF_A_LEVEL = 0.1 / 255 / max(STD)


def configured_views(name):
    config = OmegaConf.to_container(OmegaConf.load(Path(__file__).parents[2] / f"conf/views/{name}.yaml"))
    del config["defaults"]
    return MultiCrop([Crop(**crop) for crop in config.values()], MEAN, STD)


def assert_same_as_on_the_cpu(crops, shapes, channels=3):
    statistics = [0.4] * channels, [0.3] * channels

    def make(device):
        batch = noise_batch(shapes, channels, device)
        views = MultiCrop(crops, *statistics)(batch, seed=0, epoch=0, dtype=torch.float64)
        views.append(Preprocessing(7, *statistics, 0.875, "bicubic")(batch, dtype=torch.float64))
        return views

    with simulated_device() as device:
        views = make("cuda")
    assert device.waits == []
    torch.testing.assert_close(views, make("cpu"), atol=1e-11, rtol=0)


@settings(max_examples=20)
@given(st.lists(st.tuples(st.integers(1, 40), st.integers(1, 40)), min_size=1, max_size=5))
@example([(1, 1)])
@example([(30, 40), (9, 2)])  # The padding of the last image would lie beyond the batch,
@example([(9, 2), (30, 40)])  # and, on the left, that of the first would lie before it.
def test_images_of_any_shapes_give_the_views_of_the_cpu(shapes):
    assert_same_as_on_the_cpu([Crop(6, 3, scale=[0.05, 1], ratio=[0.3, 3], flip=0.5, vflip=0.5)], shapes)


@pytest.mark.parametrize("channels", [1, 3, 5])
def test_every_augmentation_gives_the_views_of_the_cpu(channels):
    """With enough views for every order of the jitter, beside views that have no jitter or only part of it."""
    crops = [*every_step(9, 30), Crop(9, 2), Crop(9, 2, jitter=1, contrast=0.5), Crop(4, 1, **COLOUR)]
    assert_same_as_on_the_cpu(crops, AWKWARD_SHAPES, channels)


@pytest.mark.parametrize("elements", [1, 1000, 20_000])
def test_groups_and_strips_change_no_view(monkeypatch, elements):
    monkeypatch.setattr(resampling, "_GPU_GROUP_ELEMENTS", elements)
    assert_same_as_on_the_cpu([Crop(5, 2, scale=[0.1, 1], flip=0.5)], AWKWARD_SHAPES)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["multicrop_224", "dino_224"])
def test_the_views_of_32_photographs_take_at_most_400_operations(name):
    """Each has a shape of its own, up to the 896 pixels to which a run with these views reduces its files."""
    shapes = np.random.default_rng(0).integers(150, 897, (32, 2))
    photographs = [noise(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    make = configured_views(name)
    with simulated_device() as device:
        batch = ImageBatch.of(photographs, device="cuda")
        device.reset()
        views = make(batch, seed=0, epoch=0)
    assert len(np.unique(shapes, axis=0)) == 32
    assert device.operations.total() <= 400

    some = [0, 13, 31]
    batch = ImageBatch.of([photographs[index] for index in some], indices=some)
    for actual, expected in zip(views, make(batch, seed=0, epoch=0, dtype=torch.float64), strict=True):
        torch.testing.assert_close(actual[:, some].double(), expected, atol=TENTH_OF_A_LEVEL, rtol=0)


@pytest.mark.parametrize("side", [100, 500, 1500])
def test_memory_is_bounded_however_large_one_photograph_is(monkeypatch, side):
    """At a scale where a group holds 300 x 300 pixels. Each element is held as a byte and as a float."""
    elements = 300 * 300 * 3
    monkeypatch.setattr(resampling, "_GPU_GROUP_ELEMENTS", elements)
    with simulated_device() as device:
        batch = noise_batch([(20, 30)] * 15 + [(side, side)] + [(30, 20)] * 16, device="cuda")
        device.reset()
        MultiCrop([Crop(8, 2, scale=[0.5, 1])], MEAN, STD)(batch, seed=0, epoch=0)
    assert device.peak_bytes - len(batch.pixels) < 6 * elements
