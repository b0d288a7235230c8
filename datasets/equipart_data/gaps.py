"""Holds a source to the manifest that a run stored, and keeps the places of files or shards that are lost.

Batches and views follow from an image's index, so the images that are left must keep theirs. Each `DataError` here
ends in a remedy, to which the caller may add its own.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np

from equipart_data.errors import DataError
from equipart_data.identity import Parts
from equipart_data.ids import LazyIds
from equipart_data.images import FetchedImages, FileImages, Images
from equipart_data.loading.blocks import Blocks, Fetched
from equipart_data.manifest import Manifest
from equipart_data.sources.source import Source, Split

_GAP = -1
_LOST_SHARD = "its shard was lost or damaged after the run began"


def align(source: Source, manifest: Manifest, *, allow_new: bool = False) -> tuple[Source, list[str]]:
    """`source` with its training images and labels at their recorded indices, and lines to warn the user with.

    It reads no image. It refuses other ids, and the loss of most images. With `allow_new`, new files are left out.
    """
    images = source.splits["train"].images
    recorded, present = manifest.parts, images.parts()
    if recorded is None or present is None or recorded.kind != present.kind:
        fingerprint = images.fingerprint()
        if (manifest.count, manifest.fingerprint) != (len(images), fingerprint):
            raise DataError(
                f"{manifest.count} with fingerprint {manifest.fingerprint}, and now there are {len(images)} "
                f"with fingerprint {fingerprint}. Restore them"
            )
        return source, []
    if isinstance(images, FileImages):
        return _align_files(source, images, recorded.names, allow_new)
    assert isinstance(images, FetchedImages)
    return _align_shards(source, images, recorded, present, manifest.fingerprint)


def _align_files(source: Source, images: FileImages, ids: list[str], allow_new: bool) -> tuple[Source, list[str]]:
    if ids == images.ids:
        return source, []
    known = set(ids)
    warnings = []
    if added := [name for name in images.ids if name not in known]:
        news = f"{len(added):,} files are new, such as {added[0]}"
        if not allow_new:
            raise DataError(f"{news}. Move them away")
        warnings.append(f"{news}, and not in the results; `predict` assigns them")
    index_of = {name: index for index, name in enumerate(images.ids)}
    if lost := [name for name in ids if name not in index_of]:
        if 2 * len(lost) > len(ids):
            raise DataError(f"{len(lost):,} of its {len(ids):,} files are missing, such as {lost[0]}. Restore them")
        warnings.append(f"{len(lost):,} of the run's {len(ids):,} files are gone, such as {lost[0]}; they are skipped")
    skipped = [(name, reason) for name, reason in source.skipped if name not in known]  # The gaps are listed when read.
    present_indices = np.array([index_of.get(name, _GAP) for name in ids])
    return _with_train(replace(source, skipped=skipped), images.with_ids(ids), present_indices), warnings


def _align_shards(
    source: Source, images: FetchedImages, recorded: Parts, present: Parts, fingerprint: str
) -> tuple[Source, list[str]]:
    if (recorded.counts, recorded.checksums) == (present.counts, present.checksums):  # They may have been renamed.
        return source, []
    before, now = _shard_contents(recorded), _shard_contents(present)
    for name, (count, checksum) in now.items():
        if name not in before:
            raise DataError(f"the shard {name} is new. Move it away")
        if count >= before[name][0] and checksum != before[name][1]:  # One that is cut short holds fewer images.
            raise DataError(f"{name or 'a file in the store'} has changed. Restore it")
    lost = [name for name in before if now.get(name) != before[name]]
    if not lost:
        return source, []
    num_lost, count = sum(before[name][0] for name in lost), sum(recorded.counts)
    if 2 * num_lost > count:
        raise DataError(
            f"{num_lost:,} of its {count:,} images are in lost or damaged shards, such as {lost[0]}. Restore them"
        )
    starts = dict(zip(present.names, _starts(present.counts).tolist(), strict=False)) | dict.fromkeys(lost, _GAP)
    aligned = ImagesWithGaps(images, recorded, np.array([starts[name] for name in recorded.names]), fingerprint)
    has_labels = source.splits["train"].labels is not None
    present_indices = aligned.present_indices(np.arange(count if has_labels else 0))
    warning = f"{len(lost):,} of the run's shards are lost or damaged, such as {lost[0]}; they are skipped"
    return _with_train(source, aligned, present_indices), [warning]


def _shard_contents(parts: Parts) -> dict[str, tuple[int, int]]:
    return dict(zip(parts.names, zip(parts.counts, parts.checksums, strict=True), strict=True))


def _with_train(source: Source, images: Images, present_indices: np.ndarray) -> Source:
    """`source` with these training `images`, whose labels lie at `present_indices` [N] in its own."""
    labels = source.splits["train"].labels
    if labels is not None:
        labels = np.where(present_indices == _GAP, -1, labels[present_indices])
    return replace(source, splits=source.splits | {"train": Split(images, labels)})


def _starts(counts: list[int]) -> np.ndarray:
    return np.cumsum([0, *counts])


class ImagesWithGaps(FetchedImages):
    """The `present` images, at the indices that they had in the `recorded` shards, with a gap for each lost shard.

    `present_starts` [S] is where each recorded shard starts among the present images, or -1.
    """

    def __init__(self, present: FetchedImages, recorded: Parts, present_starts: np.ndarray, fingerprint: str) -> None:
        super().__init__(present.decoder)
        self.cache = present.cache
        self.num_bytes = present.num_bytes
        self.is_remote = present.is_remote
        self.is_packed = present.is_packed
        self.ids = _IdsWithGaps(self, sum(recorded.counts))
        self._present = present
        self._recorded = recorded
        self._starts = _starts(recorded.counts)
        self._present_starts = present_starts
        self._fingerprint = fingerprint

    def present_indices(self, indices: np.ndarray) -> np.ndarray:
        """The index [N] among the present images of each of `indices` [N], or -1."""
        shards = self._starts.searchsorted(indices, side="right") - 1
        starts = self._present_starts[shards]
        return np.where(starts == _GAP, _GAP, starts + indices - self._starts[shards])

    def content(self, index: int) -> bytes | Path | np.ndarray:
        if (present := self._present_index(index)) == _GAP:
            raise DataError(_LOST_SHARD)
        return self._present.content(present)

    def fetch(self, indices: np.ndarray) -> list[Fetched]:
        present = self.present_indices(indices)
        files = iter(self._present.fetch(present[present != _GAP]))
        return [_LOST_SHARD if index == _GAP else next(files) for index in present]

    def stamp(self, index: int) -> str | None:
        present = self._present_index(index)
        return None if present == _GAP else self._present.stamp(present)

    def fingerprint(self) -> str:
        return self._fingerprint

    def blocks(self) -> Blocks:
        return Blocks(_starts(self._recorded.block_sizes), self._present.blocks().window)

    def id_at(self, index: int) -> str:
        """A lost image is known by its shard and its position."""
        if (present := self._present_index(index)) != _GAP:
            return self._present.ids[present]
        shard = self._starts.searchsorted(index, side="right") - 1
        return f"{self._recorded.names[shard]}/#{index - self._starts[shard]}"

    def _present_index(self, index: int) -> int:
        return int(self.present_indices(np.array([index]))[0])


class _IdsWithGaps(LazyIds):
    def __init__(self, images: ImagesWithGaps, count: int) -> None:
        self._images = images
        self._count = count

    def __len__(self) -> int:
        return self._count

    def _at(self, index: int) -> str:
        return self._images.id_at(index)
