"""How far a compressed file may grow in memory, so that a small one cannot exhaust it."""

import importlib
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from equipart_data.errors import DataError, RefusalError
from equipart_data.sources.tables.columns import import_parquet

ALWAYS_ALLOWED_BYTES = 2**28
_MAX_RATIO = 20  # Images' files hardly shrink, and raw pixels or numbers to about a fifth.
_ALWAYS_ALLOWED_ROWS = 2**20


def unpack_limit(packed_bytes: int) -> int:
    """The most bytes that a file of this size may unpack to."""
    return max(ALWAYS_ALLOWED_BYTES, _MAX_RATIO * packed_bytes)


def describe_growth(packed_bytes: int, unpacked_bytes: int) -> str:
    return f"unpacks from {packed_bytes / 2**20:,.1f} MiB to {unpacked_bytes / 2**20:,.0f} MiB or more"


def check_zipped_arrays(path: Path) -> None:
    """Refuses an .npz or .pt file that is too large once it is unpacked. Damage is left to whoever reads it."""
    try:
        with zipfile.ZipFile(path) as archive:
            entries = archive.infolist()
    except (OSError, ValueError, zipfile.BadZipFile):
        return
    packed = path.stat().st_size
    unpacked = sum(entry.file_size for entry in entries)
    remedy = "If that is meant, save it without compression, as np.save and torch.save do"
    if unpacked > unpack_limit(packed):
        raise RefusalError(f"{path} {describe_growth(packed, unpacked)}, too much to hold in memory. {remedy}")
    # zipfile unpacks the other methods without a bound, whatever size is declared.
    if any(entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for entry in entries):
        raise DataError(f"{path} is compressed in a way that NumPy and torch do not write. {remedy}")


def check_parquet_columns(file: Any, size: int, name: str, columns: Sequence[str]) -> None:
    """Refuses the open Parquet `file` of `size` bytes if `columns` are too large to hold at once."""
    parquet = import_parquet()
    metadata = parquet.read_metadata(file)
    if metadata.num_rows > max(_ALWAYS_ALLOWED_ROWS, size):
        raise too_large_parquet(name, f"unpacks from {size:,} bytes to {metadata.num_rows:,} rows")
    leaves = [metadata.schema.column(number).path for number in range(metadata.num_columns)]
    unpacked = 0
    at_most: dict[str, int] = {}  # for texts that are stored once and may be repeated in every row
    for number, leaf in enumerate(leaves):
        if any(f"{leaf}.".startswith(f"{column}.") for column in columns):
            for group in range(metadata.num_row_groups):
                chunk = metadata.row_group(group).column(number)
                unpacked += max(chunk.total_uncompressed_size, 4 * chunk.num_values)
                if chunk.physical_type == "BYTE_ARRAY" and chunk.has_dictionary_page:
                    at_most[leaf] = at_most.get(leaf, 0) + chunk.total_uncompressed_size * chunk.num_values
    limit = unpack_limit(size)
    if unpacked <= limit < unpacked + sum(at_most.values()):
        reader = parquet.ParquetFile(file, metadata=metadata, read_dictionary=list(at_most))
        unpacked = max(unpacked, sum(_text_bytes(reader, leaf) for leaf in at_most))
    if unpacked > limit:
        raise too_large_parquet(name, describe_growth(size, unpacked))


def too_large_parquet(name: str, how: str) -> RefusalError:
    return RefusalError(
        f"{name} {how}, too much to hold in memory. "
        "If that is meant, write it with compression='none', use_dictionary=False"
    )


def _text_bytes(reader: Any, leaf: str) -> int:
    """The length of a column's texts with their repeats, which `reader` does not spell out."""
    pa, pc = map(importlib.import_module, ["pyarrow", "pyarrow.compute"])
    total = 0
    for group in range(reader.num_row_groups):
        try:
            column = reader.read_row_group(group, [leaf], use_threads=False).column(0)
        except (OSError, ValueError):  # Whoever reads it reports the damage.
            continue
        for texts in column.chunks:
            while texts.type.num_fields:
                texts = texts.field(0) if pa.types.is_struct(texts.type) else texts.flatten()
            if pa.types.is_dictionary(texts.type):
                total += pc.sum(pc.binary_length(texts.dictionary).take(texts.indices)).as_py() or 0
    return total
