"""`equipart export`. Its formats are in `clusters/export/`."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Literal, get_args

from equipart.clusters.commands.options import check_choice
from equipart.clusters.export.card import describe_training
from equipart.clusters.export.links import plan_links, write_links
from equipart.clusters.export.networks import write_encoder, write_onnx
from equipart.clusters.folder.edits import warn_of_new_labels
from equipart.clusters.folder.tables import read_names
from equipart.clusters.model import ClusterModel
from equipart.common.console import say
from equipart.errors import InputError
from equipart.storage.files import writing_to

FormatName = Literal["encoder", "onnx", "folders"]


def export(
    folder: str | Path, *, format: FormatName = "encoder", out: str | Path | None = None, root: str | Path | None = None
) -> Path:
    """Export results in a form that needs no equipart. Nothing is overwritten.

    Args:
        folder: A finished run, or the output of `cluster`.
        format: "encoder" for its own library's weights, "onnx" for the whole model, or "folders" of links.
        out: A new or empty folder. By default `folder/export/FORMAT`.
        root: Where the images are, if they have moved.

    Returns:
        The absolute path of `out`.
    """
    folder = Path(folder).expanduser()
    check_choice("--format", format, get_args(FormatName))
    out = Path(out or folder / "export" / format).expanduser().absolute()
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} exists already, and export overwrites nothing; remove it, or give another --out")
    write = _prepare(folder, format, out, root)

    out.parent.mkdir(parents=True, exist_ok=True)
    with writing_to(out), tempfile.TemporaryDirectory(prefix=".export-", dir=out.parent) as temporary:
        staging = Path(temporary) / "whole"
        staging.mkdir()
        write(staging)
        staging.replace(out)
    say(f"{format}: {out}")
    return out


def _prepare(folder: Path, format: FormatName, out: Path, root: str | Path | None) -> Callable[[Path], None]:
    """Read and check all that the format needs. Return what writes it into a folder."""
    if format == "folders":
        return partial(write_links, plan_links(folder, root, out))
    model = ClusterModel.load(folder)
    if model.encoder is None:
        raise InputError(f"{folder} was made from embeddings, and has no encoder to export")
    if format == "onnx":
        warn_of_new_labels(folder, model)
        return partial(write_onnx, model, model.encoder, read_names(folder, len(model.centroids)))
    return partial(write_encoder, model.encoder, model.reading, training=describe_training(folder))
