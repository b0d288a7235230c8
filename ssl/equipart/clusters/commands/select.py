"""`equipart select`: a subset of a result's training images that is even over concepts, without near-duplicates."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from equipart.assign.kmeans.unit_rows import unit_rows
from equipart.clusters.balance import draw_balanced
from equipart.clusters.commands.options import check_positive, check_seed
from equipart.clusters.commands.predict import Predictor, check_destination, name_first_skipped
from equipart.clusters.commands.within import check_unchanged
from equipart.clusters.embed import StoredFeatures
from equipart.clusters.folder.output import DUPLICATES_FILE, holds_clusters
from equipart.clusters.folder.store import embed_missing, identify, open_store
from equipart.clusters.folder.tables import CLUSTERS_FILE, safe_id, write_table
from equipart.clusters.inputs import (
    InMemory,
    Inputs,
    SourceArgument,
    check_mostly_readable,
    open_inputs,
    resolve_source,
)
from equipart.clusters.model import ClusterModel, reading_for_model
from equipart.clusters.normalisation import check_bands
from equipart.common.console import say, warn
from equipart.common.nested import lookup
from equipart.common.schema import PrecisionName
from equipart.distributed import on_rank0
from equipart.distributed.sources import load_source
from equipart.distributed.watchdog import watched_job
from equipart.errors import InputError
from equipart.storage.files import keep_aside, writing_to
from equipart.storage.records import read_config, read_summary
from equipart.storage.result_folder import ResultFolder
from equipart_data.sources.locations import absolute, is_pattern, locate
from equipart_data.sources.open import open_origin
from equipart_data.sources.subset import FIRST_ROW, STANDARD_SET, Origin, fingerprint_rows, read_subset
from equipart_data.sources.tables.read import read_columns

_PATH_LOADERS = ("equipart_data.load_folder", "equipart_data.load_arrays", "equipart_data.open_source")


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
        inputs, origins = _open(folder, model, source, root)
        if destination is not None:
            on_rank0(_prepare_destination, destination, origins)
        # Not the head or the projection: they spread a large kind out, or hide a rare one.
        space = model.points.lift if model.points is not None else model.blend or unit_rows
        with _lock_store(folder, destination, embeds=inputs.matrix is None) as store_folder:
            features = _read_candidates(predictor, inputs, n, store_folder, batch_size)
            ids = [inputs.ids[row] for row in draw_balanced(features, space, n, seed, torch_device).tolist()]
        if destination is not None:
            on_rank0(_write, destination, ids, origins[-1])
            say(f"{n:,} of {len(features.rows):,} {inputs.noun}: {destination}")
    return ids


def _open(
    folder: Path, model: ClusterModel, source: SourceArgument | None, root: str | Path | None
) -> tuple[Inputs, list[Origin]]:
    """The result's source and where it is, followed by the whole if it is a subset itself. Collective."""
    place = on_rank0(_find_source, folder) if source is None else resolve_source(source)
    origin = Origin("" if isinstance(place, InMemory) else str(place) if source is None else absolute(place))
    is_file = isinstance(place, Path) and place.is_file()
    if is_file and source is None and root is None:
        root = read_summary(folder, strict=False).get("root")

    options = reading_for_model(model.reading)
    if not holds_clusters(folder) and (suffixes := lookup(read_config(folder), "data.suffixes")):
        options["suffixes"] = suffixes  # A run's model leaves them out, as it is for any images.
    if STANDARD_SET.fullmatch(origin.subset_of):
        inputs = Inputs.from_source(load_source(lambda: open_origin(origin)))
    else:
        # A table's labels are left unread, as they could only be in the way. Shards would have to be listed again.
        options |= {"image_root": root, "labels": False if root else None}
        inputs = open_inputs(place, options, table_dim=0, can_embed=model.encoder is not None)
    if model.encoder is not None and inputs.matrix is None:
        check_bands(model.encoder, inputs.images["train"])
    elif inputs.matrix is None or inputs.matrix.shape[1] != model.feature_dim:
        raise InputError(f"{place} is not the source of {folder}, which has embeddings of {model.feature_dim} numbers")

    if subset := read_subset(Path(origin.subset_of)):
        return inputs, [origin, subset.origin.moved_to(root)]
    files = inputs.root if is_file or isinstance(place, InMemory) else None
    cells = {"image_column": options.get("image_column", ""), "suffixes": " ".join(options.get("suffixes", ()))}
    if origin.subset_of and inputs.ids[0] == FIRST_ROW:
        cells["fingerprint"] = fingerprint_rows(inputs.images["train"] if inputs.matrix is None else inputs.matrix)
    return inputs, [replace(origin, root=files or "", **cells)]


def _find_source(folder: Path) -> str | Path:
    """The path, the URL or the standard set that `folder` has recorded."""
    if holds_clusters(folder):
        recorded = read_summary(folder).get("source")
    else:
        config = read_config(folder)
        loader, recorded = str(lookup(config, "data._target_")), lookup(config, "data.root")
        if STANDARD_SET.fullmatch(standard := f"{loader.removeprefix('equipart_data.load_')}:{recorded or ''}"):
            return standard
        recorded = recorded if loader in _PATH_LOADERS else None
    if not isinstance(recorded, str):
        raise InputError(f"{folder} does not record a source that can be opened again; give it as --source")
    place = locate(recorded)
    if isinstance(place, Path) and not place.exists() and not is_pattern(recorded):
        raise InputError(f"{place}, the source of {folder}, does not exist; if it has moved, say where with --source")
    return place


def _prepare_destination(out: Path, origins: list[Origin]) -> None:
    for origin in origins:
        check_destination(out, Path(origin.subset_of))
    if out.suffix.lower() != ".csv":
        raise InputError(f"--out {out} must end in .csv")
    out.parent.mkdir(parents=True, exist_ok=True)


def _read_candidates(
    predictor: Predictor, inputs: Inputs, n: int, store_folder: Path, batch_size: int | None
) -> StoredFeatures:
    """The features of the images that may be drawn, which are at least `n`. Collective."""
    folder, model = predictor.folder, predictor.model
    is_listed, groups = on_rank0(_read_tables, folder, inputs)
    contents, keys = on_rank0(identify, inputs, folder, store_folder, fresh=False)
    on_rank0(check_unchanged, folder, replace(inputs, selected=is_listed), keys)
    inputs = replace(inputs, selected=_leave_out_copies(inputs, is_listed, groups, contents))
    count = int(inputs.is_wanted.sum())
    _check_enough(n, count, inputs)
    if inputs.matrix is not None:
        features = StoredFeatures.from_matrix(inputs.matrix, allow_zero=model.points is not None)
        features = features.select(inputs.is_wanted)
    else:
        assert model.encoder is not None
        precisions: list[PrecisionName] = ["fp32", "bf16", "fp16"]
        precisions.sort(key=lambda name: name != predictor.precision.name)  # The first is for a run's new ones.
        lender = None if store_folder == folder else folder
        store = on_rank0(open_store, store_folder, lender, model, inputs, keys, precisions, fresh=False)
        features = embed_missing(store, model.encoder, inputs, keys, predictor.precision.device, batch_size)
    check_mostly_readable(inputs.ids, features.failures, count)
    name_first_skipped([(inputs.ids[row], reason) for row, reason in features.failures], inputs.noun)
    _check_enough(n, len(features.rows), inputs)
    return features


def _read_tables(folder: Path, inputs: Inputs) -> tuple[np.ndarray, np.ndarray]:
    """Whether each row [N] is in the result, and its group [N] of near-duplicates or -1."""
    train = inputs.images.get("train")
    trained_on = lookup(read_summary(folder, strict=False), "data.fingerprint")
    if trained_on and train and train.parts() is None and train.fingerprint() != trained_on:  # Its ids are mere rows.
        raise InputError(f"these are not the images that {folder} was trained on; give those as --source")

    missing = {name: True for (name,) in read_columns(folder / CLUSTERS_FILE, ["id"])}
    is_listed = np.fromiter((missing.pop(safe_id(name), False) for name in inputs.ids), bool, len(inputs))
    example = next(iter(missing), None)
    if len(missing) > is_listed.sum():
        raise InputError(f"the source lacks most of the ids in {folder}, such as {example}; give it as --source")
    if missing:
        warn(f"{len(missing):,} of the ids in {folder} are no longer in the source, such as {example}")

    numbers: dict[str, int] = {}
    listed = read_columns(folder / DUPLICATES_FILE, ["id", "group"])
    group_of = {name: numbers.setdefault(group, len(numbers)) for name, group in listed}
    return is_listed, np.fromiter((group_of.get(safe_id(name), -1) for name in inputs.ids), np.int64, len(inputs))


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


@contextmanager
def _lock_store(folder: Path, out: Path | None, *, embeds: bool) -> Iterator[Path]:
    """Yield where to keep embeddings: in `folder`, or if that is read-only, for now beside `out`. Collective."""

    def lock() -> Path:
        if os.access(folder, os.W_OK):
            return stack.enter_context(ResultFolder(folder).lock()).path
        return Path(stack.enter_context(TemporaryDirectory(prefix=".equipart-", dir=out.parent if out else None)))

    with writing_to(folder), ExitStack() as stack:
        yield on_rank0(lock) if embeds else folder


def _write(out: Path, ids: list[str], origin: Origin) -> None:
    cells = {title: cell for title, cell in asdict(origin).items() if cell or title == "subset_of"}
    with ResultFolder(out.parent).write(out.name) as partial:
        write_table(partial, ["id", *cells], ((name, *cells.values()) for name in ids))
        if out.is_file() and out.read_bytes() != partial.read_bytes():  # Even if it is ours: a run may need it.
            keep_aside(out, "holds something else")
