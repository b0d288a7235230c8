import struct
import zlib

import numpy as np
import pytest
from data_samples import difference, noise, scene
from PIL import ExifTags, Image, ImageCms, ImageFile

from equipart_data import DataError, load_folder


def read(path, **options):
    return load_folder(path, **options).splits["train"].images.read(0)


def write_png(path, rows, width, depth, colour_type, transparent=b""):
    """Pillow cannot write these depths."""
    header = struct.pack(">IIBBBBB", width, len(rows), depth, colour_type, 0, 0, 0)
    body = zlib.compress(b"".join(b"\0" + bytes(row) for row in rows))
    chunks = [b"IHDR" + header, *([b"tRNS" + transparent] if transparent else []), b"IDAT" + body, b"IEND"]
    framed = ((len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4) for chunk in chunks)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))
    return path


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [
        *(("RGB", suffix) for suffix in ("jpg", "png", "webp", "tif", "bmp", "gif", "ppm")),
        *(("CMYK", "jpg"), ("CMYK", "tif"), ("P", "png"), ("RGBA", "png"), ("YCbCr", "tif"), ("LAB", "tif")),
    ],
)
def test_one_picture_in_any_form_gives_the_same_pixels(tmp_path, mode, suffix):
    picture = scene().quantize() if mode == "P" else scene().convert(mode)
    picture.save(tmp_path / f"a.{suffix}", **({"quality": 98} if suffix in ("jpg", "webp") else {}))
    assert difference(read(tmp_path), scene()) < 5
    assert difference(read(tmp_path, channels=1)[..., 0], scene().convert("L")) < 5


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
def test_every_exif_orientation_comes_upright(tmp_path, suffix):
    upright = np.asarray(scene())
    mirrored = upright[:, ::-1]
    stored = [upright, mirrored, upright[::-1, ::-1], upright[::-1]]
    stored += [np.rot90(mirrored), np.rot90(upright), np.rot90(mirrored, 3), np.rot90(upright, 3)]
    for orientation, pixels in enumerate(stored, 1):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        Image.fromarray(pixels).save(tmp_path / f"a.{suffix}", exif=exif)
        images = load_folder(tmp_path).splits["train"].images
        assert difference(images.read(0), upright) < 6
        assert difference(images.read_reduced(0, 32), scene().resize((32, 24))) < 6


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_damaged_metadata_does_not_cost_the_picture(tmp_path):
    scene().save(tmp_path / "a.jpg", exif=b"Exif\0\0II*\0\xff\xff\xff\x7f", icc_profile=b"not a profile")
    assert difference(read(tmp_path), scene()) < 6


@pytest.mark.parametrize("max_side", [None, 32])
def test_the_orientation_is_applied_beside_a_tag_that_pillow_cannot_write(tmp_path, max_side):
    orientation = struct.pack("<HHII", ExifTags.Base.Orientation, 3, 1, 6)
    text_for_a_number = struct.pack("<HHI4s", ExifTags.Base.XResolution, 2, 4, b"abc")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + orientation + text_for_a_number + bytes(4)
    scene().transpose(Image.Transpose.ROTATE_90).save(tmp_path / "a.png", exif=exif)
    pixels = load_folder(tmp_path).splits["train"].images.read_reduced(0, max_side)
    assert difference(pixels, scene().resize((32, 24)) if max_side else scene()) < 1


def test_an_embedded_colour_profile_is_applied(tmp_path):
    standard = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = standard.replace(b"rXYZ", b"temp").replace(b"bXYZ", b"rXYZ").replace(b"temp", b"bXYZ")
    scene().save(
        tmp_path / "a.png", icc_profile=swapped.replace("sRGB".encode("utf-16-be"), "BGR ".encode("utf-16-be"))
    )
    assert difference(read(tmp_path), np.asarray(scene())[..., ::-1]) < 1


@pytest.mark.parametrize(("mode", "suffix"), [("RGBA", "png"), ("RGBA", "webp"), ("LA", "png"), ("RGBA", "gif")])
def test_transparency_shows_the_background(tmp_path, mode, suffix):
    picture = Image.new("RGBA", (8, 8), (0, 0, 0, 255))
    picture.paste((90, 10, 10, 0), (0, 0, 4, 8))
    picture.convert(mode).save(tmp_path / f"a.{suffix}", lossless=True)
    assert read(tmp_path)[0, [0, 7]].tolist() == [[255, 255, 255], [0, 0, 0]]
    assert read(tmp_path, background="#102030")[0, 0].tolist() == [16, 32, 48]


@pytest.mark.parametrize(
    ("row", "depth", "colour_type", "key", "second"),
    [
        ([0x52], 4, 0, b"\0\5", 34),
        ([1, 2, 1, 3], 16, 0, b"\1\2", 1),
        ([1, 2] * 3 + [1, 3] * 3, 16, 2, b"\1\2" * 3, 1),
    ],
)
def test_a_transparent_value_is_matched_at_the_files_own_depth(tmp_path, row, depth, colour_type, key, second):
    assert read(write_png(tmp_path / "a.png", [row], 2, depth, colour_type, key))[0, :, 0].tolist() == [255, second]


RAMP = np.arange(256).reshape(16, 16)


@pytest.mark.parametrize(
    ("values", "suffix", "value_range"),
    [
        ((RAMP * 257).astype("<u2"), "png", None),
        ((RAMP * 257).astype(">u2"), "tif", None),
        ((RAMP * 257).astype("<u2"), "pgm", None),
        ((RAMP * 4095 // 255).astype("<u2"), "tif", [0, 4095]),
        ((RAMP * 3 + 400).astype("<u2"), "png", "image"),
        ((RAMP / 255).astype("f4"), "tif", None),
        ((RAMP * 10 - 1000).astype("i4"), "tif", None),
        (RAMP.astype("u1"), "png", [0, 4095]),
    ],
)
def test_a_deep_ramp_equals_the_8_bit_ramp(tmp_path, values, suffix, value_range):
    Image.fromarray(values).save(tmp_path / f"a.{suffix}")
    assert np.array_equal(read(tmp_path, value_range=value_range), np.dstack([RAMP] * 3))


@pytest.mark.parametrize(("white", "value_range"), [(65535, None), (4095, [0, 4095])])
def test_deep_colour_keeps_its_low_bits(tmp_path, white, value_range):
    pixels = noise(5, 7)
    deep = (pixels.astype(int) * white // 255).astype(">u2")
    write_png(tmp_path / "a.png", [row.tobytes() for row in deep], 7, 16, 2)
    assert np.array_equal(read(tmp_path, value_range=value_range), pixels)


@pytest.mark.parametrize("suffix", ["gif", "tif", "webp"])
def test_the_first_frame_stands_for_the_file(tmp_path, suffix):
    scene().save(tmp_path / f"a.{suffix}", save_all=True, append_images=[scene(seed=1)], lossless=True)
    assert difference(read(tmp_path), scene()) < 5


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size // 2]), "cannot be decoded.*truncated"),
        (lambda path: path.write_bytes(b""), "empty file"),
        (lambda path: path.write_text("<html>404</html>"), "not an image"),
        (lambda path: path.unlink(), "file not found"),
    ],
)
def test_a_bad_file_says_why(tmp_path, monkeypatch, damage, reason):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)  # Importing some libraries sets this.
    Image.fromarray(noise(64, 64)).save(tmp_path / "a.jpg")
    images = load_folder(tmp_path).splits["train"].images
    damage(tmp_path / "a.jpg")
    with pytest.raises(DataError, match=reason):
        images.read(0)
    assert ImageFile.LOAD_TRUNCATED_IMAGES


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [30_000, 100_000])
def test_a_huge_image_is_refused_from_its_header(tmp_path, side):
    header = bytearray(write_png(tmp_path / "a.png", [[0]], side, 8, 0).read_bytes())
    header[20:24] = side.to_bytes(4)
    header[29:33] = zlib.crc32(header[12:29]).to_bytes(4)
    (tmp_path / "a.png").write_bytes(header)
    with pytest.raises(DataError, match=r"max_pixels \(600,000,000\)"):
        read(tmp_path)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_our_pixel_limit_replaces_pillows(tmp_path, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    scene().save(tmp_path / "a.tif")
    assert read(tmp_path, max_pixels=48 * 64).shape == (48, 64, 3)
    with pytest.raises(DataError, match="64 x 48 is more than max_pixels"):
        read(tmp_path, max_pixels=48 * 64 - 1)


@pytest.mark.parametrize(
    "option",
    [
        *({"channels": 2}, {"background": "whiteish"}, {"max_pixels": 0}, {"suffixes": ".tif"}),
        *({"value_range": each} for each in ([9, 1], "12", {"uint16x2": [[0, 1]]}, {"uint16x1": 7})),
        *({"bands": each} for each in ("red", [], [-1], [0.5])),
    ],
    ids=str,
)
def test_a_bad_option_is_named(tmp_path, option):
    with pytest.raises(DataError, match=f"^{next(iter(option))} must"):
        load_folder(tmp_path, **option)
