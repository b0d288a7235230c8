"""What a table's columns mean: the known titles, and which column holds the images."""

import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from equipart_data.errors import MissingExtraError, RefusalError, import_extra

# Titles are in lower case, without spaces or punctuation, and in order of preference.
PATH_TITLES = (
    *("path", "paths", "filepath", "filepaths", "imagepath", "imagepaths", "imgpath", "file", "files"),
    *("filename", "filenames", "fname", "image", "images", "imagename", "img", "name", "names"),
    *("imageid", "imgid", "id", "ids"),
)
LABEL_TITLES = (
    *("label", "labels", "class", "classname", "category", "target"),
    *("cls", "labelname", "classid", "categoryid", "finelabel", "species", "breed", "diagnosis"),
)
VECTOR_TITLES = (
    *("embeddings", "embedding", "imageembeddings", "imageembedding", "emb", "embs", "embed", "embeds"),
    *("features", "feature", "feats", "feat", "vectors", "vector", "vec", "dim", "z"),
)
TOTAL = re.compile(r"(?:(?:sub|grand )?total|sum):?", re.IGNORECASE)  # the whole first cell of a spreadsheet's sums

_IMAGE_TITLES = ("image", "img", "imagebytes", "imagepath", "imgpath", "imagename", "imagefile", "imagefilename")
_BYTES_TITLES = ("jpg", "jpeg", "png", "webp", "bytes", "content", "data", "photo", "picture", *_IMAGE_TITLES)
_BINARY_TYPES = ("binary", "large_binary", "binary_view")


def normalise_title(title: str) -> str:
    return re.sub(r"[\W_]", "", title.lower())


def find_title(titles: Iterable[str], wanted: Sequence[str]) -> str | None:
    """The one of `titles` that comes first in `wanted`, however it is spelt."""
    spellings: dict[str, str] = {}
    for title in titles:
        spellings.setdefault(normalise_title(title), title)
    return next((spellings[key] for key in wanted if key in spellings), None)


def find_column(header: list[str], wanted: Sequence[str]) -> int | None:
    """The number of the column that `find_title` finds."""
    title = find_title(header, wanted)
    return None if title is None else header.index(title)


def as_cell(value: Any) -> str:
    """A JSON or Parquet value as a spreadsheet would hold it. Empty unless it is a single value."""
    if isinstance(value, list) and len(value) == 1:
        return as_cell(value[0])
    if isinstance(value, str | int | float):
        return str(value).strip()
    return ""


def choose_column(name: str, titles: Sequence[str], wanted: str | None, usual: Sequence[str] = ()) -> str:
    """Of the `titles` of columns with images, the `wanted` one, the only one, or the only one titled as images are.

    The others may be masks or depth maps, and their order says nothing. `usual` has more titles to accept if none is
    like `image`. `name` is the file's, for messages.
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


def import_parquet() -> Any:
    return import_extra("pyarrow.parquet", needed_for="Parquet", packages="pyarrow")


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
    """The names of a nested column's fields."""
    return [field.type.field(number).name for number in range(field.type.num_fields)]


def features_of(schema: Any) -> dict[Any, dict[str, Any]]:
    """What Hugging Face's `datasets` has stored about each column."""
    try:
        features = json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"]
        return {name: feature for name, feature in features.items() if isinstance(feature, dict)}
    except (KeyError, TypeError, ValueError, AttributeError):
        return {}
