"""`equipart predict`: the clusters of new images, under a stored model."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from equipart.clusters.commands.options import check_positive
from equipart.clusters.duplicates.finder import find_defects
from equipart.clusters.embed import StoredFeatures, embed
from equipart.clusters.folder.output import TABLES, warn_of_skipped
from equipart.clusters.folder.tables import (
    NAMES_FILE,
    Names,
    read_names,
    write_clusters,
    write_named,
    write_outliers,
    write_skipped,
)
from equipart.clusters.inputs import (
    InMemory,
    Inputs,
    SourceArgument,
    check_mostly_readable,
    open_inputs,
    resolve_source,
)
from equipart.clusters.model import ClusterModel
from equipart.clusters.normalisation import check_bands
from equipart.clusters.result import Result, assign
from equipart.clusters.stored_levels import find_misfits, reading_for_model, write_misfits
from equipart.common.console import say, warn
from equipart.common.precision import Precision, has_fast_bf16
from equipart.distributed import initialize, on_rank0
from equipart.distributed.watchdog import watched_command
from equipart.errors import InputError
from equipart.storage.records import MODEL_FILE, SUMMARY_FILE, read_summary
from equipart.storage.staging import staged


@watched_command
def predict(
    folder: str | Path,
    source: SourceArgument,
    out: str | Path | None = None,
    *,
    root: str | Path | None = None,
    image_column: str | None = None,
    value_range: Sequence[float] | str | None = None,
    bands: Sequence[int] | str | None = None,
    batch_size: int | None = None,
    device: str = "auto",
    return_rows: bool = True,
) -> list[dict[str, Any]]:
    """Give new images the cluster numbers of an earlier result. Under torchrun, every rank must call it.

    Args:
        folder: A finished run, or the output of `cluster`.
        source: Images in a folder, a table, shards, an object store or an array; or a file of the encoder's output.
            Also one image, an array of images or of that output itself, or a list, Series or DataFrame of paths.
        out: A CSV file to write, with the columns `id,cluster,score`.
        root: The folder in which to look for the files that a table names. By default, the table's own.
        image_column: Of several columns or WebDataset fields of images, the one to use. By default, as for `folder`.
        value_range: Black and white in deep images, "image" or "source". By default, those that `folder` stored.
        bands: "all", or the numbers of the bands to read, from 0. By default, as for `folder`.
        batch_size: Images at a time on each rank. By default it follows the device and the images' size.
        device: "auto", "cpu" or "cuda".
        return_rows: False returns an empty list, which saves memory where there are millions of images.

    Returns:
        For each usable image, in the source's order, a dict of its `id`, `cluster`, `score`, `name`,
        `outlier_score` and `is_outlier`. The last three are None where `folder` does not tell them.
    """
    folder = Path(folder).expanduser()
    origin = resolve_source(source)
    destination = None if out is None else Path(out).expanduser()
    check_positive("--batch-size", batch_size)
    if destination is not None:
        _check_destination(destination, Path(str(origin)))

    torch_device = initialize(device=device)
    model = ClusterModel.load(folder).to(torch_device)
    names = on_rank0(lambda: read_names(folder, len(model.centroids)))
    flags = {"value_range": value_range, "bands": bands, "image_root": root, "image_column": image_column}
    reading = reading_for_model(model.reading) | {key: value for key, value in flags.items() if value is not None}
    table_dim = model.feature_dim if model.encoder else None
    inputs = open_inputs(origin, reading, table_dim=table_dim, can_embed=model.encoder is not None)
    _check_compatible(model, inputs, folder, origin)
    if destination is not None:
        on_rank0(lambda: destination.parent.mkdir(parents=True, exist_ok=True))

    misfits = find_misfits(inputs)

    def finish(result: Result, defects: dict[int, str]) -> list[dict[str, Any]]:
        check_mostly_readable(inputs.ids, result.failures, len(inputs))
        predictions = Predictions(result, names, defects)
        if destination is not None:
            predictions.write(destination)
            write_misfits(destination.with_suffix(".clipped.csv"), misfits)
        elif result.skipped:
            name, reason = result.skipped[0]
            warn(f"{len(result.skipped):,} {inputs.noun} could not be used; the first is {name}: {reason}")
        return predictions.rows() if return_rows else []

    if inputs.matrix is not None:
        features = StoredFeatures.from_matrix(inputs.matrix, allow_zero=model.points is not None)
        batches = features.chunks(torch_device, is_shared=True)
    else:
        assert model.encoder is not None
        precision = _stored_precision(folder, torch_device)
        batches = embed(model.encoder, inputs, np.arange(len(inputs)), precision, batch_size=batch_size)
    result = assign(model, inputs, batches, for_report=False)
    defects = find_defects(inputs, result.rows) if model.outliers and model.outliers.defects else {}
    return on_rank0(lambda: finish(result, defects))


def _stored_precision(folder: Path, device: torch.device) -> Precision:
    """bf16 if `cluster` used it and the hardware has it, and else fp32."""
    was_bf16 = read_summary(folder, strict=False).get("precision") == "bf16"
    return Precision.choose("bf16" if was_bf16 and has_fast_bf16(device) else "fp32", device)


def _check_destination(out: Path, source: Path) -> None:
    if out.is_dir():
        raise InputError(f"--out {out} is a folder, and must be a file such as predictions.csv")
    target = out.resolve()
    is_table = target.name in (*TABLES, NAMES_FILE)
    is_in_result = (target.parent / MODEL_FILE).exists() or (target.parent / SUMMARY_FILE).exists()
    is_other_file = out.is_file() and out.suffix.lower() != ".csv"
    if (is_table and is_in_result) or target == source.resolve() or is_other_file:
        raise InputError(f"--out {out} would overwrite a file that holds something else; use another name")


def _check_compatible(model: ClusterModel, inputs: Inputs, folder: Path, source: str | Path | InMemory) -> None:
    if inputs.matrix is None and model.encoder is None:
        raise InputError(f"{folder} was made from embeddings, so {source} must hold embeddings too")
    if inputs.matrix is None and model.encoder is not None:
        check_bands(model.encoder, inputs.images["train"])
    if inputs.matrix is not None and inputs.matrix.shape[1] != model.feature_dim:
        raise InputError(f"{source} has {inputs.matrix.shape[1]} dimensions, and {folder} takes {model.feature_dim}")


# What `predict` returns and writes: the clusters as `names.csv` merges and names them, and which images fit none.


class Predictions:
    """For rank 0 alone. `defects` are those of `find_defects`."""

    def __init__(self, result: Result, names: Names, defects: dict[int, str]) -> None:
        self._defects = defects
        self._result = result
        self._names = names
        self._clusters = names.merged(result.k)[result.assignments.clusters.numpy()].tolist()
        self._scores = result.assignments.scores.tolist()

    def rows(self) -> list[dict[str, Any]]:
        unknown = {"outlier_score": None, "is_outlier": None}
        rows = [
            {"id": image_id, "cluster": cluster, "score": score, "name": self._names.by_cluster.get(cluster), **unknown}
            for image_id, cluster, score in self._assigned()
        ]
        for index, (_, outlier_score, is_outlier) in enumerate(self._outliers()):
            rows[index] |= {"outlier_score": outlier_score, "is_outlier": is_outlier}
        return rows

    def write(self, out: Path) -> None:
        """The table `out`, and others beside it. One that an earlier call left there is renewed, even if to nothing."""
        result = self._result
        skipped_file = out.with_suffix(".skipped.csv")
        named_file = out.with_suffix(".named.csv")
        outliers_file = out.with_suffix(".outliers.csv")
        with staged(out.parent, f".{out.name}.staging") as staging:
            write_clusters(staging / out.name, self._assigned())
            if result.skipped or skipped_file.exists():
                write_skipped(staging / skipped_file.name, result.skipped)
            if self._names or named_file.exists():
                write_named(staging / named_file.name, self._named())
            if result.model.outliers is not None or outliers_file.exists():
                write_outliers(staging / outliers_file.name, self._outliers())

        warn_of_skipped(result, skipped_file)
        say(f"{len(result.rows):,} predictions: {out}")
        if self._names:
            say(f"with their names: {named_file}")
        if result.model.outliers is None:
            say("this model is from before outliers were marked; cluster again to have them")
        else:
            count = sum(is_outlier for _, _, is_outlier in self._outliers())
            say(f"{count:,} of them fit no cluster, where 1% is usual: {outliers_file}")

    def _assigned(self) -> Iterator[tuple[str, int, float]]:
        return zip(self._result.ids, self._clusters, self._scores, strict=True)

    def _named(self) -> Iterator[tuple[str, int, str]]:
        for image_id, cluster, _ in self._assigned():
            yield image_id, cluster, self._names.by_cluster.get(cluster, "")

    def _outliers(self) -> Iterator[tuple[str, float, bool]]:
        """(id, outlier score, whether it is an outlier). Nothing if the model cannot tell."""
        model = self._result.model.outliers
        if model is None:
            return
        scores = self._result.assignments.outlier_scores
        yield from zip(self._result.ids, scores.tolist(), model.marks(scores, self._defects).tolist(), strict=True)
