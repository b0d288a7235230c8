"""The images of a stored run: checking them, and keeping the places of files that are gone."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from equipart.common.console import warn
from equipart.common.ownership import was_written
from equipart.distributed import on_rank0
from equipart.errors import InputError
from equipart.training.image_record import RECORD_FILE, ImageRecord, check_fingerprint
from equipart_data import DataError, FileImages, Images, Source, Split
from equipart_data.identity import sample_checksums
from equipart_data.sources.shards.lost_shards import ShardsWithGaps
from equipart_data.sources.shards.shard_images import ShardImages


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
