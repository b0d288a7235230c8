"""Images in arrays, and in NumPy's .npz and .npy files."""

import zipfile
import zlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from equipart_data.decoding.decoder import Bands, Decoder
from equipart_data.decoding.levels import Raster, ValueRange, sample_pixels, usual_white
from equipart_data.errors import DataError
from equipart_data.images import ArrayImages, DecodedArray, Images
from equipart_data.labels import split_name
from equipart_data.sources.locations import locate
from equipart_data.sources.reading import prepare_reading
from equipart_data.sources.source import Source, build_source
from equipart_data.sources.subset import read_subset
from equipart_data.sources.unpacking import check_zipped_arrays

IMAGE_KEYS = ("images", "x", "data", "arr_0")
_LABEL_KEYS = ("labels", "y", "targets", "arr_1")
_SAMPLED_IMAGES = 256
_MAX_OVERSHOOT = 0.5  # of white. Any value further out calls for a closer look.
_DIM_LEVEL = 85  # of 255
_CHUNK_IMAGES = 1024
_COLOURS = (1, 3)
_MAX_COLOUR_BANDS = 4


@dataclass(frozen=True, eq=False)
class ArraySplit:
    """One split, as a file or a program gives it."""

    origin: object  # names it in messages
    values: np.ndarray  # the images, in any of the usual layouts
    labels: np.ndarray | None = None  # [N]: numbers or names
    classes: np.ndarray | None = None  # the names of the numbers


def load_arrays(root: str | Path, *, bands: Bands = None, value_range: ValueRange = "source") -> Source:
    """Reads images from NumPy files.

    An .npz holds `images`, and optionally `labels` and `classes`. An .npy holds only images, and is memory-mapped.

    Args:
        root: one .npz or .npy file, or a folder with train.npz and optionally test.npz and val.npz; or a subset of
            those from `equipart select`.
        bands: the numbers of the bands to read, from 0. By default, all.
        value_range: as in `load_folder`, for any type but uint8. Ordinary pictures in 0..1 or 0..255 stay as they are.

    Returns:
        A source whose splits hold `ArrayImages`, unless bands are picked or a range is applied as they are read.
    """
    root = Path(locate(root))
    if not root.exists():
        raise DataError(f"{root} does not exist")
    if subset := read_subset(root):
        whole = Path(subset.origin.subset_of)
        if not holds_arrays(whole):
            raise DataError(f"{root} is a subset of {whole}, where there are no arrays; give it as data.root alone")
        return subset.take(load_arrays(whole, bands=bands, value_range=value_range))
    files = find_array_files(root) if root.is_dir() else {"train": root}
    if "train" not in files:
        raise DataError(f"{root} holds no train.npz")
    return source_of_arrays({split: _read_arrays(path) for split, path in files.items()}, bands, value_range)


def source_of_arrays(splits: Mapping[str, ArraySplit], bands: Bands, value_range: ValueRange) -> Source:
    """Ordinary pictures become `ArrayImages` now. Other values, and picked bands, are decoded as they are read."""
    splits = {"train": splits["train"], **splits}  # The train split comes first, and sets the class order.
    values = {
        name: _channels_last(as_batch(split.values) if split.labels is None else split.values)
        for name, split in splits.items()
    }
    decoder = Decoder(value_range=value_range, bands="all" if bands is None else bands)
    white = _white_of_pictures(list(values.values()), decoder.value_range)
    is_decoded = white is None or bands is not None
    class_lists = [split.classes for split in splits.values() if split.classes is not None]

    opened: dict[str, tuple[Images, Sequence[str | None]]] = {}
    notes = []
    for name, split in splits.items():
        pixels = values[name] if white is None else _to_uint8(values[name], white)
        classes = split.classes if split.classes is not None else next(iter(class_lists), None)
        try:
            images = DecodedArray(pixels, decoder, name=name) if is_decoded else ArrayImages(pixels, name=name)
            opened[name] = images, _class_names(split.labels, classes, len(images))
        except DataError as error:
            raise DataError(f"{split.origin}: {error}") from None
        if white and value_range == {} and values[name].dtype.kind == "f" and 0 < pixels.max() < _DIM_LEVEL:
            notes.append(
                f"the values in {split.origin} reach only {values[name].max():g}, and are read as dim pictures "
                f"in 0..{white}; if they are on another scale, --value-range source measures it"
            )
    band_counts = sorted({np.atleast_3d(each[0]).shape[2] for each in values.values() if len(each)})
    if len(band_counts) > 1:
        counts = " and ".join(map(str, band_counts))
        raise DataError(f"{splits['train'].origin} and the other splits differ in their number of bands: {counts}")
    class_order = [name for classes in class_lists for name in classes.astype(str).ravel().tolist()]
    source = replace(build_source(opened, class_order=class_order), notes=notes)
    return prepare_reading(source) if is_decoded else source


def holds_arrays(path: Path) -> bool:
    return "train" in find_array_files(path) if path.is_dir() else path.suffix.lower() in (".npz", ".npy")


def find_array_files(folder: Path) -> dict[str, Path]:
    """The folder's train.npz, test.npy and so on, by split."""
    files = {}
    for path in sorted(folder.glob("*.[nN][pP][yzYZ]")):
        split = split_name(path.stem)
        if split and path.is_file():
            files[split] = path
    return files


def _read_arrays(path: Path) -> ArraySplit:
    check_zipped_arrays(path)
    try:
        content = np.load(path, mmap_mode="r")
        if isinstance(content, np.ndarray):
            return ArraySplit(path, content)
        with content:
            known_keys = (*IMAGE_KEYS, *_LABEL_KEYS, "classes")
            arrays = {key.lower(): content[key] for key in content if key.lower() in known_keys}
            found = ", ".join(content) or "nothing"
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        cause = "it is not a NumPy file, or holds Python objects" if "pickle" in str(error) else error
        raise DataError(f"{path} cannot be read: {cause}") from None
    images, labels = (next((arrays[key] for key in keys if key in arrays), None) for keys in (IMAGE_KEYS, _LABEL_KEYS))
    if images is None:
        raise DataError(f"{path} has no array named images; it holds {found}")
    return ArraySplit(path, images, labels, arrays.get("classes"))


def _channels_last(values: np.ndarray) -> np.ndarray:
    """Images as `[N, H, W]` or `[N, H, W, C]`, also from `[N, C, H, W]`."""
    return values.transpose(0, 2, 3, 1) if values.ndim == 4 and has_bands_first([values.shape[1:]]) else values


def has_bands_first(shapes: Collection[tuple[int, ...]]) -> bool:
    """Whether images of these `shapes` are [C, H, W] and not [H, W, C]."""
    firsts, middles, lasts = map(set, zip(*shapes, strict=True))
    if (len(firsts) == 1) != (len(lasts) == 1):  # Sizes may vary, and the number of bands does not.
        return len(firsts) == 1
    first, middle, last = max(firsts), max(middles), max(lasts)
    if last in _COLOURS or first in _COLOURS:
        return last not in _COLOURS
    # Images are mostly square, or else larger than their number of bands.
    return first != middle and (middle == last or first < last)


def as_batch(values: np.ndarray, model_bands: Collection[int] = ()) -> np.ndarray:
    """`values`, or a batch of one if its three axes are those of one image, and not of several grey ones.

    `model_bands` holds the numbers of bands in the images that a model was made from.
    """
    if values.ndim != 3:
        return values
    first, middle, last = values.shape
    if last in (1, 3, 4) and min(first, middle) > _MAX_COLOUR_BANDS:
        return values[None]
    counts = set(model_bands) - {1}
    if last in counts - set(_COLOURS):
        return values[None]
    if first in counts - set(_COLOURS):
        return values.transpose(1, 2, 0)[None]
    if first in counts:
        raise DataError(
            f"an array {list(values.shape)} may be one colour image or three grey ones; "
            "pass array[None] for one, or array[:, None] for three"
        )
    return values


def _white_of_pictures(splits: list[np.ndarray], value_range: ValueRange) -> int | None:
    """1 or 255 if all `splits` hold ordinary pictures on that scale, and None if they need black and white levels."""
    deep = [each for each in splits if each.dtype.kind in "iuf" and each.dtype != np.uint8 and each.size]
    if not deep or any(each.ndim not in (3, 4) for each in deep):  # ArrayImages reports what is wrong.
        return 255
    if value_range not in (None, "source", {}):
        return None
    chosen = np.random.default_rng(0).permutation(len(deep[0]))[:_SAMPLED_IMAGES]
    samples = np.concatenate([sample_pixels(Raster(np.atleast_3d(deep[0][index]))) for index in chosen])
    white = usual_white(samples, for_model=value_range != "source")
    if white is None:
        return None
    for each in deep:
        gap = _MAX_OVERSHOOT * white if each.dtype.kind == "f" else 0  # Whole numbers never overshoot.
        peaks = each.max(axis=tuple(range(1, each.ndim)))
        if not (-gap <= each.min() and peaks.max() <= white + gap):  # NaN fails both comparisons.
            return None
        if gap and white == 255 and value_range is not None and ((peaks > 0) & (peaks <= 1 + _MAX_OVERSHOOT)).any():
            return None  # Some may be in 0..1.
    return white


def _to_uint8(values: np.ndarray, white: int) -> np.ndarray:
    if values.dtype == np.uint8 or values.dtype.kind not in "biuf" or not values.size or not values.ndim:
        return values  # ArrayImages reports what is wrong.
    scale = np.float32(255 if values.dtype == bool else 255 / white)
    pixels = np.empty(values.shape, np.uint8)
    for start in range(0, len(values), _CHUNK_IMAGES):  # The array may be a memory map.
        pixels[start : start + _CHUNK_IMAGES] = np.rint(values[start : start + _CHUNK_IMAGES] * scale).clip(0, 255)
    return pixels


def class_name(label: Any, class_names: list[str] | None) -> str | None:
    """None for a label that is missing, negative, or not one class."""
    if isinstance(label, str):
        return label or None
    if getattr(label, "ndim", None) == 0:
        label = label.item()
    if not isinstance(label, int | float) or not label >= 0 or label % 1:
        return None
    return str(class_names[int(label)] if class_names else int(label))


def _class_names(labels: np.ndarray | None, classes: np.ndarray | None, num_images: int) -> list[str | None]:
    """Each image's class name, or None for no label."""
    if labels is None:
        return [None] * num_images
    if labels.shape not in ((num_images,), (num_images, 1)):
        raise DataError(f"there are {num_images} images, but labels of shape {list(labels.shape)}")
    labels = labels.reshape(num_images)
    if labels.dtype.kind in "OUS":  # Objects come from a list or pandas, where a missing label may be of any type.
        labels = labels.astype(str) if labels.dtype.kind == "S" else labels
        return [class_name(label, None) for label in labels.tolist()]
    if labels.dtype.kind == "f":
        labels = np.where(np.isnan(labels), -1, labels)
    if labels.dtype.kind not in "biuf" or not np.isfinite(labels).all() or (labels != labels.astype(np.int64)).any():
        raise DataError("labels must be whole numbers (-1 for none) or names")
    numbers = labels.astype(np.int64).tolist()
    names = None if classes is None else classes.astype(str).ravel().tolist()
    if names is not None and max(numbers, default=-1) >= len(names):
        raise DataError(f"labels reach {max(numbers)}, but classes has only {len(names)} names")
    return [class_name(number, names) for number in numbers]
