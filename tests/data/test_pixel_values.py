"""What the values of arrays and of unusual files stand for."""

import gzip
import struct
import zlib

import imagecodecs
import numpy as np
import pydicom
import pytest
import tifffile
import torch
from data_samples import difference, scene
from PIL import Image
from torch.utils.data import TensorDataset

from equipart_data import DataError, open_source
from equipart_data.decoding import calibration
from equipart_data.sources.python import as_source

SCENES = np.stack([scene(16, 16, seed) for seed in range(6)])
SCENES[5] //= 4
FORMS = {
    "array": lambda values: values,
    "list": list,
    "dataset": lambda values: TensorDataset(torch.from_numpy(values).permute(0, 3, 1, 2)),
}


def pixels_of(source, split="train"):
    images = source.splits[split].images
    return np.stack([images.read(index) for index in range(len(images))])


def opened(form, values, tmp_path, **options):
    if form in FORMS:
        return as_source(FORMS[form](values), **options)
    np.savez(tmp_path / "a.npz", images=values)
    return open_source(tmp_path / "a.npz", **options)


@pytest.mark.parametrize("form", [*FORMS, "npz"])
@pytest.mark.parametrize(("white", "stray"), [(1, 1.0001), (1, -0.03), (1, 200), (1, np.nan), (255, 255.4), (1.2, 0)])
def test_a_stray_value_leaves_all_pictures_as_they_are(tmp_path, form, white, stray):
    values = (SCENES / 255 * white).astype("f4")
    values[0, 0, 0, 0] = stray
    assert max(map(difference, pixels_of(opened(form, values, tmp_path)), SCENES)) < 1


@pytest.mark.parametrize("form", [*FORMS, "npz"])
@pytest.mark.parametrize("white", [0.02, 1.2, 7, 3000])
def test_other_scales_are_measured_as_in_files(tmp_path, form, white):
    values = (SCENES / 255 * white).astype("f4")
    (tmp_path / "files").mkdir()
    for number, image in enumerate(values):
        tifffile.imwrite(tmp_path / f"files/{number}.tif", image, photometric="rgb")
    pixels = pixels_of(opened(form, values, tmp_path))
    assert np.array_equal(pixels, pixels_of(open_source(tmp_path / "files")))
    assert pixels.max() > 180 and pixels[5].max() < 70


@pytest.mark.parametrize("form", [*FORMS, "npz"])
@pytest.mark.parametrize("white", [1, 255])
def test_a_typed_range_wins(tmp_path, form, white):
    source = opened(form, SCENES * (white / 255), tmp_path, value_range=[0, 2 * white])
    assert difference(pixels_of(source), SCENES / 2) < 1


def test_a_range_serves_arrays_of_another_precision(tmp_path):
    source = as_source({"train": (SCENES / 50).astype("f4"), "test": SCENES[5:] / 50})
    assert difference(pixels_of(source, "test")[0], pixels_of(source)[5]) < 0.1


@pytest.mark.parametrize("kind", [np.asarray, torch.from_numpy])
@pytest.mark.parametrize("axes", [(0, 1, 2), (2, 0, 1)])
@pytest.mark.parametrize("sizes", [[(16, 16)] * 2, [(8, 8)], [(13, 20), (20, 9), (5, 5)]])
def test_a_list_of_many_bands_finds_their_axis(kind, axes, sizes):
    images = [np.random.default_rng(0).integers(0, 256, (*size, 13), dtype="u1") for size in sizes]
    source = as_source([kind(image.transpose(axes)) for image in images], bands="all")
    assert all(np.array_equal(source.splits["train"].images.read(n), image) for n, image in enumerate(images))


def write_deep(folder, values, first=0):
    folder.mkdir(parents=True, exist_ok=True)
    for number, image in enumerate(values, first):
        Image.fromarray(image.astype("u2")).save(folder / f"{number:03}.png")


GREYS = SCENES[:5, ..., 0].astype(int)


@pytest.mark.parametrize("surveyed", [1000, 8])
def test_a_bright_file_that_the_sample_misses_is_not_clipped(tmp_path, monkeypatch, surveyed):
    monkeypatch.setattr(calibration, "_SAMPLE_SIZE", 4)
    monkeypatch.setattr(calibration, "_MAX_SURVEYED_IMAGES", surveyed)
    write_deep(tmp_path, [GREYS[0] * 16] * 40)
    write_deep(tmp_path, [GREYS[1] * 16 + 9000], first=40)
    bright = pixels_of(open_source(tmp_path, channels=1))[40]
    assert np.corrcoef(bright.ravel(), GREYS[1].ravel())[0, 1] > 0.99


def test_a_freak_file_is_named_and_does_not_flatten_the_rest(tmp_path):
    write_deep(tmp_path / "train", GREYS + 3000)
    write_deep(tmp_path / "test", [GREYS[1] + 60000])
    source = open_source(tmp_path)
    assert np.ptp(pixels_of(source)) > 100
    assert "1 of 6 checked images are clipped by the value range: test/000.png" in source.notes[-1]


@pytest.mark.parametrize("bright", [1, 5])
def test_pictures_that_no_line_serves_all_keep_their_contrast_and_their_order(tmp_path, bright):
    write_deep(tmp_path, GREYS * 2)
    write_deep(tmp_path, GREYS[:bright] * 150 + 20000, first=5)
    source = open_source(tmp_path, channels=1)
    pixels = pixels_of(source)
    assert np.ptp(pixels, axis=(1, 2, 3)).min() >= 12 and pixels[:5].max() < pixels[5:].min()
    stored = source.splits["train"].images.decoder.options()
    assert np.array_equal(pixels_of(open_source(tmp_path, **stored)), pixels)


def write_grey_png_with_alpha(path, values):
    def chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    rows = np.dstack([values[..., 0], np.full(values.shape[:2], 65535)]).astype(">u2")
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 16, 16, 16, 4, 0, 0, 0))
    content = chunk(b"IDAT", zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows)))
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + header + content + chunk(b"IEND", b""))


def ppm(white):
    return lambda path, values: path.write_bytes(b"P6 16 16 %d\n" % white + values.astype(">u2").tobytes())


WRITERS = {
    "16.ppm": ppm(65535),
    "12.ppm": ppm(4095),
    "plain.ppm": lambda path, values: path.write_text("P3 16 16 65535 # text\n" + " ".join(map(str, values.ravel()))),
    "a.jp2": lambda path, values: path.write_bytes(imagecodecs.jpeg2k_encode(values, level=0, bitspersample=16)),
    "alpha.png": write_grey_png_with_alpha,
}


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("options", [{}, {"value_range": [0, 4095]}])
def test_12_bits_fill_the_range_in_any_format(tmp_path, name, options):
    WRITERS[name](tmp_path / name, SCENES[0].astype("u2") * 16)
    expected = SCENES[0][..., [0, 0, 0]] if name.endswith("png") else SCENES[0]
    assert difference(pixels_of(open_source(tmp_path, **options))[0], expected) < 1


def test_a_model_without_ranges_sees_a_dim_ppm_as_it_declares_itself(tmp_path):
    ppm(4095)(tmp_path / "a.ppm", SCENES[5].astype("u2") * 16)
    assert difference(pixels_of(open_source(tmp_path, value_range={}))[0], SCENES[5]) < 1


def write_ct(path, units, group=None, bits=12):
    rescale = pydicom.Dataset()
    rescale.update({"RescaleIntercept": -1024, "RescaleSlope": 1})
    dataset = pydicom.Dataset()
    dataset.update({"SOPClassUID": pydicom.uid.CTImageStorage, "Modality": "CT"})
    dataset.set_pixel_data((units + 1024).astype("u2"), "MONOCHROME2", bits)
    functional = pydicom.Dataset()
    functional.PixelValueTransformationSequence = [rescale]
    dataset.update({group: [functional]} if group else rescale)
    dataset.save_as(path, enforce_file_format=True)


@pytest.mark.parametrize("group", ["SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"])
@pytest.mark.parametrize("bits", [12, 16])
def test_water_is_the_same_in_enhanced_and_classic_dicom(tmp_path, group, bits):
    write_ct(tmp_path / "classic.dcm", GREYS[0] * 8 - 1000)
    write_ct(tmp_path / "enhanced.dcm", GREYS[0] * 8 - 1000, group, bits)
    write_ct(tmp_path / "other.dcm", GREYS[1] * 12 - 1000)
    classic, enhanced, _ = pixels_of(open_source(tmp_path))
    assert np.array_equal(classic, enhanced) and np.ptp(classic) > 100


def test_a_range_that_format_1_stored_for_enhanced_dicom_gives_the_same_pixels(tmp_path):
    write_ct(tmp_path / "a.dcm", GREYS[0] * 8 - 1024, "SharedFunctionalGroupsSequence")
    pixels = pixels_of(open_source(tmp_path, channels=1, value_range={"dicom12x1": [[0, 255 * 8]]}))
    assert np.array_equal(pixels[0, ..., 0], GREYS[0])


@pytest.mark.parametrize("suffix", ["png", "webp", "gif"])
@pytest.mark.parametrize(("ink", "outline", "behind"), [("white", None, 128), ("black", None, 255), ("white", 0, 255)])
def test_an_icon_gets_a_background_on_which_it_shows(tmp_path, suffix, ink, outline, behind):
    icon = Image.new("RGBA", (32, 32))
    if outline is not None:
        icon.paste("black", (5, 5, 27, 27))
    icon.paste(ink, (6, 6, 26, 26))
    icon.save(tmp_path / f"a.{suffix}", lossless=True)
    assert pixels_of(open_source(tmp_path))[0, 0, 0].tolist() == [behind] * 3
    assert pixels_of(open_source(tmp_path, background="white"))[0, 0, 0].tolist() == [255] * 3


def test_an_idx_file_that_would_unpack_to_too_much_is_refused(tmp_path):
    header = bytes([0, 0, 8, 3]) + np.array([10**6, 100, 100], ">u4").tobytes()
    (tmp_path / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(header + bytes(1000)))
    with pytest.raises(DataError, match="gunzip it"):
        open_source(tmp_path)
