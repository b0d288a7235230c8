"""`equipart export`, and its format `folders`. The formats `encoder` and `onnx` are in `clusters/export/`."""

import itertools
import os
import re
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Literal, get_args

from equipart.clusters.commands.options import check_choice
from equipart.clusters.export.networks import write_encoder, write_onnx
from equipart.clusters.folder.tables import Names, read_named_table, read_names
from equipart.clusters.model import ClusterModel
from equipart.common.console import say, warn
from equipart.errors import InputError
from equipart.storage.files import writing_to
from equipart.storage.records import read_summary

FormatName = Literal["encoder", "onnx", "folders"]

_MAX_STEM_BYTES = 220  # A file name may have 255.
_UNFIT_FOR_FOLDERS = re.compile(r'[\x00-\x1f/\\:*?"<>|]|^\.|[. ]$')  # on Linux or on Windows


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
        return partial(_write_links, _plan_links(folder, root, out))
    model = ClusterModel.load(folder)
    if model.encoder is None:
        raise InputError(f"{folder} was made from embeddings, and has no encoder to export")
    if format == "onnx":
        return partial(write_onnx, model, model.encoder, read_names(folder, len(model.centroids)))
    return partial(write_encoder, model.encoder, model.reading)


def _plan_links(folder: Path, root: str | Path | None, out: Path) -> dict[Path, Path]:
    """Each link, relative to `out`, and the image that it points to."""
    rows, names, _ = read_named_table(folder)
    summary = read_summary(folder, strict=False)
    root = root or summary.get("root")
    if root is None:
        raise InputError(f"the images of {folder} are not files, so there is nothing to link to")
    root = Path(root).expanduser().absolute()

    images = []
    for image_id, cluster in rows:
        if path := _find_file(root, image_id):
            images.append((path, cluster))
    if not images:
        raise InputError(f"none of the images is in {root}; if they have moved, say where with --root")
    if len(images) < len(rows):
        warn(f"{len(rows) - len(images):,} of {len(rows):,} images are no longer in {root}, and get no link")
    if out.resolve().is_relative_to(root.resolve()) and summary.get("source") == str(root):
        raise InputError(f"{out} lies inside the source, where the links would count as images; give another --out")
    folders = _name_folders({cluster for _, cluster in images}, names)
    return _name_links([(path, folders[cluster]) for path, cluster in images])


def _write_links(links: dict[Path, Path], folder: Path) -> None:
    for link, target in links.items():
        (folder / link).parent.mkdir(exist_ok=True)
        (folder / link).symlink_to(target)


def _name_folders(clusters: set[int], names: Names) -> dict[int, str]:
    """Each cluster's name, as far as a folder can have it, or else its number. Only equal names share a folder."""
    digits = len(str(max(clusters)))
    folders = {cluster: f"{cluster:0{digits}}" for cluster in clusters - names.by_cluster.keys()}
    taken = set(folders.values())
    by_name: dict[str, str] = {}
    for cluster, name in sorted(names.by_cluster.items()):
        if name not in by_name:
            stem = _UNFIT_FOR_FOLDERS.sub("_", name.encode()[:_MAX_STEM_BYTES].decode(errors="ignore"))
            numbered = (f"{stem}~{number}" for number in itertools.count(2))
            by_name[name] = next(each for each in itertools.chain([stem], numbered) if each.casefold() not in taken)
            taken.add(by_name[name].casefold())
        folders[cluster] = by_name[name]
    return folders


def _name_links(images: list[tuple[Path, str]]) -> dict[Path, Path]:
    """`FOLDER/NAME` for each (image, folder). A repeated name gets `~2`, `~3` and so on."""
    links = {}
    counts: dict[str, int] = {}  # by case-folded name, since some file systems ignore case
    for path, folder in images:
        short_stem = os.fsdecode(os.fsencode(path.stem)[:_MAX_STEM_BYTES])
        stem = f"{folder}/{short_stem}"
        name = f"{stem}{path.suffix}"
        key = name.casefold()
        while name.casefold() in counts:
            counts[key] += 1
            name = f"{stem}~{counts[key]}{path.suffix}"
        counts[name.casefold()] = 1
        links[Path(name)] = path
    return links


def _find_file(root: Path, image_id: str) -> Path | None:
    r"""An id spells a byte that is not UTF-8 as `\xe9`."""
    unescaped = re.sub(r"\\x([89a-f][0-9a-f])", lambda match: chr(0xDC00 + int(match[1], 16)), image_id)
    for name in (image_id, unescaped):
        if (root / name).is_file():
            return root / name
    return None
