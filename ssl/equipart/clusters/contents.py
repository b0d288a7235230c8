"""The content of the inputs of `cluster`, by which their embeddings and names are found again."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from equipart.clusters.inputs import Inputs
from equipart.common.console import ProgressDisplay
from equipart.common.ownership import RECORDS_FOLDER
from equipart.common.tensor_file import load_tensors, save_tensors
from equipart.errors import InputError
from equipart_data.identity import Manifest, hash64
from equipart_data.loading.fetching import FetchedImages

_KIND = "manifest"


@dataclass(frozen=True, eq=False)
class Contents:
    """For rank 0 alone."""

    numbers: np.ndarray  # [N]: each changes with the content of its row
    manifests: dict[int, Manifest]  # by the position of their split

    @classmethod
    def read(cls, inputs: Inputs, folder: Path, *, fresh: bool) -> "Contents":
        """Files that have not been touched since `folder`'s manifests were saved are not read again, unless `fresh`."""
        if inputs.matrix is not None:
            return cls(np.fromiter((hash64(row.tobytes()) for row in inputs.matrix), np.int64, len(inputs)), {})
        numbers = []
        manifests = {}
        for position, images in enumerate(inputs.images.values()):
            earlier = _load(_path(folder, position))
            if isinstance(images, FetchedImages) and images.is_remote and not fresh and earlier is None:
                # Their stamps hold the store's own version and a sample of the bytes, which saves a second download.
                numbers.append(np.array([hash64(f"{images.stamp(index)}") for index in range(len(images))]))
                continue
            with ProgressDisplay("checking image", len(images), delay=1) as progress:
                manifests[position] = Manifest.of_all(images, None if fresh else earlier, progress.update)
            numbers.append(manifests[position].contents)
        return cls(np.concatenate(numbers), manifests)

    def save(self, folder: Path) -> None:
        for position, manifest in self.manifests.items():
            tensors = {name: torch.from_numpy(array) for name, array in vars(manifest).items()}
            with suppress(OSError):  # It only saves time.
                save_tensors(_path(folder, position), _KIND, tensors, {})


def _path(folder: Path, position: int) -> Path:
    return folder / RECORDS_FOLDER / f"manifest-{position}.safetensors"


def _load(path: Path) -> Manifest | None:
    with suppress(InputError):
        return Manifest(**{name: tensor.numpy() for name, tensor in load_tensors(path, _KIND)[0].items()})
    return None
