"""`train.cache_images`: a small network would otherwise spend most of its time decoding large photographs."""

import copy
from dataclasses import replace
from pathlib import Path

from equipart.common.ownership import RECORDS_FOLDER
from equipart_data import Source
from equipart_data.loading.cache import ImageCache
from equipart_data.loading.images import DecodedImages

_SIDE_IN_VIEWS = 4  # enough for a small crop
_MAX_BYTES = 2**32


def with_run_cache(source: Source, run_dir: Path, view_size: int) -> Source:
    """`source` with a cache of its training images in `run_dir`, unless it has one, needs none, or is too large."""
    train = source.splits["train"]
    if not isinstance(train.images, DecodedImages) or train.images.cache or train.images.size:
        return source
    images = copy.copy(train.images)
    side = _SIDE_IN_VIEWS * view_size
    if len(images) * side**2 * images.channels > _MAX_BYTES:
        return source
    images.cache = ImageCache(run_dir / RECORDS_FOLDER, side, images.channels, str(images.decoder))
    return replace(source, splits=source.splits | {"train": replace(train, images=images)})


def delete_run_cache(run_dir: Path) -> None:
    for path in run_dir.glob(f"{RECORDS_FOLDER}/images-*.bin"):
        path.unlink()
