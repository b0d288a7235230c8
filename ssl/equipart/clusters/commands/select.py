"""`equipart select`: a subset of a result's training images that is even over concepts, without near-duplicates."""

from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import torch

from equipart.assign.kmeans.unit_rows import unit_rows
from equipart.clusters.balance import draw_balanced
from equipart.clusters.commands.options import check_positive, check_seed
from equipart.clusters.commands.predict import Predictor
from equipart.clusters.commands.reopen import (
    check_takes,
    find_listed,
    lock_store,
    prepare_destination,
    read_features,
    reopen_source,
    write_destination,
)
from equipart.clusters.commands.within import check_unchanged
from equipart.clusters.embed import StoredFeatures
from equipart.clusters.folder.output import DUPLICATES_FILE
from equipart.clusters.folder.store import identify
from equipart.clusters.folder.tables import safe_id
from equipart.clusters.inputs import Inputs, SourceArgument
from equipart.common.console import say
from equipart.distributed import on_rank0
from equipart.distributed.watchdog import watched_job
from equipart.errors import InputError
from equipart_data.sources.subset import Origin
from equipart_data.sources.tables.read import read_columns


def select(
    folder: str | Path,
    n: int,
    out: str | Path | None = None,
    *,
    seed: int = 0,
    source: SourceArgument | None = None,
    root: str | Path | None = None,
    batch_size: int | None = None,
    device: str = "auto",
) -> list[str]:
    """Draw training images evenly over concepts, without near-duplicates. Under torchrun, every rank must call it.

    Args:
        folder: A finished run, or the output of `cluster`. Embeddings that it lacks are computed, and kept in it.
        n: The number of images to draw.
        out: A CSV file to write, with the columns `id,subset_of`. Every command takes it as a source.
        seed: For k-means and the draw.
        source: The source of `folder`, if it has moved or was passed from Python.
        root: The folder in which to look for the files that a table or embeddings name. By default, as for `folder`.
        batch_size: Images at a time on each rank. By default it follows the device and the images' size.
        device: "auto", "cpu" or "cuda".

    Returns:
        The `n` ids, in the source's order.
    """
    folder = Path(folder).expanduser()
    destination = None if out is None else Path(out).expanduser()
    check_positive("--n", n)
    check_positive("--batch-size", batch_size)
    check_seed(seed)

    with watched_job(device) as torch_device, torch.no_grad():
        predictor = Predictor.load(folder, torch_device)
        model = predictor.model
        inputs, origins = reopen_source(folder, source, root)
        check_takes(model, inputs, folder)
        if destination is not None:
            on_rank0(prepare_destination, destination, [Path(origin.subset_of) for origin in origins])
        # Not the head or the projection: they spread a large kind out, or hide a rare one.
        space = model.points.lift if model.points is not None else model.blend or unit_rows
        with lock_store(folder, destination, embeds=inputs.matrix is None) as store_folder:
            features = _read_candidates(predictor, inputs, n, store_folder, batch_size)
            ids = [inputs.ids[row] for row in draw_balanced(features, space, n, seed, torch_device).tolist()]
        if destination is not None:
            on_rank0(_write, destination, ids, origins[-1])
            say(f"{n:,} of {len(features.rows):,} {inputs.noun}: {destination}")
    return ids


def _read_candidates(
    predictor: Predictor, inputs: Inputs, n: int, store_folder: Path, batch_size: int | None
) -> StoredFeatures:
    """The features of the images that may be drawn, which are at least `n`. Collective."""
    folder = predictor.folder
    is_listed, groups = on_rank0(find_listed, folder, inputs), on_rank0(_read_groups, folder, inputs)
    contents, keys = identify(inputs, folder, store_folder, fresh=False)
    on_rank0(check_unchanged, folder, replace(inputs, selected=is_listed), keys)
    inputs = replace(inputs, selected=_leave_out_copies(inputs, is_listed, groups, contents))
    _check_enough(n, int(inputs.is_wanted.sum()), inputs)
    features = read_features(predictor, inputs, keys, store_folder, batch_size)
    _check_enough(n, len(features.rows), inputs)
    return features


def _read_groups(folder: Path, inputs: Inputs) -> np.ndarray:
    """Each row's group [N] of near-duplicates, or -1."""
    numbers: dict[str, int] = {}
    listed = read_columns(folder / DUPLICATES_FILE, ["id", "group"])
    group_of = {name: numbers.setdefault(group, len(numbers)) for name, group in listed}
    return np.fromiter((group_of.get(safe_id(name), -1) for name in inputs.ids), np.int64, len(inputs))


def _leave_out_copies(inputs: Inputs, is_listed: np.ndarray, groups: np.ndarray, contents: np.ndarray) -> np.ndarray:
    """Mask [N] of the first training image of each of `groups` [N] and `contents` [N] that has no held-out image."""
    is_train = np.arange(len(inputs)) < inputs.splits["train"].stop
    is_kept = is_listed & is_train
    count = is_kept.sum()
    alone = -1 - np.arange(len(inputs))
    # Equal content counts too, since the search for near-duplicates may miss some in a large set.
    for key in (np.where(groups < 0, alone, groups), contents):
        rows = np.flatnonzero(is_kept & ~np.isin(key, key[~is_train]))
        is_kept[:] = False
        is_kept[rows[np.unique(key[rows], return_index=True)[1]]] = True
    if copies := count - is_kept.sum():
        say(f"{copies:,} of {count:,} are left out as near-duplicates, of each other or of held-out images")
    return is_kept


def _check_enough(n: int, count: int, inputs: Inputs) -> None:
    if n > count:
        raise InputError(f"--n {n} is more than the {count} distinct training {inputs.noun}")


def _write(out: Path, ids: list[str], origin: Origin) -> None:
    cells = {title: cell for title, cell in asdict(origin).items() if cell or title == "subset_of"}
    write_destination(out, ["id", *cells], ((name, *cells.values()) for name in ids))
