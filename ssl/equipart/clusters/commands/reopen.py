"""Going back from a result to its source and its embeddings, for `select`, `similar` and `compare`."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from equipart.clusters.commands.predict import Predictor, check_destination, name_first_skipped
from equipart.clusters.commands.within import check_unchanged
from equipart.clusters.embed import StoredFeatures
from equipart.clusters.folder.output import holds_clusters
from equipart.clusters.folder.store import embed_missing, hash_rows, open_store
from equipart.clusters.folder.tables import read_ids, safe_id, write_table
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
from equipart.common.console import warn
from equipart.common.nested import lookup
from equipart.common.schema import PrecisionName
from equipart.distributed import on_rank0
from equipart.distributed.sources import load_source
from equipart.errors import InputError
from equipart.storage.files import keep_aside, writing_to
from equipart.storage.records import MODEL_FILE, read_config, read_summary
from equipart.storage.result_folder import ResultFolder
from equipart.storage.tensor_file import read_header
from equipart_data import ArrayImages
from equipart_data.identity import hash64
from equipart_data.images import DecodedArray
from equipart_data.sources.locations import absolute, is_pattern, locate
from equipart_data.sources.open import open_origin
from equipart_data.sources.subset import FIRST_ROW, STANDARD_SET, Origin, fingerprint_rows, read_subset

_PATH_LOADERS = ("equipart_data.load_folder", "equipart_data.load_arrays", "equipart_data.open_source")


def reopen_source(
    folder: Path, source: SourceArgument | None, root: str | Path | None, *, labels: bool = False
) -> tuple[Inputs, list[Origin]]:
    """The result's source and where it is, followed by the whole if it is a subset itself. Collective.

    With `labels`, the source is known to have some, and they are needed.
    """
    place = on_rank0(_find_source, folder) if source is None else resolve_source(source)
    origin = Origin("" if isinstance(place, InMemory) else str(place) if source is None else absolute(place))
    is_file = isinstance(place, Path) and place.is_file()
    if is_file and source is None and root is None:
        root = read_summary(folder, strict=False).get("root")

    header = read_header(folder / MODEL_FILE)
    options = reading_for_model(header["reading"])
    if not holds_clusters(folder) and (suffixes := lookup(read_config(folder), "data.suffixes")):
        options["suffixes"] = suffixes  # A run's model leaves them out, as it is for any images.
    if STANDARD_SET.fullmatch(origin.subset_of):
        inputs = Inputs.from_source(load_source(lambda: open_origin(origin)))
    else:
        # A table's labels are left unread where they could only be in the way. Shards would have to be listed again.
        options |= {"image_root": root, "labels": labels or (False if root else None)}
        inputs = open_inputs(place, options, table_dim=0, can_embed=bool(header["architecture"]))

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


def check_takes(model: ClusterModel, inputs: Inputs, folder: Path) -> None:
    """Refuse `inputs` that cannot be the source of `folder`, whose `model` this is."""
    if model.encoder is not None and inputs.matrix is None:
        check_bands(model.encoder, inputs.images["train"])
    elif inputs.matrix is None or inputs.matrix.shape[1] != model.feature_dim:
        raise InputError(f"this is not the source of {folder}, which has embeddings of {model.feature_dim} numbers")


def find_listed(folder: Path, inputs: Inputs, ids: list[str] | None = None) -> np.ndarray:
    """Whether each row [N] is among the `ids` of the result's clusters.csv, which are read unless they are at hand."""
    train = inputs.images.get("train")
    trained_on = lookup(read_summary(folder, strict=False), "data.fingerprint")
    if trained_on and train and train.parts() is None and train.fingerprint() != trained_on:  # Its ids are mere rows.
        raise InputError(f"these are not the images that {folder} was trained on; give those as --source")

    missing = dict.fromkeys(ids or read_ids(folder), True)
    is_listed = np.fromiter((missing.pop(safe_id(name), False) for name in inputs.ids), bool, len(inputs))
    example = next(iter(missing), None)
    if len(missing) > is_listed.sum():
        raise InputError(f"the source lacks most of the ids in {folder}, such as {example}; give it as --source")
    if missing:
        warn(f"{len(missing):,} of the ids in {folder} are no longer in the source, such as {example}")
    return is_listed


def check_rows(folder: Path, inputs: Inputs, rows: np.ndarray) -> None:
    """Refuse embeddings or arrays, whose ids may be mere numbers, if the ascending `rows` [N] are not `folder`'s."""
    keys = np.zeros(len(inputs), np.int64)
    if inputs.matrix is not None:
        keys[rows] = hash_rows(inputs.matrix[rows])
    elif all(isinstance(images, ArrayImages | DecodedArray) for images in inputs.images.values()):
        for images, first, part in inputs.by_split(rows):
            keys[rows[part]] = [images.checksum(row - first) for row in rows[part].tolist()]
    else:
        return
    keys[rows] ^= np.array([hash64(inputs.ids[row]) for row in rows.tolist()], np.int64)
    check_unchanged(folder, replace(inputs, selected=np.isin(np.arange(len(inputs)), rows)), keys)


@contextmanager
def lock_store(folder: Path, out: Path | None, *, embeds: bool) -> Iterator[Path]:
    """Yield where to keep embeddings: in `folder`, or if that is read-only, for now beside `out`. Collective."""

    def lock() -> Path:
        if os.access(folder, os.W_OK):
            return stack.enter_context(ResultFolder(folder).lock()).path
        return Path(stack.enter_context(TemporaryDirectory(prefix=".equipart-", dir=out.parent if out else None)))

    with writing_to(folder), ExitStack() as stack:
        yield on_rank0(lock) if embeds else folder


def read_features(
    predictor: Predictor, inputs: Inputs, keys: np.ndarray, store_folder: Path, batch_size: int | None
) -> StoredFeatures:
    """Those of the wanted rows. Any that the store lacks under their `keys` [N] are computed and kept. Collective."""
    folder, model = predictor.folder, predictor.model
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
    check_mostly_readable(inputs.ids, features.failures, int(inputs.is_wanted.sum()))
    name_first_skipped([(inputs.ids[row], reason) for row, reason in features.failures], inputs.noun)
    return features


def prepare_destination(out: Path, sources: Iterable[Path]) -> None:
    """Refuse an `--out` that is no place for a table, or is one of the command's own `sources`."""
    for source in sources:
        check_destination(out, source)
    if out.suffix.lower() != ".csv":
        raise InputError(f"--out {out} must end in .csv")
    out.parent.mkdir(parents=True, exist_ok=True)


def write_destination(out: Path, titles: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    with ResultFolder(out.parent).write(out.name) as partial:
        write_table(partial, titles, rows)
        if out.is_file() and out.read_bytes() != partial.read_bytes():  # Even if it is ours: a run may need a subset.
            keep_aside(out, "holds something else")
