"""Opens whatever a user names: a folder of any layout, a list of paths, shards, arrays or one image."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from equipart_data.decoding.decoder import MAX_PIXELS, Bands, Decoder
from equipart_data.decoding.levels import ValueRange
from equipart_data.errors import DataError
from equipart_data.images import DecodedImages, FileImages
from equipart_data.sources import standard
from equipart_data.sources.arrays import holds_arrays, load_arrays
from equipart_data.sources.embeddings import find_pictures, read_embeddings
from equipart_data.sources.folder import has_image_suffix, holds_image, parse_suffixes, scan
from equipart_data.sources.idx import find_idx_files, load_idx
from equipart_data.sources.layout import infer_layout
from equipart_data.sources.locations import is_pattern, is_url, locate
from equipart_data.sources.reading import prepare_reading
from equipart_data.sources.shards.find import find_shards
from equipart_data.sources.shards.formats import is_parquet, is_shard
from equipart_data.sources.shards.listing import Wanted
from equipart_data.sources.shards.parquet import is_plain_table
from equipart_data.sources.shards.source import load_shards, load_shards_in_folder
from equipart_data.sources.source import FoundFiles, Source, Split, build_source, no_images
from equipart_data.sources.subset import STANDARD_SET, Origin, SubsetTable, read_subset
from equipart_data.sources.tables.metadata import with_metadata
from equipart_data.sources.tables.path_list import read_path_list


def open_source(path: str | Path, **options: Any) -> Source:
    """Opens a source of any kind.

    Args:
        path: anything that `load_folder` takes, an .npz or .npy file, or a folder with train.npz or IDX files.
        **options: passed to `load_folder`. Arrays take only `bands` and `value_range`, and IDX files none.

    Returns:
        The source's splits and classes.
    """
    if is_url(path):
        return load_folder(path, **options)
    path = Path(path).expanduser()
    if holds_arrays(path):
        return load_arrays(path, **{key: options[key] for key in ("bands", "value_range") if key in options})
    if path.is_dir() and "train" in find_idx_files(path):
        return load_idx(path)
    return load_folder(path, **options)


def open_origin(origin: Origin, **options: Any) -> Source:
    """Opens the source that a subset is drawn from, with the other `options` of `open_source`."""
    if match := STANDARD_SET.fullmatch(origin.subset_of):
        load: Callable[..., Source] = getattr(standard, f"load_{match[1]}")
        return load() if match[1] == "digits" else load(match[2])
    column = options.pop("image_column", None) or origin.image_column or None
    options["suffixes"] = options.get("suffixes") or origin.suffixes.split() or None
    return open_source(origin.subset_of, **options, image_root=origin.root or None, image_column=column)


def load_folder(
    root: str | Path,
    *,
    image_root: str | Path | None = None,
    image_column: str | None = None,
    labels: bool | None = None,
    channels: int = 3,
    background: str = "auto",
    value_range: ValueRange = "source",
    bands: Bands = None,
    suffixes: Sequence[str] | None = None,
    max_pixels: int = MAX_PIXELS,
    cache: str | Path | None = None,
    cache_side: int = 384,
    fresh: bool = False,
) -> Source:
    """Finds image files and their labels, and looks at a sample of the training images.

    Args:
        root: a folder, one image file, or a table of paths or ids; or zip, tar or Parquet shards: one, a folder, a
            pattern such as `train-{000..099}.tar`, or a URL such as `s3://bucket/folder`; or a subset of any source
            from `equipart select`.
        image_root: the folder in which to look for a table's files. By default, the table's own. For a subset,
            the place to which its images have moved.
        image_column: of several columns or WebDataset fields of images, the one to use. By default, `image`.
        labels: whether the top folders are classes. By default they are if the images lie directly in them.
            True also takes a table's only other column as its labels, and False ignores all labels.
        channels: 3 for colour, 1 for grey.
        background: the colour behind transparent pixels, by name or as #rrggbb. "auto" is white, or grey behind a
            white figure.
        value_range: the black and white levels of images with more than 8 bits. "source" measures one range per band
            on the sample, and a mapping gives ranges that were measured before. A pair such as [0, 4095] serves all
            bands, "image" takes each image's minimum and maximum, and None the full range of the file's type.
        bands: "all", or the numbers of the bands to read, from 0. They replace `channels`, and none counts as alpha.
        suffixes: in a folder, use only files with these suffixes, such as [".tif"]. Other images are skipped.
        max_pixels: larger images are refused before they are decoded.
        cache: a folder outside the source in which to keep decoded images.
        cache_side: with a cache, images are downscaled so that their longer side is at most this.
        fresh: list the shards again, whatever index is stored.

    Returns:
        A source whose splits hold `FileImages`, unless they are in shards or in an object store.
    """
    decoder = Decoder(channels, background, value_range, max_pixels, bands)
    location = locate(root)
    cache = _check_cache_folder(cache, Path(location))
    is_local = isinstance(location, Path) and (location.exists() or not is_pattern(str(location)))
    path = Path(location)
    is_table = is_local and path.exists() and not path.is_dir() and _is_table(path)
    if image_root is not None and not is_table:
        raise DataError(f"--root or data.image_root is for a table of images, and {location} is not one")

    image_column = None if image_column is None else str(image_column)  # YAML reads a title such as 0 as a number.
    if is_table and (subset := read_subset(path)):
        subset = replace(subset, origin=subset.origin.moved_to(image_root))
        _check_cache_folder(cache, Path(subset.origin.subset_of))
        taken = _open_subset(subset, decoder, image_column=image_column, labels=labels, suffixes=suffixes, fresh=fresh)
        if cache is not None and isinstance(images := taken.splits["train"].images, DecodedImages):
            images.set_cache(cache, cache_side, subset.origin.subset_of)
        return taken
    wanted = Wanted(parse_suffixes(suffixes), image_column)
    read_shards = partial(load_shards, decoder=decoder, labels=labels, wanted=wanted, fresh=fresh)
    if not is_local or (is_shard(path.name) and path.is_file() and not is_table):
        shards = find_shards(location)
        return prepare_reading(read_shards(shards), shards.location, cache, cache_side)
    if path.is_dir():
        names, skipped = scan(path, suffixes)
        # A run that has stored its suffixes goes on with the files that it had.
        if not (names and suffixes) and (source := load_shards_in_folder(path, names, skipped, read_shards)):
            return prepare_reading(source, str(path.resolve()), cache, cache_side)
        found = with_metadata(FoundFiles(path, infer_layout(names, labels), skipped))
    elif is_table:
        folder = Path(locate(image_root)) if image_root else None
        found = read_path_list(path, folder, image_column, labels)
    elif path.exists():
        found = FoundFiles(path.parent, {"train": {path.name: None}}, [])
    else:
        raise DataError(f"{path} does not exist")
    if not found.labels.get("train"):
        raise no_images(path, found.skipped)
    return prepare_reading(_file_source(found, decoder, labels), str(found.folder.resolve()), cache, cache_side)


def _open_subset(subset: SubsetTable, decoder: Decoder, **options: Any) -> Source:
    origin = subset.origin
    whole = Path(origin.subset_of)
    remedy = "if the images have moved, say where with --root or data.image_root"
    is_gone = whole.is_absolute() and not whole.exists() and not is_pattern(origin.subset_of)
    if not origin.subset_of or is_gone or read_embeddings(whole) is not None:  # Only the ids can lead to images.
        if not origin.root:
            reason = f"does not exist; {remedy}" if is_gone else "names no image files"
            raise DataError(f"{subset.path} is a subset of {origin.subset_of or 'data in memory'}, which {reason}")
        if (pictures := find_pictures(subset.path, subset.ids, Path(origin.root), decoder)) is None:
            raise DataError(f"none of the files in {subset.path} is in {origin.root}; {remedy}")
        lost = f"{whole} is gone, and any labels with it; if it has moved, edit subset_of in {subset.path}"
        return Source({"train": Split(pictures)}, notes=[lost] * is_gone)
    if read_subset(whole):
        raise DataError(f"{subset.path} must name a source under subset_of, and {whole} is a subset itself")
    return subset.take(open_origin(origin, **decoder.options(), **options))


def _check_cache_folder(cache: str | Path | None, root: Path) -> Path | None:
    """Checks the folder for the cache of the source at `root`."""
    if cache is None:
        return None
    cache = Path(cache).expanduser()
    if cache.resolve().is_relative_to(root.resolve()):
        raise DataError(f"cache {cache} lies inside the source, which is never written to")
    return cache


def _is_table(path: Path) -> bool:
    if is_shard(path.name):
        return is_parquet(path.name) and is_plain_table(path)
    return not has_image_suffix(path.name) and not holds_image(path)


def _file_source(found: FoundFiles, decoder: Decoder, labels: bool | None) -> Source:
    splits = {}
    for split, class_by_file in found.labels.items():
        class_names = [None if labels is False else name for name in class_by_file.values()]
        splits[split] = (FileImages(found.folder, list(class_by_file), decoder=decoder), class_names)
    return replace(build_source(splits, skipped=found.skipped), notes=found.notes)
