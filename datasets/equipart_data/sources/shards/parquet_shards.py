"""Parquet files as Hugging Face's `datasets` writes them. An image's location is (row group, row in the group)."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from equipart_data.loading.image_blocks import Fetched
from equipart_data.sources.shards.listing import WHOLE_SHARD, Listing, clean_name, damaged, is_damage, unique_names
from equipart_data.sources.shards.storage import Storage, StoredFile
from equipart_data.sources.tables import LABEL_TITLES, PATH_TITLES, as_cell, find_title, import_parquet

_IMAGE_TITLES = ("image", "img", "jpg", "jpeg", "png", "webp", "imagebytes", "bytes", "content", "data")
_BINARY_TYPES = ("binary", "large_binary", "binary_view")
_BATCH_ROWS = 256  # An Arrow array holds at most 2 GiB.


def is_plain_table(path: Path) -> bool:
    """Whether a Parquet file is whole and holds no images. It may then list some."""
    parquet = import_parquet()
    try:
        return not _image_columns(parquet.read_schema(path))
    except (OSError, ValueError):
        return False


def list_parquet(storage: Storage, shard: StoredFile) -> Listing:
    """Reads the columns of names and labels, and no image. Empty for a table without images."""
    listing = Listing()
    with _open(storage, shard) as file:
        schema = file.schema_arrow
        image_columns = _image_columns(schema)
        if not image_columns:
            return listing
        image_column, *unused = image_columns
        listing.skipped += [(WHOLE_SHARD, f"column {name} is not used, only {image_column}") for name in unused]
        features = _features(schema)
        others = [name for name in schema.names if name not in (image_column, *unused)]
        label_column = _label_column(others, features)
        listing.classes = list(map(str, features.get(label_column, {}).get("names", [])))
        name_columns = [_path_column(schema, image_column), find_title(others, PATH_TITLES)]

        first_row = 0
        for group in range(file.num_row_groups):
            metadata = file.metadata.row_group(group)
            rows = range(first_row, first_row + metadata.num_rows)
            first_row = rows.stop
            try:
                paths, ids, labels = (_cells(file, group, column) for column in (*name_columns, label_column))
                names = [path or id_ or str(row) for path, id_, row in zip(paths, ids, rows, strict=True)]
            except Exception as error:
                if not is_damage(error):
                    raise
                listing.skipped += [(str(row), damaged(error)) for row in rows]
                continue
            listing.names += map(clean_name, names)
            listing.locations += [(group, row) for row in range(len(rows))]
            listing.labels += [_class_name(label, listing.classes) for label in labels]
            listing.num_bytes += metadata.total_byte_size
            if rows:
                listing.block_sizes.append(len(rows))
    listing.names = unique_names(listing.names)
    return listing


def read_parquet(storage: Storage, shard: StoredFile, locations: Sequence[Sequence[int]]) -> list[Fetched]:
    with _open(storage, shard) as file:
        groups = {group: read_row_group(storage, shard, file, group) for group in {group for group, _ in locations}}
    return [groups[group][row] for group, row in locations]


def read_row_group(storage: Storage, shard: StoredFile, file: Any, group: int) -> list[Fetched]:
    column = _image_columns(file.schema_arrow)[0]
    num_rows = file.metadata.row_group(group).num_rows
    files: list[Fetched] = []
    failure = "the shard is damaged (its row group ends early)"
    try:
        for batch in file.iter_batches(_BATCH_ROWS, [group], [column], use_threads=False):
            files += [_image_file(storage, shard, value) for value in batch.column(0).to_pylist()]
    except Exception as error:
        if not is_damage(error):
            raise
        failure = damaged(error)
    return files + [failure] * (num_rows - len(files))


@contextmanager
def _open(storage: Storage, shard: StoredFile) -> Iterator[Any]:
    parquet = import_parquet()
    with storage.open(shard) as file:
        yield parquet.ParquetFile(file, pre_buffer=False, page_checksum_verification=True)


def _image_columns(schema: Any) -> list[str]:
    """The columns that hold images' files, the likeliest first."""
    features = _features(schema)
    columns = []
    for field in schema:
        if features.get(field.name, {}).get("_type", "Image") not in ("Image", "Value"):  # Audio has bytes too.
            continue
        has_bytes = "bytes" in _children(field)
        if has_bytes or (str(field.type) in _BINARY_TYPES and find_title([field.name], _IMAGE_TITLES)):
            columns.append(field.name)
    likeliest = find_title(columns, _IMAGE_TITLES)
    return sorted(columns, key=lambda name: name != likeliest)


def _children(field: Any) -> list[str]:
    return [field.type.field(number).name for number in range(field.type.num_fields)]


def _path_column(schema: Any, image_column: str) -> str | None:
    return f"{image_column}.path" if "path" in _children(schema.field(image_column)) else None


def _features(schema: Any) -> dict[Any, dict[str, Any]]:
    """What `datasets` has stored about each column."""
    try:
        features = json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"]
        return {name: feature for name, feature in features.items() if isinstance(feature, dict)}
    except (KeyError, TypeError, ValueError, AttributeError):
        return {}


def _label_column(columns: list[str], features: dict[Any, dict[str, Any]]) -> str | None:
    class_columns = [name for name in columns if features.get(name, {}).get("_type") == "ClassLabel"]
    return find_title(columns, LABEL_TITLES) or next(iter(class_columns), None)


def _cells(file: Any, group: int, column: str | None) -> list[str]:
    num_rows = file.metadata.row_group(group).num_rows
    if column is None:
        return [""] * num_rows
    values = file.read_row_group(group, [column], use_threads=False).flatten().column(0).to_pylist()
    if len(values) != num_rows:
        raise ValueError(f"column {column} ends early")
    return list(map(as_cell, values))


def _class_name(label: str, classes: list[str]) -> str:
    return classes[int(label)] if label.isdecimal() and int(label) < len(classes) else label


def _image_file(storage: Storage, shard: StoredFile, value: Any) -> Fetched:
    """`Dataset.to_parquet` stores only the path of an image that is a file."""
    content = value.get("bytes") if isinstance(value, dict) else value
    if content is not None:
        return bytes(content)
    path = value.get("path") if isinstance(value, dict) else None
    if not path:
        return "the row has no image"
    if storage.is_remote:
        return "the row has only the image's path"
    file = Path(storage.location(shard.name)).parent / path
    return Path(file) if file.is_file() else "the row has only the image's path, and there is no such file"
