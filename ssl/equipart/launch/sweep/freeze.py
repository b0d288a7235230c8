"""Snapshots the code into a sweep's folder, so that later edits do not affect its jobs."""

import hashlib
import importlib.util
import itertools
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

from equipart.common.console import warn
from equipart.common.targets import OWN_PACKAGES, make_importable, top_level
from equipart.storage.trust import is_installed
from equipart.training.config.request import CONFIG_DIR

CODE_FOLDER = "code"


def freeze(sweep_dir: Path, targets: Iterable[str]) -> Path:
    """Copy equipart, its YAML files and the user's modules that `targets` name. Return the folder for PYTHONPATH."""
    files = _read_tree(CONFIG_DIR, "equipart/conf") | _read_module("equipart") | _read_module("equipart_data")
    for name in _find_user_modules(set(map(top_level, targets))):
        files |= _read_module(name)
    digest = hashlib.sha256()
    for name, content in sorted(files.items()):
        digest.update(f"{name} {len(content)} ".encode() + content)
    version = digest.hexdigest()[:10]
    for number in itertools.count(1):
        folder = sweep_dir / CODE_FOLDER / (version if number == 1 else f"{version}-{number}")
        if not folder.exists():
            _write_snapshot(folder, files)
            break
        if _holds_exactly(folder, files):
            for compiled in list(folder.rglob("__pycache__")):  # Python would run these in place of the checked files.
                for path in compiled.iterdir():
                    path.unlink(missing_ok=True)
            break
        warn(f"{folder} was changed after it was written, so it is left as it is and not used")
    return folder


def _write_snapshot(folder: Path, files: dict[str, bytes]) -> None:
    folder.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder.parent) as temporary:
        partial = Path(temporary, "whole")
        for name, content in files.items():
            (partial / name).parent.mkdir(parents=True, exist_ok=True)
            (partial / name).write_bytes(content)
        partial.rename(folder)


def _holds_exactly(folder: Path, files: dict[str, bytes]) -> bool:
    """The folder's name proves nothing: the sweep may be someone else's, or the user may have edited the snapshot."""
    paths = [folder, *folder.rglob("*")]
    if any(path.is_symlink() for path in paths):
        return False
    sources = [path for path in paths if path.is_file() and path.parent.name != "__pycache__"]
    return {str(path.relative_to(folder)): path.read_bytes() for path in sources} == files


def _find_user_modules(names: set[str]) -> set[str]:
    """Those of `names` that are not installed packages, plus their sibling modules, which they may import."""
    roots = set()
    for name in names - set(OWN_PACKAGES) - sys.stdlib_module_names:
        make_importable(name)
        roots |= {path.parent for path in _locate(name) if not is_installed(path)}
    found = set()
    for root in roots:
        for sibling in root.iterdir():
            # A folder may be a data set, so it counts only if it has been imported.
            is_code = sibling.suffix == ".py" or sibling.name in sys.modules
            if is_code and any(path.parent == root for path in _locate(sibling.stem)):
                found.add(sibling.stem)
    return found


def _locate(name: str) -> list[Path]:
    """The file or the folders from which Python would import the top-level module `name`."""
    if not name.isidentifier() or name == "__main__":
        return []
    spec = importlib.util.find_spec(name)
    if spec is None:
        return []
    if spec.submodule_search_locations:
        paths = [Path(folder) for folder in spec.submodule_search_locations]
    elif spec.origin and spec.has_location:
        paths = [Path(spec.origin)]
    else:
        return []
    return [path.parent.resolve() / path.name for path in paths]


def _read_module(name: str) -> dict[str, bytes]:
    files = {}
    for path in _locate(name):
        if path.is_file():
            files[path.name] = path.read_bytes()
        elif (path / "__init__.py").exists():
            files |= _read_tree(path, name)
        else:  # A namespace package: copy only its code.
            files |= _read_tree(path, name, "*.py")
    return files


def _read_tree(folder: Path, prefix: str, pattern: str = "*") -> dict[str, bytes]:
    files = {}
    for path in folder.rglob(pattern):
        relative = path.relative_to(folder)
        is_hidden = any(part.startswith((".", "__pycache__")) for part in relative.parts)
        if path.is_file() and not is_hidden:
            files[f"{prefix}/{relative}"] = path.read_bytes()
    return files
