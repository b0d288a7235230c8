"""The content of the inputs of `cluster`, by which their embeddings and names are found again."""

from contextlib import suppress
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


def read_contents(inputs: Inputs, folder: Path, *, fresh: bool) -> np.ndarray:
    """A number [N] for each row, which changes with its content. For rank 0 alone.

    `folder` keeps the manifests, so that files which have not been touched are not read again, unless `fresh`.
    """
    if inputs.matrix is not None:
        return np.fromiter((hash64(row.tobytes()) for row in inputs.matrix), np.int64, len(inputs))
    contents = []
    for position, images in enumerate(inputs.images.values()):
        if isinstance(images, FetchedImages) and images.is_remote and not fresh:
            # Their stamps hold the store's own version of the content, which saves a second download.
            contents.append(np.array([hash64(f"{images.stamp(index)}") for index in range(len(images))]))
            continue
        path = folder / RECORDS_FOLDER / f"manifest-{position}.safetensors"
        with ProgressDisplay("checking image", len(images), delay=1) as progress:
            manifest = Manifest.of_all(images, None if fresh else _load(path), progress.update)
        path.parent.mkdir(exist_ok=True)
        save_tensors(path, _KIND, {name: torch.from_numpy(array) for name, array in vars(manifest).items()}, {})
        contents.append(manifest.contents)
    return np.concatenate(contents)


def _load(path: Path) -> Manifest | None:
    with suppress(InputError):
        return Manifest(**{name: tensor.numpy() for name, tensor in load_tensors(path, _KIND)[0].items()})
    return None
