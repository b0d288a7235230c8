"""Images in NumPy's .npz and .npy files."""

import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from equipart_data.errors import DataError
from equipart_data.loading.decoding import Bands, Decoder
from equipart_data.loading.images import ArrayImages, DecodedArray, Images
from equipart_data.loading.levels import ValueRange
from equipart_data.sources.reading import prepare_reading
from equipart_data.sources.source import Source, build_source, split_name

IMAGE_KEYS = ("images", "x", "data", "arr_0")
_LABEL_KEYS = ("labels", "y", "targets", "arr_1")


def load_arrays(root: str | Path, *, bands: Bands = None, value_range: ValueRange = "source") -> Source:
    """Reads images from NumPy files.

    An .npz holds `images`, and optionally `labels` and `classes`. An .npy holds only images, and is memory-mapped.

    Args:
        root: one .npz or .npy file, or a folder with train.npz and optionally test.npz and val.npz.
        bands: the numbers of the bands to read, from 0. By default, all.
        value_range: as in `load_folder`, for values outside 0..255. With `bands`, it serves any type but uint8.

    Returns:
        A source whose splits hold `ArrayImages`, unless bands are picked or a range is applied as they are read.
    """
    root = Path(root).expanduser()
    if not root.exists():
        raise DataError(f"{root} does not exist")
    files = array_files(root) if root.is_dir() else {"train": root}
    if "train" not in files:
        raise DataError(f"{root} holds no train.npz")
    files = {"train": files["train"], **files}  # The train split comes first, and sets the class order.
    contents = {split: _read_arrays(path) for split, path in files.items()}
    return array_source(contents, files, bands=bands, value_range=value_range)


def array_source(
    contents: Mapping[str, dict[str, np.ndarray]],
    origins: Mapping[str, object],
    *,
    bands: Bands = None,
    value_range: ValueRange = "source",
) -> Source:
    """A source from each split's arrays, named as in an .npz. `origins` names the splits in messages."""
    values = {}
    for split, arrays in contents.items():
        values[split] = _channels_last(next(arrays[key] for key in IMAGE_KEYS if key in arrays))
    # A result that stored a range without bands was made from files, and read arrays without that range.
    has_range = isinstance(value_range, Mapping) or (bands is not None and value_range not in (None, "source"))
    is_deep = any(_is_deep(each, has_range) for each in values.values())
    decoder = None
    if is_deep or bands is not None:
        decoder = Decoder(value_range=value_range, bands="all" if bands is None else bands)

    splits: dict[str, tuple[Images, Sequence[str | None]]] = {}
    class_order: list[str] = []
    shared_classes = next((arrays["classes"] for arrays in contents.values() if "classes" in arrays), None)
    for split, arrays in contents.items():
        classes = arrays.get("classes", shared_classes)
        try:
            pixels = values[split] if is_deep else _to_uint8(values[split])
            images = DecodedArray(pixels, decoder, name=split) if decoder else ArrayImages(pixels, name=split)
            splits[split] = (images, _class_names(arrays, classes, len(images)))
        except DataError as error:
            raise DataError(f"{origins[split]}: {error}") from None
        if classes is not None:
            class_order += classes.astype(str).ravel().tolist()
    band_counts = sorted({np.atleast_3d(each[0]).shape[2] for each in values.values() if len(each)})
    if len(band_counts) > 1:
        counts = " and ".join(map(str, band_counts))
        raise DataError(f"{origins['train']} and the other splits differ in their number of bands: {counts}")
    source = build_source(splits, class_order=class_order)
    return prepare_reading(source, location="", cache=None, cache_side=0) if decoder else source


def array_files(folder: Path) -> dict[str, Path]:
    """The folder's train.npz, test.npy and so on, by split."""
    files = {}
    for path in sorted(folder.glob("*.[nN][pP][yzYZ]")):
        split = split_name(path.stem)
        if split and path.is_file():
            files[split] = path
    return files


def _read_arrays(path: Path) -> dict[str, np.ndarray]:
    try:
        content = np.load(path, mmap_mode="r")
        if isinstance(content, np.ndarray):
            return {"images": content}
        with content:
            known_keys = (*IMAGE_KEYS, *_LABEL_KEYS, "classes")
            arrays = {key.lower(): content[key] for key in content if key.lower() in known_keys}
            found = ", ".join(content) or "nothing"
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        cause = "it is not a NumPy file, or holds Python objects" if "pickle" in str(error) else error
        raise DataError(f"{path} cannot be read: {cause}") from None
    if arrays.keys().isdisjoint(IMAGE_KEYS):
        raise DataError(f"{path} has no array named images; it holds {found}")
    return arrays


def to_uint8_pixels(values: np.ndarray) -> np.ndarray:
    """uint8 `[N, H, W]` or `[N, H, W, C]`. Also accepts `[N, C, H, W]`, and other types in 0..1 or 0..255."""
    if _is_deep(values, has_range=False):
        raise DataError(f"images must lie in 0..255, or in 0..1, not in {values.min():g}..{values.max():g}")
    return _to_uint8(_channels_last(values))


def _channels_last(values: np.ndarray) -> np.ndarray:
    """The images as `[N, H, W]` or `[N, H, W, C]`, also if they are stored as `[N, C, H, W]`."""
    if values.ndim != 4 or values.shape[3] in (1, 3):
        return values
    _, first, middle, last = values.shape
    # Images are mostly square, or else larger than their number of bands.
    is_channels_first = first in (1, 3) or (first != middle and (middle == last or first < last))
    return values.transpose(0, 2, 3, 1) if is_channels_first else values


def _is_deep(values: np.ndarray, has_range: bool) -> bool:
    """Whether the images need black and white levels, as they are neither in 0..1 nor in 0..255."""
    if values.dtype == np.uint8 or values.dtype.kind not in "iuf" or not values.size:
        return False
    return has_range or not 0 <= values.min() <= values.max() <= 255


def _to_uint8(values: np.ndarray) -> np.ndarray:
    """From any type in 0..1 or 0..255."""
    if values.dtype == np.uint8 or values.dtype.kind not in "biuf" or not values.size:
        return values  # ArrayImages reports what is wrong.
    scale = np.float32(255 if values.max() <= 1 else 1)
    return np.rint(values * scale).astype(np.uint8)


def _class_names(arrays: dict[str, np.ndarray], classes: np.ndarray | None, num_images: int) -> list[str | None]:
    """Each image's class name, or None for no label."""
    labels = next((arrays[key] for key in _LABEL_KEYS if key in arrays), None)
    if labels is None:
        return [None] * num_images
    if labels.shape not in ((num_images,), (num_images, 1)):
        raise DataError(f"there are {num_images} images, but labels of shape {list(labels.shape)}")
    labels = labels.reshape(num_images)
    if labels.dtype.kind in "US":
        return [name or None for name in labels.astype(str).tolist()]
    if not np.isfinite(labels).all() or (labels != labels.astype(np.int64)).any():
        raise DataError("labels must be whole numbers (-1 for none) or names")
    indices = labels.astype(np.int64).tolist()
    if classes is None:
        return [str(index) if index >= 0 else None for index in indices]
    names = classes.astype(str).ravel().tolist()
    if max(indices, default=-1) >= len(names):
        raise DataError(f"labels reach {max(indices)}, but classes has only {len(names)} names")
    return [names[index] if index >= 0 else None for index in indices]
