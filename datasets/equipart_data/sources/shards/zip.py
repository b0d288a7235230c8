"""Zip files. An image's location is (offset, length, size, CRC): where its record is, and what it must unpack to.

Reading needs no `ZipFile`, which would hold the whole directory in every worker.
"""

import bz2
import lzma
import struct
import zipfile
import zlib
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import pairwise
from typing import IO

from equipart_data.loading.blocks import Fetched
from equipart_data.sources.shards.listing import Listing, Members, describe_damage, is_damage
from equipart_data.sources.shards.storage import Storage, StoredFile

_LOCAL_HEADER = struct.Struct("<4s4xH16xHH")  # signature, method, and the lengths of the name and the extra field
_SIGNATURE = b"PK\3\4"
_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)
_ENCRYPTED_FLAG = 0x1
_UTF8_FLAG = 0x800
_SLACK_BYTES = 2**17  # for a header and the start of a stream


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
                members.add(name, entry.file_size, stop - start, location, partial(_read_start, file, entry, stop))
    return members.finish(by_name=True)


def read_zip(storage: Storage, shard: StoredFile, locations: Sequence[Sequence[int]]) -> list[Fetched]:
    records = storage.read_ranges(shard.name, [location[:2] for location in locations])
    return [_unpack_and_check(record, size, crc) for record, (_, _, size, crc) in zip(records, locations, strict=True)]


def _name(entry: zipfile.ZipInfo) -> str:
    """macOS and Linux write UTF-8 names without the flag that says so."""
    if not entry.flag_bits & _UTF8_FLAG:
        with suppress(UnicodeError):
            return entry.filename.encode("cp437").decode()
    return entry.filename


def _read_start(file: IO[bytes], entry: zipfile.ZipInfo, stop: int, limit: int) -> bytes:
    """Empty for a damaged file, which is then neither an image nor a label."""
    length = stop - entry.header_offset
    file.seek(entry.header_offset)
    if limit >= entry.file_size:
        content = _unpack_and_check(file.read(length), entry.file_size, entry.CRC)
        return content if isinstance(content, bytes) else b""
    is_in_blocks = entry.compress_type == zipfile.ZIP_BZIP2
    record = file.read(length if is_in_blocks else min(length, limit + _SLACK_BYTES))
    try:
        return _unpack(record, limit)
    except Exception as error:
        if not is_damage(error):
            raise
        return b""


def _unpack_and_check(record: bytes, size: int, crc: int) -> Fetched:
    try:
        content = _unpack(record, size)
        if zlib.crc32(content) != crc:
            raise zipfile.BadZipFile("bad CRC")
    except Exception as error:  # Each compression method has its own exceptions.
        return describe_damage(error)
    return content


def _unpack(record: bytes, limit: int) -> bytes:
    """The first `limit` bytes. zipfile unpacks bzip2 and LZMA without a bound, whatever is asked of it."""
    signature, method, name_length, extra_length = _LOCAL_HEADER.unpack_from(record)
    if signature != _SIGNATURE:
        raise zipfile.BadZipFile("no header for this file")
    packed = record[_LOCAL_HEADER.size + name_length + extra_length :]
    if method == zipfile.ZIP_STORED or not limit:
        return packed[:limit]
    if method == zipfile.ZIP_DEFLATED:
        return zlib.decompressobj(-zlib.MAX_WBITS).decompress(packed, limit)
    if method == zipfile.ZIP_BZIP2:
        return bz2.BZ2Decompressor().decompress(packed, limit)
    # An .lzma file has the same five bytes of properties, and then a size, which may be unknown.
    return lzma.LZMADecompressor(lzma.FORMAT_ALONE).decompress(packed[4:9] + b"\xff" * 8 + packed[9:], limit)
