"""What a run knows of its training images, so that it never resumes on other ones unnoticed.

It keeps their fingerprint and the manifest of a sample; of files also all names, and of shards an outline.
"""

import hashlib
import json
import zlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from equipart.common.console import ProgressDisplay, warn
from equipart.distributed import on_rank0
from equipart.errors import InputError
from equipart.storage.ownership import replacing, was_written
from equipart.storage.tensor_file import load_tensors, save_tensors
from equipart_data import DataError, FileImages, Images, Source, Split
from equipart_data.loading.old_identity import Manifest, sample_checksums
from equipart_data.sources.shards.images import Outline, ShardImages, ShardsWithGaps, lost_shards

RECORD_FILE = "image_record.safetensors"


@dataclass(frozen=True, eq=False)
class ImageRecord:
    count: int
    fingerprint: str
    ids: list[str] | None  # None unless the images are plain files
    manifest: Manifest
    outline: Outline | None = None  # of shards

    @classmethod
    def of(cls, images: Images) -> "ImageRecord":
        with ProgressDisplay("checking image", delay=1) as progress:
            manifest = Manifest.of_sample(images, progress.update)
        ids = list(images.ids) if type(images) is FileImages else None
        outline = images.outline() if isinstance(images, ShardImages) else None
        return cls(len(images), images.fingerprint(), ids, manifest, outline)

    @classmethod
    def load(cls, run_dir: Path) -> "ImageRecord":
        tensors, header = load_tensors(run_dir / RECORD_FILE, "image record")
        arrays = {name: tensor.numpy() for name, tensor in tensors.items()}
        ids = _unpack(arrays.pop("ids"))
        outline = Outline(**_unpack(arrays.pop("outline"))) if "outline" in arrays else None
        return cls(header["count"], header["fingerprint"], ids, Manifest(**arrays), outline)

    def save(self, run_dir: Path) -> None:
        tensors = {name: torch.from_numpy(array) for name, array in vars(self.manifest).items()}
        tensors["ids"] = _pack(self.ids)
        if self.outline is not None:
            tensors["outline"] = _pack(vars(self.outline))
        with replacing(run_dir / RECORD_FILE) as partial:
            save_tensors(partial, "image record", tensors, {"count": self.count, "fingerprint": self.fingerprint})

    def missing_ids(self, images: Images, *, allow_new: bool = False) -> list[str]:
        """The recorded files that `images` lack. Raises if they are not the recorded set, or what is left of it."""
        if self.ids is None or type(images) is not FileImages:
            check_fingerprint(self.count, self.fingerprint, images)
            return []
        known = set(self.ids)
        added = [name for name in images.ids if name not in known]
        if added and not allow_new:
            raise InputError(f"{len(added):,} files are new, such as {added[0]}. Move them away, or use a new run_dir")
        present = set(images.ids)
        missing = [name for name in self.ids if name not in present]
        if 2 * len(missing) > self.count:
            raise InputError(f"{len(missing):,} of its {self.count:,} files are missing, such as {missing[0]}")
        if added:
            warn(f"{len(added):,} files are new, such as {added[0]}, and not in the results; `predict` assigns them")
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
        with ProgressDisplay("checking image", delay=1) as progress:
            changed = self.manifest.changed(images, progress.update)
        for index in changed:
            if images.ids[index] not in exempt and _is_readable(images, index):
                without = "remove it to go on without it, " if self.ids is not None else ""
                raise InputError(f"{images.ids[index]} has changed. Restore it, {without}or use a new run_dir")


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


def _is_readable(images: Images, index: int) -> bool:
    with suppress(Exception):  # As in the loader, any failure means an unreadable image.
        images.read_reduced(index, None)
        return True
    return False


# The images of a stored run: checking them, and keeping the places of files that are gone.


class FilesWithGaps(FileImages):
    """The files `present`, at the indices that they have among `ids`. Batches and views follow from the indices."""

    def __init__(self, present: FileImages, ids: Sequence[str]) -> None:
        paths = {name: str(present.path(index)) for index, name in enumerate(present.ids)}
        super().__init__(present.root, [paths.get(name, name) for name in ids], decoder=present.decoder)
        self.ids = ids
        self.cache = present.cache
        # A file that is away may come back, but one that was struck from a list must stay out.
        self._unlisted = {index for index, name in enumerate(ids) if name not in paths and self.path(index).exists()}

    def read_reduced(self, index: int, max_side: int | None) -> np.ndarray:
        """Decodes file `index` to uint8 `[H, W, C]`, or raises a `DataError`."""
        if index in self._unlisted:
            raise DataError("no longer in the source")
        return super().read_reduced(index, max_side)


def resumed_source(
    run_dir: Path, summary: dict[str, Any], source: Source, *, allow_new: bool = False
) -> tuple[Source, bool]:
    """`source` as the run knew it, and whether its record is whole. Refuses other images. Collective."""
    images = source.splits["train"].images
    record = on_rank0(lambda: _load_record(run_dir))
    try:
        if record is None:
            on_rank0(lambda: _check_without_record(run_dir, summary, images))
            return source, False
        missing = []
        if record.outline is not None and isinstance(images, ShardImages):
            if lost := record.lost_shards(images):
                warn(f"{len(lost):,} of the run's shards are lost or damaged, such as {lost[0]}; they are skipped")
                source = _with_lost_shards(source, ShardsWithGaps(images, record.outline))
        else:
            missing = on_rank0(lambda: record.missing_ids(images, allow_new=allow_new))
        if record.ids is not None and type(images) is FileImages and record.ids != images.ids:
            source = _with_gaps(source, images, record.ids)
        # A file that the run could not read may have been mended.
        unreadable = summary.get("unreadable", {}).get("ids", [])
        on_rank0(lambda: record.check_pixels(source.splits["train"].images, exempt=unreadable))
    except InputError as error:
        raise InputError(f"{run_dir} was trained on other images: {error}") from error
    if missing:
        warn(f"{len(missing):,} of the run's {record.count:,} files are gone, such as {missing[0]}; they are skipped")
    return source, True


def scored_fingerprint(source: Source) -> str:
    """Of what a run's results depend on besides its training images: the labels, and the other splits."""
    digest = hashlib.sha256()
    for name, split in source.splits.items():
        digest.update(name.encode() + (b"" if split.labels is None else split.labels.tobytes()))
        if name != "train":
            digest.update(split.images.fingerprint().encode() + sample_checksums(split.images).tobytes())
    return digest.hexdigest()[:16]


def _load_record(run_dir: Path) -> ImageRecord | None:
    try:
        return ImageRecord.load(run_dir)
    except InputError as error:
        if was_written(run_dir / RECORD_FILE):
            warn(f"{error}, so the images are checked by their fingerprint alone")
        return None


def _check_without_record(run_dir: Path, summary: dict[str, Any], images: Images) -> None:
    if data := summary.get("data"):
        check_fingerprint(data["images"], data["fingerprint"], images)
    else:
        warn(f"{run_dir} has no record of its images, so they cannot be checked")


def _with_lost_shards(source: Source, images: ShardsWithGaps) -> Source:
    labels = source.splits["train"].labels
    if labels is not None:
        present = images.present_indices(np.arange(len(images)))
        labels = np.where(present < 0, -1, labels[present])
    return replace(source, splits=source.splits | {"train": Split(images, labels)})


def _with_gaps(source: Source, present: FileImages, ids: list[str]) -> Source:
    labels = source.splits["train"].labels
    if labels is not None:
        by_id = dict(zip(present.ids, labels.tolist(), strict=True))
        labels = np.array([by_id.get(name, -1) for name in ids])
    known = set(ids)
    skipped = [(name, reason) for name, reason in source.skipped if name not in known]  # The gaps are listed anyway.
    splits = source.splits | {"train": Split(FilesWithGaps(present, ids), labels)}
    return replace(source, splits=splits, skipped=skipped)
