"""What one shard holds, and the rules for the members of an archive."""

import gzip
import json
import posixpath
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

from equipart_data.decoding.formats import SIGNATURE_BYTES, has_image_signature
from equipart_data.errors import DataError, describe
from equipart_data.ids import printable
from equipart_data.sources.folder import (
    in_hidden_folder,
    is_litter,
    looks_like_image,
    why_unused,
)
from equipart_data.sources.tables.columns import LABEL_TITLES, as_cell, choose_column, find_title
from equipart_data.sources.tables.metadata import METADATA_NAMES, NO_CELLS, Cells, metadata_key, read_metadata_cells
from equipart_data.sources.unpacking import describe_growth, unpack_limit

WHOLE_SHARD = ""  # in place of a member's name

_LABEL_SUFFIXES = (".cls", ".cls2", ".class", ".label", ".json")  # in order of preference
_FIELD_SUFFIXES = (".img", ".image")  # WebDataset's names for an image of any format
_MAX_LABEL_BYTES = 2**22  # of a file that may hold one
_MAX_LABEL_LENGTH = 2**10
_MAX_METADATA_RATIO = 50  # Its rows take ten times their bytes in memory.
_MAX_FIELDS = 16  # of images in one sample
_MAX_MEMBER_BYTES = 2**31 - 2**12  # what one read can give


@dataclass(frozen=True)
class Wanted:
    """Which of a shard's files or columns the user has asked for."""

    suffixes: tuple[str, ...] | None = None
    image_column: str | None = None


@dataclass
class Listing:
    """The first three lists have one entry per image, and so has `splits` unless it is empty."""

    names: list[str] = field(default_factory=list)
    locations: list[Sequence[int]] = field(default_factory=list)  # what the shard's format needs to find the image
    labels: list[str] = field(default_factory=list)  # as written, with "" for none
    splits: list[str] = field(default_factory=list)  # as written in a column
    classes: list[str] = field(default_factory=list)  # if the shard names them
    skipped: list[tuple[str, str]] = field(default_factory=list)  # (member, reason)
    num_bytes: int = 0  # of the images' files
    block_sizes: list[int] = field(default_factory=list)  # if images can be read only in whole blocks, such as these
    refusal: str = ""  # why the source cannot be used as it was named
    is_table: bool = False  # whole, and without images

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


def describe_damage(error: Exception) -> str:
    return f"the shard is damaged ({describe(error)})"


class Members:
    """Sorts the files of the archive `shard` into images, labels and others, as a folder's would be."""

    def __init__(self, shard: str, wanted: Wanted, count: Callable[[int], None]) -> None:
        self._shard = shard
        self._suffixes = wanted.suffixes
        self._image_field = wanted.image_column
        self._count = count
        self._listing = Listing()
        self._sizes: list[int] = []
        self._label_files: dict[str, Cells] = {}
        self._metadata: dict[str, Cells] = {}
        # In WebDataset, a sample is a run of files whose names are the same up to their first dot.
        self._key: str | None = None
        self._fields: set[str] = set()
        self._sample: dict[str, Cells] = {}  # the label files of the current one
        self._samples: list[dict[str, Cells]] = []  # of each image

    def add(self, name: str, size: int, packed: int, location: Sequence[int], read: Callable[[int], bytes]) -> None:
        """The file's `size` bytes are compressed into `packed`, and `read(n)` gives the first n."""
        name = _member_name(name)
        file_name = name.rpartition("/")[2].lower()
        if is_litter(name):
            return
        key, field_name = _key_and_field(name)
        if key != self._key or field_name in self._fields:
            self._key, self._fields, self._sample = key, set(), {}
        self._fields.add(field_name)

        if file_name in METADATA_NAMES:
            self._add_metadata(name, size, packed, read)
        elif file_name.endswith(_LABEL_SUFFIXES):
            self._add_label(name, size, read)
        elif looks_like_image(file_name, self._suffixes, lambda: has_image_signature(read(SIGNATURE_BYTES))):
            if reason := self._why_unused(name, size, packed):
                self._listing.skipped.append((name, reason))
            else:
                self._add_image(name, size, location)

    def skip(self, name: str, reason: str) -> None:
        """Lists a file that cannot be read, if it may be an image by its name."""
        name = _member_name(name)
        file_name = name.rpartition("/")[2].lower()
        if not is_litter(name) and looks_like_image(file_name, self._suffixes, lambda: "." not in file_name):
            self._listing.skipped.append((name, reason))

    def report(self, reason: str) -> None:
        self._listing.skipped.append((WHOLE_SHARD, reason))

    def finish(self, *, by_name: bool, may_have_fields: bool = False) -> Listing:
        """`by_name` sorts the images as a folder's would be. A tar file `may_have_fields`, as a WebDataset."""
        listing = self._listing
        names = listing.names
        has_fields = self._image_field is not None or (may_have_fields and self._has_several_fields())
        order = self._chosen_field() if has_fields and names else range(len(names))
        if by_name:
            order = sorted(order, key=names.__getitem__)
        if not names and not listing.skipped:
            self.report("it holds no image files")
        if self._label_files or self._metadata:
            counts = Counter(names)
            stems = {name.rpartition(".")[0] for name in names}
            cells = [self._cells_of(index, counts[names[index]] > 1, stems) for index in order]
            listing.labels = [each.label for each in cells]
            if any(each.split for each in cells):
                listing.splits = [each.split for each in cells]
        else:
            listing.labels = [""] * len(order)
        listing.names = make_unique([names[index] for index in order])
        listing.locations = [listing.locations[index] for index in order]
        listing.num_bytes = sum(self._sizes[index] for index in order)
        return listing

    def _why_unused(self, name: str, size: int, packed: int) -> str | None:
        file_name = name.rpartition("/")[2].lower()
        if in_hidden_folder(name):
            return "in a hidden folder"
        if size > _MAX_MEMBER_BYTES:
            return "larger than 2 GiB"
        if size > unpack_limit(packed):
            return f"it {describe_growth(packed, size)}, too much to hold in memory; unpack the archive to read it"
        is_field = file_name.endswith(_FIELD_SUFFIXES) and self._suffixes is None
        return None if is_field else why_unused(file_name, self._suffixes)

    def _add_image(self, name: str, size: int, location: Sequence[int]) -> None:
        self._listing.names.append(name)
        self._listing.locations.append(location)
        self._sizes.append(size)
        self._samples.append(self._sample)
        self._count(len(self._sizes))

    def _add_label(self, name: str, size: int, read: Callable[[int], bytes]) -> None:
        stem, _, suffix = name.rpartition(".")
        suffix = suffix.lower()
        if size > (_MAX_LABEL_BYTES if suffix == "json" else _MAX_LABEL_LENGTH):
            if suffix != "json":  # A large one describes a whole set.
                self._listing.skipped.append((name, f"{size:,} bytes are too many for a label"))
            return
        cells = _parse_label_file(suffix, read(size))
        if any(cells) and max(map(len, cells)) <= _MAX_LABEL_LENGTH:
            self._label_files[f"{stem}.{suffix}"] = self._sample[f"{stem}.{suffix}"] = cells

    def _add_metadata(self, name: str, size: int, packed: int, read: Callable[[int], bytes]) -> None:
        try:
            if size > max(_MAX_LABEL_BYTES, _MAX_METADATA_RATIO * packed):
                raise DataError(f"it {describe_growth(packed, size)}; unpack the archive to read it")
            self._metadata |= read_metadata_cells(read(size), name)
        except DataError as error:
            self._listing.skipped.append((name, f"its labels are left out: {error}"))

    def _has_several_fields(self) -> bool:
        """Whether most samples have several images, such as a picture and its mask."""
        fields = {_key_and_field(name)[1] for name in self._listing.names}
        # Files that merely begin alike, as cat.1.jpg and cat.2.jpg, are no fields.
        if self._suffixes is not None or not 1 < len(fields) <= _MAX_FIELDS or any(map(_is_numbered, fields)):
            return False
        sizes = Counter(map(id, self._samples)).values()
        return 2 * sum(size > 1 for size in sizes) > len(sizes)

    def _chosen_field(self) -> Sequence[int]:
        """The numbers of the images in the field to use. The others are listed."""
        names = self._listing.names
        fields = [_key_and_field(name)[1] for name in names]
        if self._image_field not in fields:
            fields = [name.rpartition(".")[0] or name for name in fields]  # mask.png is known as mask
        chosen = choose_column(self._shard, sorted(set(fields)), self._image_field)
        served = {id(sample) for sample, name in zip(self._samples, fields, strict=True) if name == chosen}
        unused = set()
        for name, field_name, sample in zip(names, fields, self._samples, strict=True):
            if id(sample) not in served:
                self._listing.skipped.append((name, f"its sample has no field {chosen}"))
            elif field_name != chosen:
                unused.add(field_name)
        for field_name in sorted(unused):
            self.report(f"field {field_name} is not used, only {chosen}")
        return [index for index, name in enumerate(fields) if name == chosen]

    def _cells_of(self, index: int, is_repeated: bool, image_stems: set[str]) -> Cells:
        """From the label files of an image's sample, those with its name elsewhere, or the metadata."""
        name = self._listing.names[index]
        sample = self._samples[index]
        stems = (name, name.rpartition(".")[0], _key_and_field(name)[0])
        found = [
            files[stem + suffix]
            for files in ([sample] if is_repeated else [sample, self._label_files])
            for stem in stems
            for suffix in _LABEL_SUFFIXES
            if stem + suffix in files
        ]
        if not found and len(sample) <= _MAX_FIELDS:
            found = _labelling_fields(
                {file: each for file, each in sample.items() if file.rpartition(".")[0] not in image_stems}
            )
        found.append(self._metadata.get(metadata_key(name), NO_CELLS))
        return Cells(*(next(filter(None, column), "") for column in zip(*found, strict=True)))


def clean_name(name: str) -> str:
    """Without `./`, a leading slash, backslashes or bytes that are not UTF-8."""
    return printable(posixpath.normpath(name.replace("\\", "/").replace("\0", "")).lstrip("/"))


def _member_name(name: str) -> str:
    """Also without a leading `../`, as tar and unzip would unpack it."""
    return re.sub(r"^(\.\./)+", "", clean_name(name))


def _key_and_field(name: str) -> tuple[str, str]:
    folder, slash, file_name = name.rpartition("/")
    key, _, field_name = file_name.partition(".")
    return folder + slash + key, field_name.lower()


def _labelling_fields(sample: dict[str, Cells]) -> list[Cells]:
    """A field may have any name before its type, as output.cls. Of several, it is the one named as labels are."""
    found = []
    for suffix in _LABEL_SUFFIXES:
        fields = {
            _key_and_field(file)[1].removesuffix(suffix): cells
            for file, cells in sample.items()
            if file.endswith(suffix)
        }
        if title := find_title(fields, (*LABEL_TITLES, "output")):
            found.append(fields[title])
        elif len(fields) == 1:
            found += fields.values()
    return found


def _is_numbered(field_name: str) -> bool:
    return field_name.partition(".")[0].isdecimal()


def make_unique(names: list[str]) -> list[str]:
    """A name that is repeated gets its position: `a.jpg`, `a.jpg#7`."""
    seen: set[str] = set()
    unique = []
    for position, name in enumerate(names):
        while name in seen:
            name = f"{name}#{position}"
        seen.add(name)
        unique.append(name)
    return unique


def _parse_label_file(suffix: str, content: bytes) -> Cells:
    if suffix != "json":
        return Cells(content.decode("utf-8-sig", errors="replace").strip())
    try:
        value = json.loads(content)
    except (ValueError, RecursionError):  # The image is of use without its label.
        return NO_CELLS
    if isinstance(value, dict):
        return Cells(as_cell(value.get(_label_key(tuple(value)))), as_cell(value.get("split")))
    return Cells(as_cell(value))


@lru_cache(maxsize=64)
def _label_key(keys: tuple[str, ...]) -> str | None:
    return find_title(keys, LABEL_TITLES)
