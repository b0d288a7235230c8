"""Which of a table's columns, or of a sample's fields, holds the images."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from equipart_data.errors import MissingExtraError, RefusalError
from equipart_data.sources.tables.read import import_parquet, normalise_title

_IMAGE_TITLES = ("image", "img", "imagebytes", "imagepath", "imgpath", "imagename", "imagefile", "imagefilename")
_BYTES_TITLES = ("jpg", "jpeg", "png", "webp", "bytes", "content", "data", "photo", "picture", *_IMAGE_TITLES)
_BINARY_TYPES = ("binary", "large_binary", "binary_view")


def choose_column(name: str, titles: Sequence[str], wanted: str | None, usual: Sequence[str] = ()) -> str:
    """The one of `titles` that is `wanted`, the only one, or the only one titled `image` or as is `usual`.

    The others may be masks or depth maps, and their order says nothing. `name` is the file's, for messages.
    """
    if wanted is not None:
        if wanted not in titles:
            raise RefusalError(f"{name} has no images in {wanted}; --image-column may be {' or '.join(titles)}")
        return wanted
    for known in (_IMAGE_TITLES, usual):
        likely = [title for title in titles if len(titles) == 1 or normalise_title(title) in known]
        if len(likely) == 1:
            return likely[0]
    raise RefusalError(
        f"{name} has images in {' and in '.join(titles[:9])}; "
        "say which to use with --image-column NAME or data.image_column=NAME"
    )


def image_columns(schema: Any) -> list[str]:
    """The columns of a Parquet file that hold one image's file in each row."""
    features = features_of(schema)
    columns = []
    for field in schema:
        if features.get(field.name, {}).get("_type", "Image") not in ("Image", "Value"):  # Audio has bytes too.
            continue
        is_binary = str(field.type) in _BINARY_TYPES
        if "bytes" in children(field) or (is_binary and normalise_title(field.name) in _BYTES_TITLES):
            columns.append(field.name)
    return columns


def binary_columns(schema: Any) -> list[str]:
    """The columns that hold bytes in any form."""
    return [field.name for field in schema if "binary" in str(field.type)]


def holds_image_column(path: Path) -> bool:
    """Whether a Parquet file holds images, or may do so."""
    try:
        return bool(binary_columns(import_parquet().read_schema(path)))
    except (OSError, ValueError, MissingExtraError):
        return path.name != "metadata.parquet"


def children(field: Any) -> list[str]:
    return [field.type.field(number).name for number in range(field.type.num_fields)]


def features_of(schema: Any) -> dict[Any, dict[str, Any]]:
    """What `datasets` has stored about each column."""
    try:
        features = json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"]
        return {name: feature for name, feature in features.items() if isinstance(feature, dict)}
    except (KeyError, TypeError, ValueError, AttributeError):
        return {}
