"""Zip files. An image's location is (offset, length, size, CRC): where its record is, and what it must unpack to.

Reading needs no `ZipFile`, which would hold the whole directory in every worker.
"""

import io
import struct
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import pairwise

from equipart_data.loading.image_blocks import Fetched
from equipart_data.sources.shards.listing import Listing, Members, damaged, is_damage
from equipart_data.sources.shards.storage import Storage, StoredFile

_LOCAL_HEADER = struct.Struct("<4s4xH16xHH")  # signature, method, and the lengths of the name and the extra field
_SIGNATURE = b"PK\3\4"
_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)
_ENCRYPTED_FLAG = 0x1
_UTF8_FLAG = 0x800


def list_zip(storage: Storage, shard: StoredFile, members: Members) -> Listing:
    with storage.open(shard, read_ahead=2**20) as file, zipfile.ZipFile(file) as archive:
        entries = sorted(archive.infolist(), key=lambda entry: entry.header_offset)
        bounds = pairwise([*(entry.header_offset for entry in entries), archive.start_dir])
        for entry, (start, stop) in zip(entries, bounds, strict=True):
            name = _name(entry)
            if name.endswith(("/", "\\")):
                continue
            if entry.flag_bits & _ENCRYPTED_FLAG:
                members.skip(name, "encrypted")
            elif entry.compress_type not in _METHODS:
                members.skip(name, f"Python cannot unpack its compression method ({entry.compress_type})")
            elif not 0 <= start < stop <= shard.size:
                members.skip(name, "the shard is damaged (its directory points outside it)")
            else:
                location = (start, stop - start, entry.file_size, entry.CRC)
                members.add(name, entry.file_size, location, partial(_read_start, archive, entry))
    return members.finish(by_name=True)


def read_zip(storage: Storage, shard: StoredFile, locations: Sequence[Sequence[int]]) -> list[Fetched]:
    records = storage.read_ranges(shard.name, [location[:2] for location in locations])
    return [_unpack(record, size, crc) for record, (_, _, size, crc) in zip(records, locations, strict=True)]


def _name(entry: zipfile.ZipInfo) -> str:
    """macOS and Linux write UTF-8 names without the flag that says so."""
    if not entry.flag_bits & _UTF8_FLAG:
        with suppress(UnicodeError):
            return entry.filename.encode("cp437").decode()
    return entry.filename


def _read_start(archive: zipfile.ZipFile, entry: zipfile.ZipInfo, limit: int) -> bytes:
    """Empty for a damaged file, which is then neither an image nor a label."""
    try:
        with archive.open(entry) as member:
            return member.read(limit)
    except Exception as error:
        if not is_damage(error):
            raise
        return b""


def _unpack(record: bytes, size: int, crc: int) -> Fetched:
    try:
        signature, method, name_length, extra_length = _LOCAL_HEADER.unpack_from(record)
        if signature != _SIGNATURE:
            raise zipfile.BadZipFile("no header for this file")
        packed = record[_LOCAL_HEADER.size + name_length + extra_length :]
        entry = zipfile.ZipInfo("image")
        entry.compress_type = method
        entry.compress_size = len(packed)
        entry.file_size = size
        entry.CRC = crc
        return zipfile.ZipExtFile(io.BytesIO(packed), "r", entry).read(size + 1)
    except Exception as error:  # Each compression method has its own exceptions.
        return damaged(error)
