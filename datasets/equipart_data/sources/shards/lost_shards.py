"""Keeps the places of lost or damaged shards, so that a run goes on with the batches that it would have had."""

from pathlib import Path

import numpy as np

from equipart_data.errors import DataError
from equipart_data.loading.fetching import FetchedImages
from equipart_data.loading.ids import LazyIds
from equipart_data.loading.image_blocks import Blocks, Fetched
from equipart_data.sources.shards.shard_images import Outline, ShardImages

_GAP = -1
_REASON = "its shard was lost or damaged after the run began"


def lost_shards(earlier: Outline, now: Outline) -> list[str]:
    """The shards that have lost some or all of their images. Raises if one has gained images, or has other ones."""
    if list(earlier.shards.values()) == list(now.shards.values()):  # A single shard may be renamed.
        return []
    for name, (count, checksum) in now.shards.items():
        if name not in earlier.shards:
            raise DataError(f"the shard {name} is new. Move it away")
        earlier_count, earlier_checksum = earlier.shards[name]
        if count >= earlier_count and checksum != earlier_checksum:
            raise DataError(f"{name or 'a file in the store'} has changed. Restore it")
    return [name for name, content in earlier.shards.items() if now.shards.get(name) != content]


class ShardsWithGaps(FetchedImages):
    """The `present` images, at the indices that they had in `earlier`. A shard that has lost any is left out whole."""

    def __init__(self, present: ShardImages, earlier: Outline) -> None:
        super().__init__(present.decoder)
        self.cache = present.cache
        self.num_bytes = present.num_bytes
        self.is_remote = present.is_remote
        self.is_packed = present.is_packed
        self._present = present
        self._earlier = earlier

        now = present.outline()
        present_starts = dict(zip(now.shards, _starts(now).tolist(), strict=False))
        lost = set(lost_shards(earlier, now))
        self._names = list(earlier.shards)
        self._starts = _starts(earlier)
        self._present_starts = np.array([_GAP if name in lost else present_starts[name] for name in self._names])
        self.ids = _IdsWithGaps(self, int(self._starts[-1]))

    def present_indices(self, indices: np.ndarray) -> np.ndarray:
        """The index [N] among the present images of each of `indices` [N], or -1."""
        shards = self._starts.searchsorted(indices, side="right") - 1
        starts = self._present_starts[shards]
        return np.where(starts == _GAP, _GAP, starts + indices - self._starts[shards])

    def content(self, index: int) -> bytes | Path:
        """Returns the file of image `index`."""
        if (present := self._present_index(index)) == _GAP:
            raise DataError(_REASON)
        return self._present.content(present)

    def fetch(self, indices: np.ndarray) -> list[Fetched]:
        present = self.present_indices(indices)
        files = iter(self._present.fetch(present[present != _GAP]))
        return [_REASON if index == _GAP else next(files) for index in present]

    def stamp(self, index: int) -> str | None:
        """Returns the stamp of an image that is present."""
        present = self._present_index(index)
        return None if present == _GAP else self._present.stamp(present)

    def fingerprint(self) -> str:
        """Returns the hash of the earlier ids."""
        return self._earlier.fingerprint

    def blocks(self) -> Blocks:
        """Returns the earlier blocks."""
        return Blocks(np.cumsum([0, *self._earlier.block_sizes]), self._present.blocks().window)

    def id_at(self, index: int) -> str:
        """A lost image is known by its shard and its position."""
        if (present := self._present_index(index)) != _GAP:
            return self._present.ids[present]
        shard = self._starts.searchsorted(index, side="right") - 1
        return f"{self._names[shard]}/#{index - self._starts[shard]}"

    def _present_index(self, index: int) -> int:
        return int(self.present_indices(np.array([index]))[0])


class _IdsWithGaps(LazyIds):
    def __init__(self, images: ShardsWithGaps, count: int) -> None:
        self._images = images
        self._count = count

    def __len__(self) -> int:
        return self._count

    def _at(self, index: int) -> str:
        return self._images.id_at(index)


def _starts(outline: Outline) -> np.ndarray:
    return np.cumsum([0, *(count for count, _ in outline.shards.values())])
