"""What a run knows of its training images, so that it never resumes on other ones unnoticed.

Of files, it keeps all names, the sizes of a large sample, and the checksums of as many as are quick to read. Of other
images, it keeps their fingerprint and the checksums of a few, and of shards also an outline.
"""

import json
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from equipart.common.console import ProgressDisplay
from equipart.common.ownership import checksum, replacing
from equipart.common.tensor_file import load_tensors, save_tensors
from equipart.errors import InputError
from equipart_data import ArrayImages, DataError, FileImages, Images
from equipart_data.sources.shards.lost_shards import lost_shards
from equipart_data.sources.shards.shard_images import Outline, ShardImages

RECORD_FILE = "image_record.safetensors"
_UNKNOWN = -1
_MAX_SIZES = 100_000
_MAX_CHECKSUMS = 10_000
_MAX_CHECKSUM_BYTES = 2**28
_MAX_DECODED = 64
_THREADS = 16  # A network file system answers slowly, but many requests at once.
_CHUNK = 256


@dataclass(frozen=True, eq=False)
class ImageRecord:
    count: int
    fingerprint: str
    ids: list[str] | None  # None unless the images are plain files
    sample: np.ndarray  # [S]: indices of images
    sizes: np.ndarray  # [S] in bytes, or -1
    checksums: np.ndarray  # [S], or -1
    outline: Outline | None = None  # of shards

    @classmethod
    def of(cls, images: Images) -> "ImageRecord":
        are_files = type(images) is FileImages
        limit = _MAX_SIZES if are_files else _MAX_DECODED
        if isinstance(images, ArrayImages):  # Their fingerprint covers the pixels.
            limit = 0
        sample = np.array(images.sample_indices(limit), np.int64)
        sizes = np.full(len(sample), _UNKNOWN)
        checksums = np.full(len(sample), _UNKNOWN)
        if isinstance(images, FileImages) and are_files:
            sizes = _measure_files(_file_size, images, sample)
            is_affordable = sizes.cumsum()[:_MAX_CHECKSUMS] <= _MAX_CHECKSUM_BYTES
            count = int(is_affordable.sum())
            checksums[:count] = _measure_files(_file_checksum, images, sample[:count])
        else:
            # A `read` of the user's own may be random.
            first = _pixel_checksums(images, sample)
            checksums = np.where(first == _pixel_checksums(images, sample), first, _UNKNOWN)
        ids = list(images.ids) if are_files else None
        outline = images.outline() if isinstance(images, ShardImages) else None
        return cls(len(images), images.fingerprint(), ids, sample, sizes, checksums, outline)

    @classmethod
    def load(cls, run_dir: Path) -> "ImageRecord":
        tensors, header = load_tensors(run_dir / RECORD_FILE, "image record")
        arrays = {name: tensor.numpy() for name, tensor in tensors.items()}
        ids = _unpack(arrays.pop("ids"))
        outline = Outline(**_unpack(arrays.pop("outline"))) if "outline" in arrays else None
        return cls(header["count"], header["fingerprint"], ids, **arrays, outline=outline)

    def save(self, run_dir: Path) -> None:
        tensors = {name: torch.from_numpy(getattr(self, name)) for name in ("sample", "sizes", "checksums")}
        tensors["ids"] = _pack(self.ids)
        if self.outline is not None:
            tensors["outline"] = _pack(vars(self.outline))
        with replacing(run_dir / RECORD_FILE) as partial:
            save_tensors(partial, "image record", tensors, {"count": self.count, "fingerprint": self.fingerprint})

    def missing_ids(self, images: Images) -> list[str]:
        """The recorded files that `images` lack. Raises if they are not the recorded set, or what is left of it."""
        if self.ids is None or type(images) is not FileImages:
            check_fingerprint(self.count, self.fingerprint, images)
            return []
        known = set(self.ids)
        if added := [name for name in images.ids if name not in known]:
            raise InputError(f"{len(added):,} files are new, such as {added[0]}. Move them away, or use a new run_dir")
        present = set(images.ids)
        missing = [name for name in self.ids if name not in present]
        if 2 * len(missing) > self.count:
            raise InputError(f"{len(missing):,} of its {self.count:,} files are missing, such as {missing[0]}")
        return missing

    def lost_shards(self, images: ShardImages) -> list[str]:
        """The recorded shards that `images` lack in whole or part. Raises if the others are not what they were."""
        assert self.outline is not None
        try:
            lost = lost_shards(self.outline, images.outline())
        except DataError as error:
            raise InputError(f"{error}, or use a new run_dir") from None
        num_images = sum(self.outline.shards[name][0] for name in lost)
        if 2 * num_images > self.count:
            raise InputError(
                f"{num_images:,} of its {self.count:,} images are in lost or damaged shards, such as {lost[0]}"
            )
        return lost

    def check_pixels(self, images: Images, exempt: Sequence[str] = ()) -> None:
        """Raise if one of `images`, which have the recorded ids, can be read and is not what it was."""
        has_checksum = self.checksums != _UNKNOWN
        sizes = self.sizes
        checksums = self.checksums.copy()
        if self.ids is not None and isinstance(images, FileImages):
            sizes = _measure_files(_file_size, images, self.sample)
            checksums[has_checksum] = _measure_files(_file_checksum, images, self.sample[has_checksum])
            was_there = self.sizes > 0
        else:
            checksums[has_checksum] = _pixel_checksums(images, self.sample[has_checksum])
            was_there = has_checksum
        differs = (sizes != self.sizes) | (checksums != self.checksums)
        for index in np.sort(self.sample[differs & was_there]).tolist():
            name = images.ids[index]
            if name not in exempt and _pixel_checksum(images, index) != _UNKNOWN:
                without = "remove it to go on without it, " if self.ids is not None else ""
                raise InputError(f"{name} has changed. Restore it, {without}or use a new run_dir")


def sample_checksums(images: Images) -> np.ndarray:
    """The checksums [S] of a fixed sample's pixels."""
    return _pixel_checksums(images, np.array(images.sample_indices(_MAX_DECODED), np.int64))


def check_fingerprint(count: int, fingerprint: str, images: Images) -> None:
    now = images.fingerprint()
    if (count, fingerprint) != (len(images), now):
        raise InputError(
            f"{count} with fingerprint {fingerprint}, and now there are {len(images)} with fingerprint {now}. "
            "Use a new run_dir"
        )


def _pack(content: Any) -> torch.Tensor:
    return torch.frombuffer(bytearray(zlib.compress(json.dumps(content).encode())), dtype=torch.uint8)


def _unpack(packed: np.ndarray) -> Any:
    return json.loads(zlib.decompress(packed.tobytes()))


def _measure_files(measure: Callable[[Path], int], images: FileImages, indices: np.ndarray) -> np.ndarray:
    """A number [N] for the file of each of `indices` [N], or -1 if it cannot be opened."""

    def measure_one(index: int) -> int:
        try:
            return measure(images.path(index))
        except OSError:
            return _UNKNOWN

    chunks = [indices[start : start + _CHUNK].tolist() for start in range(0, len(indices), _CHUNK)]
    values: list[int] = []
    with ThreadPoolExecutor(_THREADS) as pool, ProgressDisplay("checking file", len(indices), delay=1) as progress:
        for part in pool.map(lambda chunk: [measure_one(index) for index in chunk], chunks):
            values += part
            progress.update(len(values))
    return np.array(values, np.int64)


def _file_size(path: Path) -> int:
    return path.stat().st_size


def _file_checksum(path: Path) -> int:
    return int(checksum(path), 16) if path.is_file() else _UNKNOWN


def _pixel_checksums(images: Images, indices: np.ndarray) -> np.ndarray:
    """[N], for `indices` [N]."""
    return np.array([_pixel_checksum(images, index) for index in indices.tolist()], np.int64)


def _pixel_checksum(images: Images, index: int) -> int:
    try:
        return zlib.crc32(images.read_reduced(index, None).tobytes())
    except Exception:  # As in the loader, any failure means an unreadable image.
        return _UNKNOWN
