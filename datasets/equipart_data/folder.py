"""Image files as people keep them: in a folder of any shape, or named in a list."""

from collections.abc import Sequence
from pathlib import Path

from equipart_data.cache import ImageCache
from equipart_data.decoding import MAX_PIXELS, Decoder
from equipart_data.errors import DataError
from equipart_data.images import FileImages, printable
from equipart_data.path_list import Rows, read_path_list
from equipart_data.scan import IMAGE_SUFFIXES, UNSUPPORTED_SUFFIXES, Progress, scan
from equipart_data.source import Source, source_from_names, split_name

_UNLABELLED_FOLDERS = ("unlabeled", "unlabelled")
_SPLIT_LIKE = ("train", "test", "val", "unlabel")
# Folders are classes if this share of the images lies exactly one folder down. A stray file does not undo them.
_IN_CLASS_FOLDERS = 0.9


def load_folder(
    root: str | Path,
    *,
    labels: bool | None = None,
    channels: int = 3,
    background: str = "white",
    value_range: Sequence[float] | str | None = None,
    max_pixels: int = MAX_PIXELS,
    cache: str | Path | None = None,
    cache_side: int = 384,
    progress: Progress | None = None,
) -> Source:
    """Finds the images in a folder, in a text or CSV list of paths, or in one image file. None is decoded yet.

    Args:
        labels: whether the top folders are classes. By default they are if the images lie directly in them.
            False also ignores a list's labels.
        channels: 3 for colour, 1 for grey.
        background: the colour behind transparent pixels, by name or as #rrggbb.
        value_range: black and white in images of more than 8 bits, as [0, 4095] for 12-bit data, or "image" for each
            image's own extremes. By default, the whole range of the file's type.
        max_pixels: larger images are refused before they are decoded.
        cache: a folder outside the source, to keep decoded images in. They are then reduced to `cache_side`.
        progress: called now and then with the number of images found so far.
    """
    decoder = Decoder(channels, background, value_range, max_pixels)
    root = Path(root).expanduser()
    cache = None if cache is None else Path(cache).expanduser()
    if cache is not None and cache.resolve().is_relative_to(root.resolve()):
        raise DataError(f"cache {cache} lies inside the source, which is never written to")
    skipped: list[tuple[str, str]] = []
    if root.is_dir():
        names, skipped = scan(root, progress)
        base, rows = root, _interpret(names, labels)
    elif not root.exists():
        raise DataError(f"{root} does not exist")
    elif root.name.lower().endswith(IMAGE_SUFFIXES + UNSUPPORTED_SUFFIXES):
        base, rows = root.parent, {"train": {root.name: None}}
    else:
        base, (rows, skipped) = root.parent, read_path_list(root, progress)

    if not rows.get("train"):
        unusable = f" that can be used ({len(skipped)} cannot; {': '.join(skipped[0])})" if skipped else ""
        raise DataError(f"{root} holds no images{unusable}")
    parts = {}
    for split, classes in rows.items():
        images = FileImages(base, list(classes), decoder=decoder)
        if cache is not None:
            images.cache = ImageCache(cache, cache_side, decoder, f"{base.resolve()} {images.fingerprint()}")
        parts[split] = images, [None] * len(classes) if labels is False else list(classes.values())
    return source_from_names(parts, skipped=skipped)


def _interpret(names: list[str], labels: bool | None) -> Rows:
    """Reads splits and classes from the paths. Every image ends in some split."""
    tops = {name.partition("/")[0] for name in names if "/" in name}
    if not _has_splits(names, tops):
        folders = _class_folders(names, depth=0)
        # Without a train folder, "test" and "val" are not splits, but they are not classes either.
        labelled = labels or (_are_classes(names, folders, depth=0) and not all(map(split_name, tops)))
        return {"train": folders if labelled else dict.fromkeys(names)}

    groups: dict[str, list[str]] = {}
    for name in names:
        top = name.partition("/")[0]
        groups.setdefault(split_name(top) or ("extra" if top.lower() in _UNLABELLED_FOLDERS else "other"), []).append(
            name
        )
    train = _class_folders(groups["train"], depth=1)
    known = set(train.values()) - {None} if labels or _are_classes(groups["train"], train, depth=1) else set()

    rows: Rows = {}
    for split, members in groups.items():
        folders = _class_folders(members, depth=1)
        # A test split whose folders match no class (test/images/) has no labels.
        labelled = split_name(split) is not None and not known.isdisjoint(folders.values())
        rows[split] = folders if labelled else dict.fromkeys(members)
    rows["train"].update(rows.pop("extra", {}))
    return rows


def _has_splits(names: list[str], tops: set[str]) -> bool:
    """Whether a folder called train holds the training images, and not pictures of trains beside those of buses."""
    trains = {top for top in tops if split_name(top) == "train"}
    if not trains or trains == tops or any(top.lower().startswith(_SPLIT_LIKE) for top in tops - trains):
        return bool(trains)
    return any(name.count("/") > 1 for name in names if name.partition("/")[0] in trains)


def _class_folders(names: list[str], depth: int) -> dict[str, str | None]:
    """Each path's folder at `depth`, or None if the file lies above it."""
    pieces = (name.split("/", depth + 1) for name in names)
    folders = (printable(parts[depth]) if len(parts) > depth + 1 else None for parts in pieces)
    return dict(zip(names, folders, strict=True))


def _are_classes(names: list[str], folders: dict[str, str | None], depth: int) -> bool:
    direct = sum(name.count("/") == depth + 1 for name in names)
    return len(set(folders.values()) - {None}) > 1 and direct >= _IN_CLASS_FOLDERS * len(names)
