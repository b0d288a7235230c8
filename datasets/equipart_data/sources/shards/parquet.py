"""Parquet files as Hugging Face's `datasets` writes them. An image's location is (row group, row in the group)."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from equipart_data.loading.blocks import Fetched
from equipart_data.sources.shards.listing import (
    WHOLE_SHARD,
    Listing,
    clean_name,
    describe_damage,
    is_damage,
    make_unique,
)
from equipart_data.sources.shards.storage import Storage, StoredFile
from equipart_data.sources.tables.columns import (
    LABEL_TITLES,
    PATH_TITLES,
    as_cell,
    binary_columns,
    children,
    choose_column,
    features_of,
    find_title,
    image_columns,
    import_parquet,
)
from equipart_data.sources.unpacking import (
    ALWAYS_ALLOWED_BYTES,
    check_parquet_columns,
    describe_growth,
    too_large_parquet,
    unpack_limit,
)

_BATCH_ROWS = 256
_SMALL_FILE_BYTES = 2**24  # Its images can be measured as it is listed. Others are measured as they are read.


def is_plain_table(path: Path) -> bool:
    """Whether a Parquet file is whole and holds no images. It may then list some."""
    parquet = import_parquet()
    try:
        schema = parquet.read_schema(path)
    except (OSError, ValueError):
        return False
    # Bytes under another title may be a hash beside a path.
    has_paths = any("string" in str(field.type) and not field.type.num_fields for field in schema)
    has_lists = any(schema.field(name).type.num_fields for name in binary_columns(schema))
    return not image_columns(schema) and not has_lists and (has_paths or not binary_columns(schema))


def list_parquet(storage: Storage, shard: StoredFile, wanted: str | None) -> Listing:
    """Reads the columns of names, labels and splits, and no image. `wanted` is the column of the images."""
    listing = Listing()
    with storage.open(shard) as stream:
        file = _parquet_file(stream)
        schema = file.schema_arrow
        columns = _candidates(schema, wanted)
        if not columns:
            return Listing(skipped=[(WHOLE_SHARD, _why_no_images(schema))], is_table=not binary_columns(schema))
        image_column = choose_column(storage.location(shard.name), columns, wanted)
        unused = [name for name in columns if name != image_column]
        listing.skipped += [(WHOLE_SHARD, f"column {name} is not used, only {image_column}") for name in unused]
        features = features_of(schema)
        others = [name for name in schema.names if name not in binary_columns(schema)]
        split_column = find_title(others, ["split"])
        label_column = _label_column([name for name in others if name != split_column], features)
        listing.classes, split_names = (
            list(map(str, features.get(column, {}).get("names", []))) for column in (label_column, split_column)
        )
        read = [_path_column(schema, image_column), find_title(others, PATH_TITLES), label_column, split_column]
        measured = [*filter(None, read), *([image_column] if shard.size <= _SMALL_FILE_BYTES else [])]
        check_parquet_columns(stream, shard.size, storage.location(shard.name), measured)

        first_row = 0
        for group in range(file.num_row_groups):
            metadata = file.metadata.row_group(group)
            _check_size(storage, shard, _largest_chunk(file, group, image_column))
            rows = range(first_row, first_row + metadata.num_rows)
            first_row = rows.stop
            try:
                paths, ids, labels, splits = (_cells(file, group, column) for column in read)
                names = [path or id_ or str(row) for path, id_, row in zip(paths, ids, rows, strict=True)]
            except Exception as error:
                if not is_damage(error):
                    raise
                listing.skipped += [(str(row), describe_damage(error)) for row in rows]
                continue
            listing.names += map(clean_name, names)
            listing.locations += [(group, row) for row in range(len(rows))]
            listing.labels += [_class_name(label, listing.classes) for label in labels]
            if split_column:
                listing.splits += [_class_name(split, split_names) for split in splits]
            listing.num_bytes += metadata.total_byte_size
            if rows:
                listing.block_sizes.append(len(rows))
    listing.names = make_unique(listing.names)
    return listing


def read_parquet(
    storage: Storage, shard: StoredFile, locations: Sequence[Sequence[int]], wanted: str | None
) -> list[Fetched]:
    with _open(storage, shard, wanted) as (file, column):
        numbers = {group for group, _ in locations}
        groups = {group: read_row_group(storage, shard, file, group, column) for group in numbers}
    return [groups[group][row] for group, row in locations]


def read_row_group(storage: Storage, shard: StoredFile, file: Any, group: int, column: str) -> list[Fetched]:
    num_rows = file.metadata.row_group(group).num_rows
    # A value that is stored once may be repeated in every row, so its size shows only as the rows are read.
    batch_rows = min(max(ALWAYS_ALLOWED_BYTES // (_largest_chunk(file, group, column) + 1), 1), _BATCH_ROWS)
    files: list[Fetched] = []
    num_bytes = 0
    failure = "the shard is damaged (its row group ends early)"
    try:
        for batch in file.iter_batches(batch_rows, [group], [column], use_threads=False):
            num_bytes += batch.nbytes
            _check_size(storage, shard, num_bytes)
            files += [_image_file(storage, shard, value) for value in batch.column(0).to_pylist()]
    except Exception as error:
        if not is_damage(error):
            raise
        failure = describe_damage(error)
    return files + [failure] * (num_rows - len(files))


def list_named_files(storage: Storage, shard: StoredFile, wanted: str | None) -> dict[int, list[str]]:
    """The paths in each row group that may have rows with only a path."""
    with _open(storage, shard, wanted) as (file, column):
        paths = {}
        for group in range(file.num_row_groups):
            statistics = [chunk.statistics for chunk in _chunks(file, group, f"{column}.bytes")]
            if any(each is None or not each.has_null_count or each.null_count for each in statistics):
                paths[group] = _cells(file, group, _path_column(file.schema_arrow, column))
        return paths


def named_file(storage: Storage, shard: StoredFile, path: str) -> Path:
    return Path(storage.location(shard.name)).parent / path


@contextmanager
def _open(storage: Storage, shard: StoredFile, wanted: str | None) -> Iterator[tuple[Any, str]]:
    """The file, and its column of images."""
    with storage.open(shard) as stream:
        file = _parquet_file(stream)
        yield file, choose_column(shard.name, _candidates(file.schema_arrow, wanted), wanted)


def _parquet_file(stream: Any) -> Any:
    return import_parquet().ParquetFile(stream, pre_buffer=False, page_checksum_verification=True)


def _candidates(schema: Any, wanted: str | None) -> list[str]:
    """The columns of images. Plain bytes under any title count if they are asked for."""
    columns = image_columns(schema)
    if wanted not in columns and wanted in binary_columns(schema) and not schema.field(wanted).type.num_fields:
        columns.append(wanted)
    return columns


def _why_no_images(schema: Any) -> str:
    for name in binary_columns(schema):
        if "list" in str(schema.field(name).type):
            return f"column {name} holds lists; give each image a row of its own, as DataFrame.explode does"
        if not schema.field(name).type.num_fields:
            return f"if column {name} holds the images, add --image-column {name} or data.image_column={name}"
    return f"none of its columns holds images ({', '.join(schema.names[:9])}); name it as the source if it lists them"


def _chunks(file: Any, group: int, column: str) -> list[Any]:
    metadata = file.metadata.row_group(group)
    chunks = map(metadata.column, range(metadata.num_columns))
    return [chunk for chunk in chunks if f"{chunk.path_in_schema}.".startswith(f"{column}.")]


def _largest_chunk(file: Any, group: int, column: str) -> int:
    return max((int(chunk.total_uncompressed_size) for chunk in _chunks(file, group, column)), default=0)


def _check_size(storage: Storage, shard: StoredFile, num_bytes: int) -> None:
    if num_bytes > unpack_limit(shard.size):
        raise too_large_parquet(storage.location(shard.name), describe_growth(shard.size, num_bytes))


def _path_column(schema: Any, image_column: str) -> str | None:
    return f"{image_column}.path" if "path" in children(schema.field(image_column)) else None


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
    file = named_file(storage, shard, path)
    return file if file.is_file() else "the row has only the image's path, and there is no such file"
