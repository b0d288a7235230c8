"""`equipart predict`: the clusters of new images, under a stored model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from equipart.clusters.commands.options import check_positive
from equipart.clusters.duplicates.finder import find_defects
from equipart.clusters.embed import Features, StoredFeatures, embed
from equipart.clusters.folder.edits import warn_of_new_labels
from equipart.clusters.folder.output import RESULT_FILES, warn_of_skipped
from equipart.clusters.folder.tables import LABELS_FILE, NAMES_FILE, Names, read_names, write_table
from equipart.clusters.inputs import (
    InMemory,
    Inputs,
    SourceArgument,
    check_mostly_readable,
    open_inputs,
    resolve_source,
)
from equipart.clusters.model import ClusterModel, reading_for_model
from equipart.clusters.new_kinds import find_new_kinds
from equipart.clusters.normalisation import check_bands
from equipart.clusters.report.findings import NO_CLUSTER, Findings
from equipart.clusters.report.html import write_prediction_report
from equipart.clusters.result import Result, assign
from equipart.common.console import say, warn
from equipart.common.precision import Precision, has_fast_bf16
from equipart.distributed import generalized_all_gather, get_rank, get_world_size, on_rank0, share
from equipart.distributed.watchdog import watched_job
from equipart.errors import InputError
from equipart.storage.records import MODEL_FILE, SUMMARY_FILE, read_summary
from equipart.storage.result_folder import ResultFolder
from equipart_data.decoding.spreads import Misfits, find_misfits

_Columns = dict[str, list[Any]]  # by title
_SUFFIXES = {"--out": (".csv",), "--report": (".html", ".htm")}


def predict(
    folder: str | Path,
    source: SourceArgument,
    out: str | Path | None = None,
    *,
    report: str | Path | None = None,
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
        report: An HTML file to write, which shows the images in their clusters.
        root: The folder in which to look for the files that a table names. By default, the table's own.
        image_column: Of several columns or WebDataset fields of images, the one to use. By default, as for `folder`.
        value_range: Black and white in deep images, "image" or "source". By default, those that `folder` stored.
        bands: "all", or the numbers of the bands to read, from 0. By default, as for `folder`.
        batch_size: Images at a time on each rank. By default it follows the device and the images' size.
        device: "auto", "cpu" or "cuda".
        return_rows: False returns an empty list, which saves memory where there are millions of images.

    Returns:
        For each usable image, in the source's order, a dict of its `id`, `cluster`, `score`, `name`,
        `outlier_score`, `is_outlier` and `new_kind`. The last four are None where `folder` does not tell them.
        `new_kind` numbers the groups that lie apart from all stored images from 1, and is None for other images.
        An outlier, or an image of a new kind, has its nearest cluster and no name.
    """
    origin = resolve_source(source)
    destination, page = (None if path is None else Path(path).expanduser() for path in (out, report))
    check_positive("--batch-size", batch_size)
    if destination is not None:
        check_destination(destination, Path(str(origin)))
    if page is not None:
        check_destination(page, Path(str(origin)), "--report")
        if page.suffix.lower() not in _SUFFIXES["--report"] or (
            destination and destination.resolve() == page.resolve()
        ):
            raise InputError(f"--report {page} must be a file of its own, with a name such as new.html")

    with watched_job(device) as torch_device:
        predictor = Predictor.load(Path(folder).expanduser(), torch_device)
        model = predictor.model
        names = on_rank0(read_names, predictor.folder, len(model.centroids))
        on_rank0(warn_of_new_labels, predictor.folder, model)
        inputs = predictor.open(
            origin, value_range=value_range, bands=bands, image_root=root, image_column=image_column
        )
        for path in filter(None, (destination, page)):  # Now, so that a path that cannot be made costs no embedding.
            on_rank0(path.parent.mkdir, parents=True, exist_ok=True)
        misfits = check_value_range(inputs)
        result = predictor.assign(inputs, batch_size, for_report=page is not None)
        defects = find_defects(inputs, result.rows) if model.outliers and model.outliers.defects else {}

        def finish() -> list[dict[str, Any]]:
            findings = _find_unfit(result, defects)
            columns = _tabulate(result, names, findings)
            if destination is None:
                name_first_skipped(result.skipped, inputs.noun)
            else:
                _write_tables(destination, columns, result, misfits, has_names=bool(names))
            if page is not None:
                _write_page(page, result, names, findings, Path(str(origin)), predictor.folder)
            rows = zip(*columns.values(), strict=True) if return_rows else ()
            return [dict(zip(columns, row, strict=True)) for row in rows]

        return on_rank0(finish)


@dataclass(frozen=True)
class Predictor:
    """A stored model, which reads and embeds new images as it did its own. All methods are collective."""

    folder: Path
    model: ClusterModel
    precision: Precision

    @classmethod
    def load(cls, folder: Path, device: torch.device) -> Self:
        """It computes in bf16 if the model was fitted so and the hardware has it, and else in fp32."""
        model = ClusterModel.load(folder).to(device)
        was_bf16 = read_summary(folder, strict=False).get("precision") == "bf16"
        return cls(folder, model, Precision.choose("bf16" if was_bf16 and has_fast_bf16(device) else "fp32", device))

    def open(self, origin: str | Path | InMemory, **flags: Any) -> Inputs:
        """Refuses what the model cannot take. Those `flags` of `open_source` that are not None replace the model's."""
        model = self.model
        options = reading_for_model(model.reading) | {key: value for key, value in flags.items() if value is not None}
        table_dim = model.feature_dim if model.encoder else None
        inputs = open_inputs(origin, options, table_dim=table_dim, can_embed=model.encoder is not None)
        if inputs.matrix is not None:
            if (dim := inputs.matrix.shape[1]) != model.feature_dim:
                raise InputError(f"{origin} has {dim} dimensions, and {self.folder} takes {model.feature_dim}")
        elif model.encoder is None:
            raise InputError(f"{self.folder} was made from embeddings, so {origin} must hold embeddings too")
        else:
            check_bands(model.encoder, inputs.images["train"])
        return inputs

    def embed(self, inputs: Inputs, batch_size: int | None = None) -> Iterator[Features]:
        """Stream this rank's shard of the features."""
        if inputs.matrix is not None:
            stored = StoredFeatures.from_matrix(inputs.matrix, allow_zero=self.model.points is not None)
            return stored.chunks(self.precision.device, is_shared=True)
        assert self.model.encoder is not None
        return embed(self.model.encoder.eval(), inputs, np.arange(len(inputs)), self.precision, batch_size=batch_size)

    def assign(self, inputs: Inputs, batch_size: int | None = None, *, for_report: bool = False) -> Result:
        """Only rank 0's result has the images."""
        result = assign(self.model, inputs, self.embed(inputs, batch_size), for_report=for_report)
        on_rank0(check_mostly_readable, inputs.ids, result.failures, len(inputs))
        return result


def check_value_range(inputs: Inputs) -> Misfits:
    """Find, and warn of, the images that are spoilt by the black and white that they are read with. Collective."""
    misfits = Misfits()
    for images in inputs.images.values() if inputs.matrix is None else ():
        shard = range(len(images))[share(len(images), get_rank(), get_world_size())]
        for found in generalized_all_gather(find_misfits(images, shard)):
            misfits.clipped.extend(found.clipped)
            misfits.flat.extend(found.flat)
    for line in misfits.describe(f"of the {len(inputs):,} images"):
        warn(line)
    return misfits


def name_first_skipped(skipped: Sequence[tuple[str, str]], noun: str) -> None:
    """A warning for when no table lists the `skipped` (id, reason)."""
    if skipped:
        name, reason = skipped[0]
        warn(f"{len(skipped):,} {noun} could not be used; the first is {name}: {reason}")


def check_destination(out: Path, source: Path, flag: str = "--out") -> None:
    suffixes = _SUFFIXES[flag]
    if out.is_dir():
        raise InputError(f"{flag} {out} is a folder, and must be a file such as new{suffixes[0]}")
    target = out.resolve()
    has_taken_name = target.name in (*RESULT_FILES, NAMES_FILE, LABELS_FILE)
    is_in_result = (target.parent / MODEL_FILE).exists() or (target.parent / SUMMARY_FILE).exists()
    is_other_file = out.is_file() and out.suffix.lower() not in suffixes
    if (has_taken_name and is_in_result) or target == source.resolve() or is_other_file:
        raise InputError(f"{flag} {out} would overwrite a file that holds something else; use another name")


def _find_unfit(result: Result, defects: dict[int, str]) -> Findings:
    """Which images fit no cluster."""
    found, outliers = result.assignments, result.model.outliers
    if outliers is None:
        return Findings.of_prediction(result, np.zeros(len(result.rows), bool), {}, [])
    marked = {index: defect for index, defect in defects.items() if defect in outliers.defects}
    is_outlier = outliers.marks(found.outlier_scores, marked)
    return Findings.of_prediction(result, is_outlier, marked, find_new_kinds(outliers, found.wide_sketch))


def _tabulate(result: Result, names: Names, findings: Findings) -> _Columns:
    """The predictions, with the clusters as `names.csv` merges and names them."""
    found = result.assignments
    clusters = names.merged(result.k)[found.clusters.numpy()].tolist()
    has_outliers = result.model.outliers is not None
    places = findings.places.tolist()
    unknown = [None] * len(clusters)
    return {
        "id": result.ids,
        "cluster": clusters,
        "score": found.scores.tolist(),
        "name": [names.get(place) for place in places],
        "outlier_score": found.outlier_scores.tolist() if has_outliers else unknown,
        "is_outlier": findings.is_outlier.tolist() if has_outliers else unknown,
        "new_kind": [NO_CLUSTER - place if place < NO_CLUSTER else None for place in places],
    }


def _write_page(path: Path, result: Result, names: Names, findings: Findings, source: Path, folder: Path) -> None:
    title, facts = source.absolute().name, {"Stored result": folder.absolute().name}
    with ResultFolder(path.parent).write(path.name) as partial:
        write_prediction_report(partial, result, findings, names, title=title, facts=facts)
    count = (findings.places < 0).sum()
    say(f"report, with {count:,} of {len(result.rows):,} that get no name as outliers or new kinds: {path}")


def _write_tables(out: Path, columns: _Columns, result: Result, misfits: Misfits, *, has_names: bool) -> None:
    """The table `out`, and those beside it that have rows. One that an earlier call left there is emptied."""
    skipped, named, outliers, kinds, clipped = (
        out.with_suffix(f".{word}.csv") for word in ("skipped", "named", "outliers", "kinds", "clipped")
    )
    has_outliers = result.model.outliers is not None
    strangers = [(name, kind) for name, kind in zip(columns["id"], columns["new_kind"], strict=True) if kind]
    strangers.sort(key=lambda row: row[1])
    spoilt = [(name, "clipped by the value range") for name in misfits.clipped]
    spoilt += [(name, "left without contrast by the value range") for name in misfits.flat]
    columns = columns | {"name": [name or "" for name in columns["name"]]}

    with ResultFolder(out.parent).write_set(out.name) as staging:

        def write_columns(path: Path, *titles: str, is_empty: bool = False) -> None:
            rows = () if is_empty else zip(*(columns[title] for title in titles), strict=True)
            write_table(staging / path.name, titles, rows)

        write_columns(out, "id", "cluster", "score")
        if has_names or named.exists():
            write_columns(named, "id", "cluster", "name")
        if has_outliers or outliers.exists():
            write_columns(outliers, "id", "outlier_score", "is_outlier", is_empty=not has_outliers)
        listed = (skipped, "reason", result.skipped), (kinds, "group", strangers), (clipped, "reason", spoilt)
        for path, title, rows in listed:
            if rows or path.exists():
                write_table(staging / path.name, ("id", title), rows)

    warn_of_skipped(result, skipped)
    say(f"{len(result.rows):,} predictions: {out}")
    if has_names:
        say(f"with their names: {named}")
    if has_outliers:
        say(f"{sum(columns['is_outlier']):,} of them fit no cluster, where 1% is usual: {outliers}")
    if strangers:
        count = strangers[-1][1]
        say(f"{len(strangers):,} of them form {f'{count} new kinds' if count > 1 else 'a new kind'}: {kinds}")
    if result.model.outliers is None or not len(result.model.outliers.references):
        missing = "new kinds were found" if has_outliers else "outliers were marked"
        say(f"this model is from before {missing}; cluster again to have them")
    if spoilt:
        say(f"{len(spoilt):,} of them do not fit the value range: {clipped}")
