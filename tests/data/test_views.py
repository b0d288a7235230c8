import dataclasses
import itertools
import json

import numpy as np
import pytest
import torch
from data_samples import AWKWARD_SHAPES, COLOUR, MEAN, STD, every_step, noise, noise_batch, scene
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf
from PIL import Image
from scipy.stats import ks_2samp
from torchvision import transforms
from torchvision.transforms.v2 import functional as TF

from equipart_data import ArrayImages, Crop, DataError, ImageBatch, Loader, MultiCrop, Preprocessing
from equipart_data.augment.colour import recolour_
from equipart_data.augment.parameters import (
    BLUR_SIGMA,
    GAMMA,
    GREY,
    IDENTITY_COLOUR,
    JITTER_ORDER,
    SOLARIZE,
    ViewParameters,
    draw_parameters,
)
from equipart_data.augment.resampling import resample
from equipart_data.randomness import uniform


def raw_views(crop, images, seed=0):
    """[V, B, C, H, W] in 0..1."""
    channels = images[0].shape[2]
    return MultiCrop([crop], [0] * channels, [1] * channels)(
        ImageBatch.of(images), seed=seed, epoch=0, dtype=torch.float64
    )[0]


def planes(image):
    return torch.tensor(np.asarray(image)).permute(2, 0, 1).double() / 255


def drawn(crop, shape=(32, 32), count=20_000):
    return draw_parameters([crop], np.arange(count, dtype=np.uint64)[None] * 7919, np.tile(shape, (count, 1)))


def test_a_crop_with_no_settings_is_the_image():
    image = noise(9, 9)
    torch.testing.assert_close(raw_views(Crop(9), [image])[0, 0], planes(image))
    torch.testing.assert_close(raw_views(Crop(9, flip=1), [image])[0, 0], planes(image).flip(-1))


def test_vertical_flips_and_quarter_turns():
    image = noise(9, 9)
    torch.testing.assert_close(raw_views(Crop(9, vflip=1), [image])[0, 0], planes(image).flip(-2))
    for crop, fractions in [(Crop(9, rot90=1), [0.25] * 4), (Crop(9, rot90=0.4), [0.7, 0.1, 0.1, 0.1])]:
        views = raw_views(crop, [image] * 800)[0]
        matches = [(views - planes(image).rot90(turns, (1, 2))).abs().amax((1, 2, 3)) < 1e-9 for turns in range(4)]
        assert torch.stack(matches).any(0).all()
        np.testing.assert_allclose([match.double().mean() for match in matches], fractions, atol=0.05)


def test_a_turned_view_shows_the_box_of_an_upright_one():
    image = noise(20, 31)
    settings = {"scale": [0.2, 1], "flip": 0.5}
    upright = raw_views(Crop(8, 20, **settings), [image])[:, 0]
    turned = raw_views(Crop(8, 20, vflip=0.5, rot90=1, **settings), [image])[:, 0]
    for plain, other in zip(upright, turned, strict=True):
        poses = [mirrored.rot90(turns, (1, 2)) for mirrored in (plain, plain.flip(1)) for turns in range(4)]
        assert any(torch.allclose(pose, other) for pose in poses)


@pytest.mark.slow
@given(st.integers(1, 60), st.integers(1, 60), st.integers(1, 24), st.integers(0, 1000), st.booleans())
def test_resizing_a_box_matches_pillow(height, width, size, key, bicubic):
    image = noise(height, width, 1)
    boxes = draw_parameters(
        [Crop(size, scale=[0.05, 1])], np.array([[key]], np.uint64), np.array([[height, width]])
    ).boxes
    ours = resample(
        ImageBatch.of([image]), ViewParameters(size, boxes, IDENTITY_COLOUR[:, None], bicubic=bicubic), torch.float64
    )
    top, left, box_height, box_width = boxes[:, 0]
    box = left, top, min(width, left + box_width), min(height, top + box_height)
    method = Image.Resampling.BICUBIC if bicubic else Image.Resampling.BILINEAR
    theirs = Image.fromarray(image[..., 0] / np.float32(255)).resize((size, size), method, box)
    np.testing.assert_allclose(ours[0, 0], np.asarray(theirs).clip(0, 1), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "scale"), [((750, 1000), [0.14, 1]), ((2000, 600), [0.3, 1])])
def test_boxes_are_distributed_like_torchvisions(shape, scale):
    torch.manual_seed(0)
    image = torch.empty(1, *shape)
    theirs = np.array([transforms.RandomResizedCrop.get_params(image, scale, [3 / 4, 4 / 3]) for _ in range(1500)]).T
    ours = drawn(Crop(8, scale=scale), shape).boxes
    for our_values, their_values in zip(ours.round(), theirs, strict=True):
        assert ks_2samp(our_values, their_values).pvalue > 0.001
    assert (ours[:2] >= 0).all() and (ours[:2] + ours[2:] <= np.array(shape)[:, None] + 1e-9).all()


def test_choices_are_made_as_often_as_asked_and_independently():
    params = drawn(Crop(8, **COLOUR))
    choices = np.array(
        [params.boxes[3] < 0, *(params.colour[row] > 0 for row in (JITTER_ORDER, GREY, BLUR_SIGMA, SOLARIZE))]
    )
    np.testing.assert_allclose(choices.mean(axis=1), [0.5, 0.8, 0.2, 0.5, 0.3], atol=0.015)
    np.testing.assert_allclose(np.corrcoef([*choices, *params.colour[:4]]), np.eye(9), atol=0.03)
    assert len(np.unique(params.colour[JITTER_ORDER])) == 24 + 1
    ranges = np.stack([params.colour.min(axis=1), params.colour.max(axis=1)], axis=1)[[0, 1, 2, 3, GAMMA]]
    np.testing.assert_allclose(ranges, [[0.2, 1.8]] * 3 + [[-0.4, 0.4], [0.7, 1.5]], atol=0.01)


def test_random_numbers_are_splitmix64s():
    first_output_for_seed_0 = 0xE220A8397B1DCDAF
    quarters = [first_output_for_seed_0 >> shift & 0xFFFF for shift in (0, 16, 32, 48)]
    assert (uniform(np.zeros(1, np.uint64), 0, 4)[:, 0] * 2**16 - 0.5).tolist() == quarters


@pytest.mark.parametrize("channels", [1, 3])
def test_colour_matches_torchvision_in_every_order(channels):
    orders = list(itertools.permutations(range(4)))
    colour = drawn(Crop(8, **COLOUR), count=len(orders)).colour
    colour[JITTER_ORDER] = [sum(operation << 2 * step for step, operation in enumerate(order)) for order in orders]
    originals = torch.stack([planes(noise(16, 16, channels, seed)) for seed in range(len(orders))])
    originals[:, :, 0, :3] = torch.tensor([0, 0.5, 1])  # Greys have no hue.
    ours = originals.clone()
    recolour_(ours, colour)

    jitter = TF.adjust_brightness, TF.adjust_contrast, TF.adjust_saturation, TF.adjust_hue
    for picture, order, settings, result in zip(originals, orders, colour.T.tolist(), ours, strict=True):
        picture = TF.adjust_gamma(picture, settings[GAMMA])
        for operation in order:
            picture = jitter[operation](picture, settings[operation]).double()
        if settings[GREY]:
            picture = TF.rgb_to_grayscale(picture, channels)
        if settings[BLUR_SIGMA]:
            picture = TF.gaussian_blur(picture, 2 * int(np.ceil(3 * settings[BLUR_SIGMA])) + 1, settings[BLUR_SIGMA])
        if settings[SOLARIZE]:
            picture = TF.solarize(picture, 0.5)
        torch.testing.assert_close(result, picture, atol=1e-5, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setting", "measure", "reach"),
    [
        ({"rotation": 30}, lambda x, y: torch.atan2(x, y).rad2deg(), 30),
        ({"shear": 20}, lambda x, y: torch.atan2(x, y).rad2deg(), 20),
        ({"zoom": [0.5, 2]}, lambda x, y: (y / 8).log2(), 1),
        ({"shift": 0.1}, lambda x, y: x / 41, 0.1),
    ],
)
def test_warps_move_a_spot_as_far_as_their_setting_says(setting, measure, reach):
    image = np.zeros((41, 41, 1), np.uint8)
    image[27:30, 19:22] = 255  # 8 pixels below the centre
    views = raw_views(Crop(41, **setting), [image] * 200)[0, :, 0]
    axis = torch.arange(41) - 20
    x, y = ((views.sum(dim) * axis).sum(1) / views.sum((1, 2)) for dim in (1, 2))
    assert (measure(x, y).min(), measure(x, y).max()) == pytest.approx((-reach, reach), rel=0.08)


def test_an_elastic_warp_is_smooth_and_as_large_as_its_setting():
    ramp = np.tile(np.arange(0, 250, 5, dtype=np.uint8), (50, 1))[..., None]
    moves = (raw_views(Crop(50, 50, elastic=0.05), [ramp]) - planes(ramp))[..., 5:-5, 5:-5] * 255 / 250
    assert 0.04 < moves.abs().max() < 0.09
    assert moves.diff(dim=-1).abs().max() < 0.02


@pytest.fixture(scope="module")
def make_views():
    views = MultiCrop([*every_step(12), *every_step(5)], MEAN, STD)
    return lambda batch: views(batch, seed=3, epoch=4, dtype=torch.float64)


@pytest.fixture(scope="module")
def views_of_all(make_views):
    return make_views(noise_batch())


@pytest.mark.slow
@given(rows=st.lists(st.integers(0, len(AWKWARD_SHAPES) - 1), min_size=1, max_size=8))
def test_a_samples_views_do_not_depend_on_its_batch(make_views, views_of_all, rows):
    part = ImageBatch.of([noise(*AWKWARD_SHAPES[row], seed=row) for row in rows], indices=rows)
    for some, every in zip(make_views(part), views_of_all, strict=True):
        torch.testing.assert_close(some, every[:, rows], atol=1e-12, rtol=0)


@pytest.mark.parametrize("shapes", [[(20, 30)] * 5, AWKWARD_SHAPES])
def test_resizing_in_groups_changes_nothing(monkeypatch, shapes):
    views = MultiCrop(every_step(6), MEAN, STD)
    batch = noise_batch(shapes)
    [together] = views(batch, seed=0, epoch=0, dtype=torch.float64)
    monkeypatch.setattr("equipart_data.augment.resampling._CPU_GROUP_ELEMENTS", 5000)
    torch.testing.assert_close(views(batch, seed=0, epoch=0, dtype=torch.float64)[0], together, atol=1e-12, rtol=0)


def test_seed_epoch_sample_and_view_each_change_a_view():
    batch = ImageBatch.of([noise(20, 20)] * 2)
    views = MultiCrop([Crop(8, 2, scale=[0.1, 1]), Crop(8, 0), Crop(8, 1, scale=[0.1, 1])], MEAN, STD)
    made = [views(batch, seed=seed, epoch=epoch)[0] for seed, epoch in [(0, 0), (0, 1), (1, 0), (-1, 0), (0, 0)]]
    assert torch.equal(made[0], made.pop())
    assert len(torch.stack(made).flatten(0, 2).unique(dim=0)) == 4 * 3 * 2


@pytest.mark.parametrize("rows", [0, 3])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_runs_of_equal_size_share_a_channels_last_tensor(rows, dtype):
    [batch] = Loader(ArrayImages(noise(20, 20)[None].repeat(3, 0)), "cpu").load([np.arange(rows)])
    crops = [Crop(8, 2), Crop(8, 1, **COLOUR), Crop(6, 0), Crop(4, 5), Crop(8)]
    tensors = MultiCrop(crops, MEAN, STD)(batch, seed=0, epoch=0, dtype=dtype)
    assert [tensor.shape for tensor in tensors] == [(3, rows, 3, 8, 8), (5, rows, 3, 4, 4), (1, rows, 3, 8, 8)]
    for tensor in tensors:
        flat = tensor.flatten(0, 1)
        assert flat.dtype == dtype and flat.data_ptr() == tensor.data_ptr()
        assert flat.permute(0, 2, 3, 1).is_contiguous()
    assert Preprocessing(8, MEAN, STD)(batch, dtype=dtype).shape == (rows, 3, 8, 8)


def test_autocast_does_not_change_views():
    views = MultiCrop(every_step(12), MEAN, STD)
    with torch.autocast("cpu", torch.bfloat16):
        [inside] = views(noise_batch(), seed=0, epoch=0)
    assert torch.equal(inside, views(noise_batch(), seed=0, epoch=0)[0])


def test_channels_follow_the_encoder():
    grey = noise(6, 6, 1)
    colour = noise(6, 6, 3)
    repeated = Preprocessing(6, MEAN, STD)(ImageBatch.of([grey]), dtype=torch.float64)[0]
    torch.testing.assert_close(repeated, TF.normalize(planes(grey).expand(3, 6, 6), MEAN, STD))
    merged = Preprocessing(6, [0], [1])(ImageBatch.of([colour]), dtype=torch.float64)[0]
    torch.testing.assert_close(merged, TF.rgb_to_grayscale(planes(colour)))


@pytest.mark.parametrize("bands", [2, 4, 13])
def test_bands_are_cropped_warped_and_blurred_like_grey_images(bands):
    image = noise(20, 31, bands)
    crop = Crop(9, 6, scale=[0.2, 1], rot90=0.5, rotation=20, gamma=[0.5, 2], blur=0.5, solarize=0.5)
    crop = dataclasses.replace(crop, jitter=1, brightness=0.5, hue=0.5)
    each_band = [raw_views(crop, [image[..., [band]]]) for band in range(bands)]
    torch.testing.assert_close(raw_views(crop, [image]), torch.cat(each_band, dim=2))


def test_the_grey_of_bands_is_their_mean():
    image = noise(6, 6, 5) // 4 + 96  # Far enough from black and white that nothing is clipped.
    bands = planes(image)
    mean = bands.mean(0, keepdim=True)
    torch.testing.assert_close(raw_views(Crop(6, grey=1), [image])[0, 0], mean.expand_as(bands))
    torch.testing.assert_close(Preprocessing(6, [0], [1])(ImageBatch.of([image]), dtype=torch.float64)[0], mean)
    for setting, centre in [("saturation", mean), ("contrast", mean.mean())]:
        view = raw_views(Crop(6, jitter=1, **{setting: 0.8}), [image])[0, 0]
        factor = (view - centre).norm() / (bands - centre).norm()
        assert 0.01 < abs(factor - 1) < 0.8
        torch.testing.assert_close(view, centre + factor * (bands - centre))


def test_bands_that_the_encoder_does_not_take_are_refused():
    assert Preprocessing(6, [0] * 5, [1] * 5)(ImageBatch.of([noise(6, 6, 1)])).shape == (1, 5, 6, 6)
    with pytest.raises(DataError, match="the images have 5 channels, but the encoder's mean and std have 3"):
        Preprocessing(6, MEAN, STD)(ImageBatch.of([noise(6, 6, 5)]))


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
@pytest.mark.parametrize("shape", [(75, 100), (101, 67), (20, 31), (32, 32)])
def test_preprocessing_matches_torchvision(shape, interpolation):
    image = (np.asarray(scene(*shape)) // 2 + noise(*shape) // 4 + 30).astype(np.uint8)
    resize = transforms.Resize(32, transforms.InterpolationMode(interpolation))
    theirs = planes(transforms.CenterCrop(28)(resize(Image.fromarray(image))))
    ours = Preprocessing(28, [0] * 3, [1] * 3, 0.875, interpolation)(ImageBatch.of([image]))[0]
    torch.testing.assert_close(ours.double(), theirs, atol=1.2 / 255, rtol=0)  # Pillow rounds after each axis.


@pytest.mark.parametrize("shape", [(20, 100), (101, 17)])
def test_preprocessing_and_a_plain_view_are_the_whole_image(shape):
    image = noise(*shape)
    theirs = planes(Image.fromarray(image).resize((12, 12), Image.Resampling.BILINEAR))
    ours = Preprocessing(12, [0] * 3, [1] * 3)(ImageBatch.of([image]), dtype=torch.float64)[0]
    torch.testing.assert_close(ours, theirs, atol=1.2 / 255, rtol=0)
    torch.testing.assert_close(raw_views(Crop(12), [image])[0, 0], ours)


@pytest.mark.parametrize("axis", [0, 1])
def test_views_reach_both_ends_of_a_strip(axis):
    ramp = np.tile(np.arange(250, dtype=np.uint8)[:, None, None], (1, 25, 1)).swapaxes(0, axis)
    views = 255 * raw_views(Crop(8, 40, scale=[0.4, 1], flip=0.5), [ramp]).flatten(1)
    assert (views.amin(1) < 50).sum() > 10 and (views.amax(1) > 200).sum() > 10


def test_preprocessing_survives_json():
    preprocessing = Preprocessing(224, list(MEAN), STD, 224 / 232, "bicubic")
    assert Preprocessing(**json.loads(json.dumps(dataclasses.asdict(preprocessing)))) == preprocessing


def test_crop_is_a_structured_config():
    config = OmegaConf.merge(OmegaConf.structured(Crop), {"size": 32, "scale": [0.2, 1]})
    assert OmegaConf.to_object(config) == Crop(32, scale=(0.2, 1))


@pytest.mark.parametrize(
    "setting",
    [
        *({"size": 0}, {"size": 2.5}, {"count": -1}, {"flip": 1.5}, {"hue": 0.6}, {"rotation": -1}, {"blur": "yes"}),
        *({"scale": [0.5, 0.2]}, {"scale": [0, 1]}, {"scale": [0.5, 2]}, {"ratio": [1]}, {"zoom": 2}),
        *({"brightness": float("inf")}, {"gamma": [1, float("nan")]}),
    ],
    ids=str,
)
def test_a_bad_crop_setting_is_named(setting):
    with pytest.raises(DataError, match=f"^{next(iter(setting))} must"):
        Crop(**{"size": 8, **setting})


@pytest.mark.parametrize(
    ("name", "build"),
    [
        ("crops", lambda: MultiCrop([Crop(8, 0)], MEAN, STD)),
        ("mean", lambda: MultiCrop([Crop(8)], [], [])),
        ("std", lambda: Preprocessing(8, [0], [0])),
        ("crop_fraction", lambda: Preprocessing(8, MEAN, STD, 1.5)),
        ("interpolation", lambda: Preprocessing(8, MEAN, STD, 1, "nearest")),
        ("images", lambda: ImageBatch.of([noise(4, 4, 1), noise(4, 4, 3)])),
    ],
)
def test_other_bad_settings_are_named(name, build):
    with pytest.raises(DataError, match=f"^{name} must"):
        build()
