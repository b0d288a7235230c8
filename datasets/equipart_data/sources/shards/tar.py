"""Tar files: WebDataset's shards, or an archive of a folder. An image's location is (offset, length)."""

import posixpath
import tarfile
from collections.abc import Iterator, Sequence
from functools import partial
from typing import IO, Any

from equipart_data.errors import RefusalError
from equipart_data.loading.blocks import Fetched
from equipart_data.sources.shards.listing import Listing, Members, clean_name, describe_damage, is_damage
from equipart_data.sources.shards.storage import Storage, StoredFile
from equipart_data.sources.unpacking import describe_growth, unpack_limit

_READ_AHEAD_BYTES = 2**23
_MAX_UNPACKED_BYTES = 2**31  # A compressed archive is held in memory while it is in use.
_MAX_HEADER_BYTES = 2**20
_END_MARKER_BYTES = 2 * tarfile.BLOCKSIZE


def list_tar(storage: Storage, shard: StoredFile, members: Members) -> Listing:
    """A shard keeps its order. An archive with entries for folders is sorted, as the folder would be."""
    has_folders = False
    places: dict[str, tuple[int, int]] = {}
    links = []
    with storage.open(shard, read_ahead=_READ_AHEAD_BYTES) as file, _open(storage, shard, file) as archive:
        content = _content(archive)
        is_compressed = content is not file
        for entry in _entries(archive, None if is_compressed else shard.size, members):
            has_folders |= entry.isdir()
            if entry.islnk() or entry.issym():
                links.append(entry)
            elif entry.issparse():
                members.skip(entry.name, "stored as a sparse file")
            elif entry.isfile():
                places[entry.name] = (entry.offset_data, entry.size)
                _add(members, entry.name, places[entry.name], shard, content)

        if links:
            places = {clean_name(name): place for name, place in places.items()}
        for link in links:
            folder = posixpath.dirname(link.name) if link.issym() else ""
            if place := places.get(clean_name(posixpath.join(folder, link.linkname))):
                _add(members, link.name, place, shard, content)
            else:
                members.skip(link.name, "a link to a file that is not in the shard")

    listing = members.finish(by_name=has_folders, may_have_fields=True)
    if is_compressed and listing.names:
        listing.block_sizes = [len(listing.names)]
    return listing


def read_compressed_tar(storage: Storage, shard: StoredFile, locations: Sequence[Sequence[int]]) -> list[Fetched]:
    files: dict[int, Fetched] = {}  # by offset
    failure = ""
    with storage.open(shard, read_ahead=_READ_AHEAD_BYTES) as file, _open(storage, shard, file) as archive:
        try:
            for offset, length in sorted(set(map(tuple, locations))):
                files[offset] = _read(_content(archive), offset, length, length)
        except Exception as error:
            if not is_damage(error):
                raise
            failure = describe_damage(error)
    return [files.get(offset, failure) for offset, _ in locations]


def _open(storage: Storage, shard: StoredFile, file: IO[bytes]) -> tarfile.TarFile:
    """With `ignore_zeros`, tarfile looks for the next header after a bad one, where it would stop without a word."""
    limit = min(unpack_limit(shard.size), _MAX_UNPACKED_BYTES)

    def check(archive: tarfile.TarFile, end: int) -> None:
        if archive.fileobj is not file and max(end, shard.size) > limit:
            growth = describe_growth(shard.size, max(end, shard.size))
            raise RefusalError(
                f"{storage.location(shard.name)} {growth}, too much to hold in memory. "
                "Decompress it, as gunzip does: the .tar is then read in place"
            )

    class BoundedEntry(tarfile.TarInfo):
        @classmethod
        def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
            check(archive, archive.offset)  # It is called for each block of zeros too.
            return super().fromtarfile(archive)

        def _proc_member(self, archive: tarfile.TarFile) -> Any:
            """tarfile's hook for subclasses. It would read a long name or an extended header of any size."""
            check(archive, self.offset + self.size)
            if self.type in (b"x", b"X", b"g", b"L", b"K") and self.size > _MAX_HEADER_BYTES:
                raise ValueError(f"a header of {self.size:,} bytes")
            entry = super()._proc_member(archive)  # type: ignore[misc]
            check(archive, archive.offset)
            return entry

    return tarfile.open(fileobj=file, ignore_zeros=True, encoding="utf-8", tarinfo=BoundedEntry)


def _content(archive: tarfile.TarFile) -> IO[bytes]:
    """The archive's bytes, decompressed."""
    return archive.fileobj  # type: ignore[return-value]


def _add(members: Members, name: str, place: tuple[int, int], shard: StoredFile, content: IO[bytes]) -> None:
    try:
        members.add(name, place[1], shard.size, place, partial(_read, content, *place))
    except Exception as error:
        if not is_damage(error):
            raise
        members.skip(name, describe_damage(error))


def _read(content: IO[bytes], offset: int, size: int, limit: int) -> bytes:
    content.seek(offset)
    return content.read(min(size, limit))


def _entries(archive: tarfile.TarFile, size: int | None, members: Members) -> Iterator[tarfile.TarInfo]:
    """The whole entries, with a report of each damaged part. `size` is None for a compressed archive."""
    end = 0  # of the last entry
    while True:
        try:
            entry = archive.next()
        except Exception as error:
            if not is_damage(error):
                raise
            if size is None:
                members.report(f"{describe_damage(error)}; any images after byte {end:,} of its content are lost")
                return
            if archive.offset >= size:
                break
            archive.offset += tarfile.BLOCKSIZE
            continue
        if entry is None:
            break
        archive.members.clear()  # type: ignore[attr-defined]  # It would keep every entry.
        if entry.offset > end and not _is_padding(end, entry.offset):
            members.report(f"the shard is damaged from byte {end:,} to {entry.offset:,}; any images there are lost")
        if size is not None and entry.offset_data + entry.size > size:
            members.skip(entry.name, "the shard ends inside this file")
            break
        end = archive.offset
        yield entry
    if size is not None and not _has_end_marker(_content(archive), end, size):
        members.report(f"the shard is cut short or damaged; any images after byte {end:,} are lost")


def _is_padding(start: int, stop: int) -> bool:
    """Whether this gap is the end of an archive, to which `cat` has joined another."""
    length = stop - start
    fills_record = stop % tarfile.RECORDSIZE == 0 and 0 <= length - _END_MARKER_BYTES < tarfile.RECORDSIZE
    return length == _END_MARKER_BYTES or fills_record


def _has_end_marker(content: IO[bytes], end: int, size: int) -> bool:
    if not tarfile.BLOCKSIZE <= size - end < _END_MARKER_BYTES + tarfile.RECORDSIZE:
        return False
    content.seek(end)
    return not any(content.read(size - end))
