"""`equipart similar`: the images of a result that are nearest to one image, by one pass over the stored embeddings."""

import mmap
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from equipart.assign.kmeans.unit_rows import unit_rows
from equipart.clusters.commands.options import check_positive
from equipart.clusters.commands.predict import Predictor
from equipart.clusters.commands.reopen import (
    check_rows,
    check_takes,
    find_listed,
    lock_store,
    read_features,
    reopen_source,
)
from equipart.clusters.commands.within import check_unchanged
from equipart.clusters.embed import StoredFeatures, collect
from equipart.clusters.folder.history import History
from equipart.clusters.folder.store import EMBEDDINGS_FILE, Identities, identify, list_stores
from equipart.clusters.folder.tables import CLUSTERS_FILE, find_ids, plain_id, read_ids, safe_id
from equipart.clusters.inputs import SourceArgument, resolve_source
from equipart.clusters.model import ClusterModel
from equipart.common.console import warn
from equipart.distributed import on_rank0
from equipart.distributed.groups import acting_alone
from equipart.distributed.watchdog import watched_job
from equipart.errors import InputError
from equipart.storage.files import atomic
from equipart.storage.result_folder import PRIVATE_FOLDER, ResultFolder
from equipart.storage.tensor_file import load_tensors, save_tensors

# In a folder without a history, as a run's is: the keys of its images, and the hashes of their ids.
_KEYS_FILE = f"{PRIVATE_FOLDER}/keys.safetensors"
_KIND = "image keys"

_Query = str | np.ndarray  # an id as clusters.csv spells it, or features [1, D]
_Nearest = list[tuple[str, float]]  # such ids, with their similarities


def similar(
    folder: str | Path,
    image: str | Path | Image.Image | np.ndarray | Tensor,
    n: int = 10,
    *,
    source: SourceArgument | None = None,
    root: str | Path | None = None,
    batch_size: int | None = None,
    device: str = "auto",
) -> list[dict[str, Any]]:
    """Find the images of a result that are most like one image. Under torchrun, every rank must call it.

    Args:
        folder: A finished run, or the output of `cluster`. Embeddings that it lacks are computed, and kept in it.
        image: A file, or else an id in `folder`. Also a PIL image, an array of pixels, or the encoder's output [D].
        n: The number of images to return, if there are so many.
        source: The source of `folder`, if it has moved or was passed from Python, and `folder` lacks its embeddings.
        root: The folder in which to look for the files that a table or embeddings name. By default, as for `folder`.
        batch_size: Images at a time on each rank, where `folder` lacks embeddings.
        device: "auto", "cpu" or "cuda".

    Returns:
        A dict of `id` and `similarity` for each image, the nearest first. The similarity is 1 for the same picture.
    """
    folder = Path(folder).expanduser()
    check_positive("--n", n)
    check_positive("--batch-size", batch_size)

    with watched_job(device) as torch_device, torch.no_grad():
        predictor = Predictor.load(folder, torch_device)
        if not (ids := read_ids(folder)):
            raise InputError(f"{folder / CLUSTERS_FILE} lists no images")
        query = on_rank0(_read_query, predictor, image, ids)  # First, as embedding a run's images may take long.
        found = on_rank0(_search_stored, predictor, ids, query, n)
        if found is None:
            found = _search_source(predictor, ids, query, n, source, root, batch_size)
    return [{"id": plain_id(name), "similarity": similarity} for name, similarity in found]


@acting_alone()
def _read_query(predictor: Predictor, image: Any, ids: list[str]) -> _Query:
    if isinstance(image, str | os.PathLike):
        if not os.path.isfile(os.path.expanduser(image)):  # noqa: PTH111, PTH113 (An id may be too long for a Path.)
            if (name := safe_id(os.fspath(image))) not in ids:
                table = predictor.folder / CLUSTERS_FILE
                raise InputError(f"{image} is neither a file nor an id in {table}, such as {ids[0]}")
            return name
    elif isinstance(image, Image.Image) or np.ndim(image) not in (2, 4) or (np.ndim(image) == 2 and len(image) > 1):
        image = [image]  # It is not a batch of one yet.
    inputs = predictor.open(resolve_source(image))
    if len(inputs) > 1:
        raise InputError(f"give one image, not {len(inputs):,} {inputs.noun}")
    features = collect(predictor.embed(inputs), 1)
    if features.failures:
        raise InputError(f"{inputs.ids[0]} cannot be used: {features.failures[0][1]}")
    return features.values.float().cpu().numpy()


def _search_stored(predictor: Predictor, ids: list[str], query: _Query, n: int) -> _Nearest | None:
    """Without the source; None if the folder lacks embeddings. Hashes tie them to the `ids`, which users may sort."""
    folder, model = predictor.folder, predictor.model
    if model.encoder is None:
        return None
    keys = hashes = np.empty(0, np.int64)
    if (history := History.load(folder)) is not None:
        keys, hashes = history.keys, history.id_hashes
    else:
        with suppress(InputError):
            tensors, _ = load_tensors(folder / _KEYS_FILE, _KIND)
            keys, hashes = tensors["keys"].numpy(), tensors["hashes"].numpy()
    places = find_ids(ids, hashes)
    known = np.flatnonzero(places >= 0)
    rows, first = np.unique(places[known], return_index=True)
    features = _map_features(folder, model, keys, rows, is_whole_result=history is not None) if len(rows) else None
    if features is None:
        return None
    if len(known) < len(ids):
        warn(f"{len(ids) - len(known):,} of the ids in {folder} have no embedding, such as {ids[places.argmin()]}")
    names = [ids[index] for index in known[first].tolist()]
    return [(names[index], value) for index, value in _find_nearest(predictor, features, names, query, n)]


def _map_features(
    folder: Path, model: ClusterModel, keys: np.ndarray, rows: np.ndarray, *, is_whole_result: bool
) -> StoredFeatures | None:
    """Those of `keys` [M] at `rows` [N]: from an embeddings.npy that nobody has touched, or else from the store."""
    if is_whole_result and ResultFolder(folder).is_own(EMBEDDINGS_FILE):
        matrix = np.load(folder / EMBEDDINGS_FILE, mmap_mode="r")
        if matrix.shape == (len(keys), model.feature_dim):
            return StoredFeatures(matrix, rows, rows)
    for store in list_stores(folder, model):
        if ((positions := store.find(keys[rows])) >= 0).all():
            return StoredFeatures(store.read()["features"], positions, rows)
    return None


def _search_source(
    predictor: Predictor,
    ids: list[str],
    query: _Query,
    n: int,
    source: SourceArgument | None,
    root: str | Path | None,
    batch_size: int | None,
) -> _Nearest:
    """Of a source of embeddings, or of images, which are embedded and kept for the next search. Collective."""
    folder = predictor.folder
    inputs, _ = reopen_source(folder, source, root)
    check_takes(predictor.model, inputs, folder)
    inputs = replace(inputs, selected=on_rank0(find_listed, folder, inputs, ids))
    with lock_store(folder, None, embeds=inputs.matrix is None) as store_folder:
        if inputs.matrix is not None:
            rows = np.flatnonzero(inputs.is_wanted)
            features = StoredFeatures(inputs.matrix, rows, rows)
        else:
            identities = identify(inputs, folder, store_folder, fresh=False)
            on_rank0(check_unchanged, folder, inputs, identities.keys)
            features = read_features(predictor, inputs, identities.keys, store_folder, batch_size)
            on_rank0(_save_keys, store_folder, identities, [row for row, _ in features.failures])
        names = [safe_id(inputs.ids[row]) for row in features.rows.tolist()]
        nearest = on_rank0(_find_nearest, predictor, features, names, query, n)
    if inputs.matrix is not None:  # Hashing all rows would take longer than the search.
        on_rank0(check_rows, folder, inputs, np.sort(features.rows[[index for index, _ in nearest]]))
    return [(names[index], value) for index, value in nearest]


def _save_keys(folder: Path, identities: Identities, failed: list[int]) -> None:
    contents, keys = (torch.from_numpy(np.delete(array, failed)) for array in identities)
    with atomic(folder / _KEYS_FILE) as partial:
        save_tensors(partial, _KIND, {"keys": keys, "hashes": keys ^ contents}, {})


def _find_nearest(
    predictor: Predictor, features: StoredFeatures, names: list[str], query: _Query, n: int
) -> list[tuple[int, float]]:
    """The index into `features`, whose ids are `names`, and the similarity of each of the `n` nearest."""
    model, device = predictor.model, predictor.precision.device
    if isinstance(query, str):
        if query not in names:
            raise InputError(f"{predictor.folder} has no embedding of {query}")
        query = features.matrix[features.positions[[names.index(query)]]]
    # Not the head or the projection: they draw a kind together, and lose the original of a cropped copy.
    points, space = model.points, model.blend or unit_rows
    target = torch.from_numpy(query.astype(np.float32)).to(device)
    target = target if points else space(target)

    def measure(values: Tensor) -> Tensor:
        """[B, D] -> [B]. A cosine is taken from the distance, which rounds less near 1."""
        _release_pages(features.matrix)
        if points is None:
            return 1 - (space(values) - target).norm(dim=1).square() / 2
        return 1 / (1 + (values - target).norm(dim=1) / points.spread.clamp(min=torch.finfo(torch.float32).tiny))

    similarities = np.empty(len(names), np.float32)
    for chunk in replace(features, rows=np.arange(len(names))).chunks(device):
        similarities[chunk.rows] = measure(chunk.values).cpu().numpy()
    nearest = np.argsort(-similarities, kind="stable")[:n]
    return list(zip(nearest.tolist(), similarities[nearest].tolist(), strict=True))


def _release_pages(matrix: Any) -> None:
    """What has been read of a mapped file would otherwise count as this process's memory."""
    while isinstance(matrix, np.ndarray):
        matrix = matrix.base
    if isinstance(matrix, mmap.mmap) and memoryview(matrix).readonly:
        matrix.madvise(mmap.MADV_DONTNEED)
