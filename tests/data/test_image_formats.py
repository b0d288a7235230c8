"""Files that Pillow alone refuses or misreads."""

import io
import itertools
import re
import sys

import numpy as np
import pillow_heif
import pydicom
import pytest
import tifffile
from data_samples import difference, noise, save_scenes, scene
from PIL import Image, PngImagePlugin

from equipart_data import DataError, load_folder
from equipart_data.decoding.decoder import Decoder

COLOUR = np.asarray(scene())
GREY = np.asarray(scene().convert("L"))
GREY_AS_RGB = np.dstack([GREY] * 3)
WHITE = {"u1": 255, "u2": 65535, "i2": 32767, "u4": 2**32 - 1, "i4": 65535, "f2": 1, "f4": 1, "f8": 1}


def read(path, **options):
    return load_folder(path, **options).splits["train"].images.read(0)


def as_type(pixels, dtype):
    values = pixels / 255 * WHITE[dtype]
    return (values if dtype[0] == "f" else values.round()).astype(dtype)


def write_tiff(path, values, planar=False, **options):
    if values.ndim == 3:
        options["planarconfig"] = "separate" if planar else "contig"
        values = np.moveaxis(values, 2, 0) if planar else values
    tifffile.imwrite(path, values, **{"photometric": "minisblack", **options})
    return path


def write_dicom(path, values, photometric="MONOCHROME2", bits=12, compression=None, **fields):
    dataset = pydicom.Dataset()
    dataset.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    dataset.set_pixel_data(values, photometric, bits)
    dataset.update(fields)
    if compression:
        dataset.compress(compression)
    dataset.save_as(path, enforce_file_format=True)
    return path


@pytest.mark.slow
@pytest.mark.parametrize("dtype", WHITE)
@pytest.mark.parametrize(
    ("photometric", "extra_bands"),
    [("minisblack", -2), ("minisblack", 0), ("minisblack", 1), ("minisblack", 10), ("rgb", 0), ("rgb", 1), ("rgb", 3)],
)
def test_a_tiff_of_any_layout_gives_the_picture(tmp_path, dtype, photometric, extra_bands):
    pixels = GREY if extra_bands < 0 else np.dstack([COLOUR, *[GREY] * extra_bands])
    options = {"photometric": photometric}
    if photometric == "rgb":
        options["extrasamples"] = [0] * extra_bands
    storages = [{}, {"compression": "lzw"}, {"compression": "zlib", "tile": (32, 32), "bigtiff": True}]
    values = as_type(pixels, dtype)
    for planar, byteorder, storage in itertools.product([False, True], "<>", storages):
        write_tiff(tmp_path / "a.tif", values, planar, byteorder=byteorder, **options, **storage)
        if not storage:  # The ranges that are measured here serve the compressed files that follow.
            shown, whole = (load_folder(tmp_path, bands=bands).splits["train"].images for bands in (None, "all"))
        case = (planar, byteorder, storage)
        assert difference(shown.read(0), GREY_AS_RGB if extra_bands < 0 else COLOUR) < 0.6, case
        assert difference(whole.read(0), np.atleast_3d(pixels)) < 0.6, case


@pytest.mark.parametrize("dtype", ["u1", "u2", "f4", "f8"])
def test_white_is_zero_is_no_negative(tmp_path, dtype):
    write_tiff(tmp_path / "a.tif", as_type(255 - GREY, dtype), photometric="miniswhite")
    assert difference(read(tmp_path), GREY_AS_RGB) < 0.6
    assert difference(read(tmp_path, bands="all")[..., 0], GREY) < 0.6


@pytest.mark.parametrize("dtype", ["u1", "u2", "f4"])
def test_a_deep_alpha_band_shows_the_background(tmp_path, dtype):
    alpha = np.full_like(GREY, 255)
    alpha[:8] = 0
    write_tiff(tmp_path / "a.tif", as_type(np.dstack([GREY, alpha]), dtype), extrasamples=["unassalpha"])
    source = load_folder(tmp_path)
    assert difference(source.splits["train"].images.read(0), np.where(alpha[..., None], GREY_AS_RGB, 255)) < 0.6
    assert not any("alpha" in note for note in source.notes)
    save_scenes(tmp_path, ["b.png"])
    assert difference(read(tmp_path, bands="0,1,2"), GREY_AS_RGB) < 0.6


@pytest.mark.parametrize("alpha", ["unassalpha", "assocalpha"])
@pytest.mark.parametrize("dtype", ["u1", "u2"])
def test_a_band_that_is_tagged_as_alpha_gets_a_hint_and_can_be_picked(tmp_path, dtype, alpha):
    pixels = np.dstack([COLOUR, GREY.clip(1, 254)])
    write_tiff(tmp_path / "a.tif", as_type(pixels, dtype), photometric="rgb", extrasamples=[alpha])
    assert any("--bands 0,1,2" in note for note in load_folder(tmp_path).notes)
    assert difference(read(tmp_path, bands="0,1,2"), COLOUR) == 0
    assert difference(read(tmp_path, bands=[3, 2, 1]), pixels[..., [3, 2, 1]]) == 0


@pytest.mark.parametrize(
    ("axes", "options"),
    [("CYX", {"imagej": True}), ("ZCYX", {"imagej": True}), ("CZYX", {"ome": True}), ("QYX", {})],
)
def test_channels_on_pages_are_bands(tmp_path, axes, options):
    pixels = np.dstack([COLOUR, GREY, 255 - GREY])
    stack = np.moveaxis(as_type(pixels, "u2"), 2, 0)
    if "Z" in axes:
        stack = np.stack([stack, stack // 2], axis=axes.index("Z"))
    tifffile.imwrite(tmp_path / "a.tif", stack, photometric="minisblack", metadata={"axes": axes}, **options)
    assert difference(read(tmp_path, bands="all"), pixels) == 0
    assert difference(read(tmp_path, channels=1), pixels[..., :1]) == 0
    assert "if they are channels, --bands all" in load_folder(tmp_path).notes[0]
    assert ("only the first slice" in load_folder(tmp_path, bands="all").notes[0]) == ("Z" in axes)


@pytest.mark.parametrize("dtype", ["u1", "u2", "f8"])
def test_a_smaller_copy_is_no_further_page(tmp_path, dtype):
    values = as_type(GREY, dtype)
    write_tiff(tmp_path / "a.tif", values)
    write_tiff(tmp_path / "a.tif", values[::2, ::2], append=True, subfiletype=1)
    for bands in (None, "all"):
        assert all(note.startswith("value range") for note in load_folder(tmp_path, bands=bands).notes)
        assert difference(read(tmp_path, bands=bands)[..., 0], GREY) == 0


@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize("dtype", ["u1", "u2", "f4"])
def test_bands_that_tifffile_saved_without_being_told_of_them(tmp_path, dtype, compression):
    pixels = np.dstack([COLOUR, GREY, 255 - GREY])
    tifffile.imwrite(tmp_path / "a.tif", as_type(pixels, dtype), compression=compression)
    assert difference(read(tmp_path), COLOUR) == 0
    assert difference(read(tmp_path, bands="all"), pixels) == 0


@pytest.mark.parametrize("dtype", ["u2", "f8"])
@pytest.mark.parametrize("bands", [None, "all"])
def test_a_deep_tiff_is_turned_upright_and_downscaled(tmp_path, dtype, bands):
    turned = as_type(np.rot90(COLOUR), dtype)
    write_tiff(tmp_path / "a.tif", turned, photometric="rgb", extratags=[(274, "H", 1, 6, True)])
    images = load_folder(tmp_path, bands=bands).splits["train"].images
    assert difference(images.read(0), COLOUR) == 0
    assert difference(images.read_reduced(0, 32), scene().resize((32, 24))) < 1


def test_heic_comes_upright(tmp_path):
    exif = Image.Exif()
    exif[274] = 6
    turned = scene().transpose(Image.Transpose.ROTATE_90)
    pillow_heif.from_pillow(turned).save(tmp_path / "a.HEIC", quality=95, exif=exif.tobytes())
    assert difference(read(tmp_path), COLOUR) < 4


@pytest.mark.parametrize(
    ("values", "options", "expected"),
    [
        (GREY.astype("u2") * 16, {}, GREY_AS_RGB),
        (GREY.astype("u2") * 16, {"compression": pydicom.uid.RLELossless}, GREY_AS_RGB),
        (4095 - GREY.astype("u2") * 16, {"photometric": "MONOCHROME1"}, GREY_AS_RGB),
        (GREY.astype("i2") * 8 - 1000, {"RescaleSlope": 2, "RescaleIntercept": 2000}, GREY_AS_RGB),
        (np.stack([GREY, 255 - GREY]), {"bits": 8}, GREY_AS_RGB),
        (GREY // 128, {"bits": 1}, GREY_AS_RGB // 128 * 255),
        (COLOUR, {"photometric": "RGB", "bits": 8}, COLOUR),
    ],
)
def test_dicom_is_read_with_or_without_a_suffix(tmp_path, values, options, expected):
    write_dicom(tmp_path / "IM0001", values, **options)
    assert difference(read(tmp_path), expected) < 1


@pytest.mark.parametrize(
    ("module", "package", "write"),
    [
        ("tifffile", "tifffile", lambda path: write_tiff(path, as_type(COLOUR, "u2"), True, photometric="rgb")),
        ("pillow_heif", "pillow-heif", lambda path: pillow_heif.from_pillow(scene()).save(path)),
        ("pydicom", "pydicom", lambda path: write_dicom(path, GREY, bits=8)),
    ],
)
def test_a_missing_extra_gets_its_command_and_stops_a_source_of_such_files(
    tmp_path, monkeypatch, module, package, write
):
    write(tmp_path / "a")
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(DataError, match=f"1 of 1 sampled images cannot be read; a: .*pip install {package}"):
        load_folder(tmp_path)
    save_scenes(tmp_path, ["b.png", "c.png"])
    images = load_folder(tmp_path).splits["train"].images
    with pytest.raises(DataError, match=f"pip install {package}"):
        images.read(0)


def test_large_png_metadata_does_not_cost_the_picture(tmp_path):
    text = PngImagePlugin.PngInfo()
    text.add_itxt("XML:com.adobe.xmp", " " * 3_000_000, zip=True)
    scene().save(tmp_path / "a.png", pnginfo=text, icc_profile=bytes(3_000_000))
    assert difference(read(tmp_path), COLOUR) == 0


@pytest.mark.parametrize(
    "options", [{}, {"progressive": True}, {"restart_marker_rows": 1}, {"subsampling": 0}], ids=str
)
@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
def test_a_jpeg_may_lack_its_end_marker_but_none_of_its_pixels(mode, options):
    picture = scene(240, 320)
    picture = Image.blend(picture, Image.fromarray(noise(240, 320)), 0.1)
    file = io.BytesIO()
    picture.convert(mode).save(file, "JPEG", quality=90, **options)
    content = file.getvalue()
    for lost in (1, 2):
        assert np.array_equal(Decoder()(content[:-lost]), Decoder()(content))
    assert Decoder()(content[:-2], 80).shape == (60, 80, 3)
    at_a_restart = [len(content) - content.rindex(b"\xff\xd3")] if "restart_marker_rows" in options else []
    tables = [found.start() for found in re.finditer(b"\xff\xc4", content)]  # One comes before each scan.
    between_scans = [len(content) - start for start in tables[2:]] if "progressive" in options else []
    for lost in (200, len(content) // 2, *at_a_restart, *between_scans):
        with pytest.raises(DataError, match="truncated"):
            Decoder()(content[:-lost])


@pytest.mark.parametrize(
    "write",
    [
        lambda path: write_tiff(path, as_type(COLOUR, "f4")),
        lambda path: write_tiff(path, as_type(GREY, "u2"), compression="lzw"),
        lambda path: write_dicom(path, GREY, bits=8),
        lambda path: pillow_heif.from_pillow(scene()).save(path),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_bytes_read_as_their_file_does_within_the_same_limits(tmp_path, write):
    write(tmp_path / "a")
    content = (tmp_path / "a").read_bytes()
    assert np.array_equal(Decoder()(content), Decoder()(tmp_path / "a"))
    with pytest.raises(DataError, match="max_pixels"):
        Decoder(max_pixels=48 * 64 - 1)(content)
    with pytest.raises(DataError, match="cannot be decoded"):
        Decoder()(content[: len(content) * 2 // 3])
