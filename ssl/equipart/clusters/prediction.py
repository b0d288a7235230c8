"""`equipart predict`: the clusters of new images, under a stored model."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from equipart.clusters.catalogue import Catalogue, Failures, open_catalogue
from equipart.clusters.disk import writing_to
from equipart.clusters.features import StoredFeatures, check_options, exact_float32, stream_features
from equipart.clusters.folder import read_summary
from equipart.clusters.model import ClusterModel
from equipart.clusters.tables import write_clusters, write_skipped
from equipart.devices import Precision, has_fast_bf16
from equipart.distributed import initialize, on_rank0
from equipart.errors import InputError
from equipart.terminal import say, warn


def predict(
    folder: str | Path,
    source: str | Path,
    out: str | Path,
    *,
    value_range: Sequence[float] | str | None = None,
    batch_size: int | None = None,
    device: str = "auto",
) -> None:
    """Write `id,cluster,score` for `source` to the file `out`, on all ranks together.

    `folder` is a run or the output of `cluster`. Files are read as they were then, unless `value_range` is given.
    """
    folder, source, out = (Path(path).expanduser() for path in (folder, source, out))
    check_options("fp32", batch_size=batch_size)
    _check_destination(out, folder, source)
    chosen = initialize(device=device)
    was_bf16 = read_summary(folder).get("precision") == "bf16"
    precision = Precision.choose("bf16" if was_bf16 and has_fast_bf16(chosen) else "fp32", chosen)
    model = ClusterModel.load(folder).to(precision.device)
    catalogue = open_catalogue(source, model.reading | ({} if value_range is None else {"value_range": value_range}))
    _check_fit(model, catalogue, folder, source)
    on_rank0(lambda: out.parent.mkdir(parents=True, exist_ok=True))
    table: list[tuple[str, int, float]] = []

    def assign(rows: np.ndarray, features: np.ndarray | Tensor) -> None:
        clusters, scores = model.assign(torch.as_tensor(features, device=precision.device))
        table.extend(zip((catalogue.ids[row] for row in rows), clusters.tolist(), scores.tolist(), strict=True))

    def assign_matrix() -> Failures:
        assert catalogue.matrix is not None
        stored, failures = StoredFeatures.usable(catalogue.matrix)
        everything = np.arange(len(stored.rows))
        for some, features in zip(stored.pieces(everything), stored.read(everything, precision.device), strict=True):
            assign(stored.rows[some], features)
        return failures

    with exact_float32():
        if model.encoder is not None and catalogue.images:
            rows = np.arange(len(catalogue.ids))
            failures = stream_features(model.encoder, catalogue, rows, assign, precision, batch_size)
        else:
            failures = on_rank0(assign_matrix)
    catalogue.check_mostly_usable(failures)
    with writing_to(out):
        on_rank0(lambda: _write(out, table, catalogue.all_skipped(failures)))


def _check_destination(out: Path, folder: Path, source: Path) -> None:
    if out.is_dir():
        raise InputError(f"--out {out} is a folder, and must be a file such as predictions.csv")
    own = [source, *(folder / name for name in ("clusters.csv", "skipped.csv", "duplicates.csv"))]
    if out.resolve() in map(Path.resolve, own) or (out.is_file() and out.suffix.lower() != ".csv"):
        raise InputError(f"--out {out} would overwrite a file that holds something else; use another name")


def _check_fit(model: ClusterModel, catalogue: Catalogue, folder: Path, source: Path) -> None:
    if catalogue.matrix is None and model.encoder is None:
        raise InputError(f"{folder} was made from embeddings, so {source} must be an .npy of embeddings too")
    if catalogue.matrix is not None and (dim := catalogue.matrix.shape[1]) != model.feature_dim:
        raise InputError(f"{source} has {dim} dimensions, and {folder} takes {model.feature_dim}")


def _write(out: Path, table: list[tuple[str, int, float]], skipped: list[tuple[str, str]]) -> None:
    write_clusters(out, table)
    beside = out.with_suffix(".skipped.csv")
    if skipped or beside.exists():
        write_skipped(beside, skipped)
    if skipped:
        warn(f"{len(skipped):,} could not be used; {beside} says why")
    say(f"{len(table):,} predictions: {out}")
