"""What a run knows of its training images, so that it never resumes on other ones unnoticed.

It keeps their fingerprint and the manifest of a sample; of files also all names, and of shards an outline.
"""

import json
import zlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from equipart.common.console import ProgressDisplay, warn
from equipart.common.ownership import replacing
from equipart.common.tensor_file import load_tensors, save_tensors
from equipart.errors import InputError
from equipart_data import DataError, FileImages, Images
from equipart_data.identity import Manifest
from equipart_data.sources.shards.lost_shards import lost_shards
from equipart_data.sources.shards.shard_images import Outline, ShardImages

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
