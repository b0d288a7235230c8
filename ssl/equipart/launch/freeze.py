"""A copy of the code inside a sweep's folder, so that later edits cannot reach its jobs."""

import hashlib
import importlib.util
import shutil
import site
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path

from equipart.training.request import CONFIG_DIR

CODE_FOLDER = "code"


def freeze(sweep_dir: Path, targets: Iterable[str]) -> Path:
    """Copy equipart, its YAML files and the user's modules behind `targets`. Return the folder for PYTHONPATH."""
    files = _tree(CONFIG_DIR, "equipart/conf") | _module_files("equipart") | _module_files("equipart_data")
    for name in _users_modules({target.replace(":", ".").partition(".")[0] for target in targets}):
        files |= _module_files(name)
    digest = hashlib.sha256()
    for name, content in sorted(files.items()):
        digest.update(f"{name} {len(content)} ".encode() + content)
    folder = sweep_dir / CODE_FOLDER / digest.hexdigest()[:10]
    if not folder.exists():
        partial = folder.with_name(".partial")
        shutil.rmtree(partial, ignore_errors=True)
        for name, content in files.items():
            (partial / name).parent.mkdir(parents=True, exist_ok=True)
            (partial / name).write_bytes(content)
        partial.rename(folder)
    return folder


def _users_modules(named: set[str]) -> set[str]:
    """The `named` modules that are not installed, and what lies beside them and they may import."""
    installed = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    roots = {path.parent for name in named - {"equipart", "equipart_data"} for path in _locations(name)}
    found = set()
    for root in roots:
        if not any(root.is_relative_to(Path(folder).resolve()) for folder in installed):
            # An unused folder may be a data set, so of folders only those already imported count.
            names = [path.stem for path in root.iterdir() if path.suffix == ".py" or path.name in sys.modules]
            found |= {name for name in names if any(path.parent == root for path in _locations(name))}
    return found


def _locations(name: str) -> list[Path]:
    """The file or the folders from which Python would import the top-level module `name`."""
    spec = importlib.util.find_spec(name) if name.isidentifier() and name != "__main__" else None
    if spec is None:
        return []
    places = spec.submodule_search_locations or ([spec.origin] if spec.origin and spec.has_location else [])
    return [Path(place).parent.resolve() / Path(place).name for place in places]


def _module_files(name: str) -> dict[str, bytes]:
    files = {}
    for path in _locations(name):
        if path.is_file():
            files[path.name] = path.read_bytes()
        else:
            files |= _tree(path, name, "*" if (path / "__init__.py").exists() else "*.py")
    return files


def _tree(folder: Path, prefix: str, pattern: str = "*") -> dict[str, bytes]:
    paths = [path.relative_to(folder) for path in folder.rglob(pattern) if path.is_file()]
    return {
        f"{prefix}/{path}": (folder / path).read_bytes()
        for path in paths
        if not any(part.startswith((".", "__pycache__")) for part in path.parts)
    }
