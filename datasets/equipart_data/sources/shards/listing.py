"""What one shard holds, and the rules for the members of an archive."""

import gzip
import json
import posixpath
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

from equipart_data.errors import DataError, describe
from equipart_data.loading.formats.opening import SIGNATURE_BYTES, has_image_signature
from equipart_data.loading.images import printable
from equipart_data.sources.metadata import METADATA_NAMES, metadata_cells, metadata_key
from equipart_data.sources.scan import PROGRESS_INTERVAL, Progress, is_litter, looks_like_image, why_unused
from equipart_data.sources.tables import LABEL_TITLES, as_cell, find_title

WHOLE_SHARD = ""  # in place of a member's name

_LABEL_SUFFIXES = (".cls", ".cls2", ".class", ".label", ".json")  # in order of preference
_FIELD_SUFFIXES = (".img", ".image")  # WebDataset's names for an image of any format
_MAX_LABEL_BYTES = 2**22
_MAX_MEMBER_BYTES = 2**31 - 2**12  # what one read can give


@dataclass
class Listing:
    """The first three lists have one entry per image."""

    names: list[str] = field(default_factory=list)
    locations: list[Sequence[int]] = field(default_factory=list)  # what the shard's format needs to find the image
    labels: list[str] = field(default_factory=list)  # as written, with "" for none
    classes: list[str] = field(default_factory=list)  # if the shard names them
    skipped: list[tuple[str, str]] = field(default_factory=list)  # (member, reason)
    num_bytes: int = 0  # of the images' files
    block_sizes: list[int] = field(default_factory=list)  # if images can be read only in whole blocks, such as these

    def to_bytes(self) -> bytes:
        return gzip.compress(json.dumps(vars(self)).encode(), compresslevel=1)

    @classmethod
    def from_bytes(cls, content: bytes) -> "Listing":
        return cls(**json.loads(gzip.decompress(content)))


def is_damage(error: Exception) -> bool:
    """Whether `error` is about a shard's content, and not about the way to it."""
    if isinstance(error, DataError | MemoryError | FileNotFoundError | PermissionError):
        return False
    return getattr(error, "errno", None) is None


def damaged(error: Exception) -> str:
    return f"the shard is damaged ({describe(error)})"


class Members:
    """Sorts an archive's files into images, labels and others, as a folder's would be."""

    def __init__(self, suffixes: tuple[str, ...] | None, progress: Progress) -> None:
        self._suffixes = suffixes
        self._progress = progress
        self._listing = Listing()
        self._label_files: dict[str, str] = {}
        self._metadata: dict[str, str] = {}

    def add(self, name: str, size: int, location: Sequence[int], read: Callable[[int], bytes]) -> None:
        """`read(n)` gives the file's first n bytes."""
        name = clean_name(name)
        file_name = name.rpartition("/")[2].lower()
        if is_litter(name):
            return
        if file_name in METADATA_NAMES:
            self._add_metadata(name, read(size))
        elif file_name.endswith(_LABEL_SUFFIXES) and size <= _MAX_LABEL_BYTES:
            stem, _, suffix = name.rpartition(".")
            if label := _parse_label_file(suffix.lower(), read(size)):
                self._label_files[f"{stem}.{suffix.lower()}"] = label
        elif looks_like_image(file_name, self._suffixes, lambda: has_image_signature(read(SIGNATURE_BYTES))):
            is_field = file_name.endswith(_FIELD_SUFFIXES) and self._suffixes is None
            reason = None if is_field else why_unused(file_name, self._suffixes)
            if size > _MAX_MEMBER_BYTES:
                reason = reason or "larger than 2 GiB"
            if reason:
                self._listing.skipped.append((name, reason))
            else:
                self._add_image(name, size, location)

    def skip(self, name: str, reason: str) -> None:
        """Lists a file that cannot be read, if its name is an image's."""
        name = clean_name(name)
        if not is_litter(name) and looks_like_image(name.lower(), self._suffixes, lambda: False):
            self._listing.skipped.append((name, reason))

    def report(self, reason: str) -> None:
        self._listing.skipped.append((WHOLE_SHARD, reason))

    def finish(self, *, by_name: bool) -> Listing:
        listing = self._listing
        if by_name:
            order = sorted(range(len(listing.names)), key=listing.names.__getitem__)
            listing.names = [listing.names[index] for index in order]
            listing.locations = [listing.locations[index] for index in order]
        listing.labels = [""] * len(listing.names)
        if self._label_files or self._metadata:
            listing.labels = list(map(self._label_of, listing.names))
        listing.names = unique_names(listing.names)
        return listing

    def _add_image(self, name: str, size: int, location: Sequence[int]) -> None:
        self._listing.names.append(name)
        self._listing.locations.append(location)
        self._listing.num_bytes += size
        if len(self._listing.names) % PROGRESS_INTERVAL == 0:
            self._progress(len(self._listing.names))

    def _add_metadata(self, name: str, content: bytes) -> None:
        try:
            self._metadata |= metadata_cells(content, name)
        except DataError as error:
            self._listing.skipped.append((name, f"its labels are left out: {error}"))

    def _label_of(self, name: str) -> str:
        """In WebDataset, the files of one sample share their name up to its first dot."""
        folder, slash, file_name = name.rpartition("/")
        for key in (name, name.rpartition(".")[0], folder + slash + file_name.partition(".")[0]):
            for suffix in _LABEL_SUFFIXES:
                if label := self._label_files.get(key + suffix):
                    return label
        return self._metadata.get(metadata_key(name), "")


def clean_name(name: str) -> str:
    """Without `./`, a leading slash, backslashes or bytes that are not UTF-8."""
    return printable(posixpath.normpath(name.replace("\\", "/").replace("\0", "")).lstrip("/"))


def unique_names(names: list[str]) -> list[str]:
    """A name that is repeated gets its position: `a.jpg`, `a.jpg#7`."""
    seen: set[str] = set()
    unique = []
    for position, name in enumerate(names):
        while name in seen:
            name = f"{name}#{position}"
        seen.add(name)
        unique.append(name)
    return unique


def _parse_label_file(suffix: str, content: bytes) -> str:
    if suffix != "json":
        return content.decode("utf-8-sig", errors="replace").strip()
    try:
        value = json.loads(content)
    except (ValueError, RecursionError):  # The image is of use without its label.
        return ""
    if isinstance(value, dict):
        value = value.get(_label_key(tuple(value)))
    return as_cell(value)


@lru_cache(maxsize=64)
def _label_key(keys: tuple[str, ...]) -> str | None:
    return find_title(keys, LABEL_TITLES)
