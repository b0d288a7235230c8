"""The format `folders`: a folder of symbolic links for each cluster or name."""

import itertools
import os
import re
from pathlib import Path

from equipart.clusters.folder.tables import Names, read_named_table
from equipart.common.console import warn
from equipart.errors import InputError
from equipart.storage.records import read_summary

_MAX_STEM_BYTES = 220  # A file name may have 255.
_UNFIT_FOR_FOLDERS = re.compile(r'[\x00-\x1f/\\:*?"<>|]|^\.|[. ]$')  # on Linux or on Windows


def plan_links(folder: Path, root: str | Path | None, out: Path) -> dict[Path, Path]:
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


def write_links(links: dict[Path, Path], folder: Path) -> None:
    for link, target in links.items():
        (folder / link).parent.mkdir(exist_ok=True)
        (folder / link).symlink_to(target)


def _name_folders(clusters: set[int], names: Names) -> dict[int, str]:
    """Each cluster's name, as far as a folder can have it, or else its number. Only equal names share a folder."""
    digits = len(str(max(clusters)))
    folders = {cluster: f"{cluster:0{digits}}" for cluster in clusters - names.keys()}
    taken = set(folders.values())
    by_name: dict[str, str] = {}
    for cluster, name in sorted(names.items()):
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
