"""Which code a run was trained with, so that a resume can tell that it changed, and `status` that two runs differ."""

import ast
import hashlib
import importlib.util
import inspect
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

from equipart.common.targets import OWN_PACKAGES, resolve_target, top_level
from equipart.storage.trust import is_installed
from equipart.training.config.settings import Settings

_OWN_METHODS = ("equipart.methods.", "equipart.assign")  # the part of equipart that defines a built-in method
_LIBRARIES = {"torch", "torchvision", "timm", "transformers", *sys.stdlib_module_names}


def code_hashes(settings: Settings) -> dict[str, str]:
    """A hash of all of equipart, and one of the source of each part that shapes the steps, by its section."""
    encoder = settings.config["encoder"]
    name = str(encoder.get("name"))
    encoder_class = encoder.get("_target_") or (name.removeprefix("class:") if name.startswith("class:") else None)
    parts = {
        "method": settings.method,
        "encoder": encoder_class and resolve_target(encoder_class),
        "augment": settings.augment,
        "optim": settings.optim._target_ and resolve_target(settings.optim._target_),
    }
    hashes = {"equipart": _hash_of_equipart()}
    for section, target in parts.items():
        if target and (sources := _sources_of(target)):
            hashes[section] = _hash([text for _, text in sorted(sources.items())])
    return hashes


@cache
def _hash_of_equipart() -> str:
    folders = [Path(sys.modules[name].__path__[0]) for name in OWN_PACKAGES]
    return _hash([path.read_bytes() for folder in folders for path in sorted(folder.rglob("*.py"))])


def _hash(parts: list[Any]) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:10]


def _sources_of(target: Any) -> dict[str, str]:
    """The code of the modules that define `target` and its bases, and of those beside them that they import."""
    while isinstance(target, partial):
        target = target.func
    sources: dict[str, str] = {}
    for each in inspect.getmro(target) if inspect.isclass(target) else [target]:
        name = str(getattr(each, "__module__", None))
        file = getattr(sys.modules.get(name), "__file__", None)  # A notebook has none.
        if file and top_level(name) not in _LIBRARIES:
            path = Path(file)
            root = path.parents[name.count(".") + (path.stem == "__init__")]
            _read_module(name, path, root, sources)
    return sources


def _read_module(name: str, path: Path, root: Path, sources: dict[str, str]) -> None:
    """Add the module to `sources`, with those under `root` that it imports. Nothing is imported to find them."""
    is_own = top_level(name) in OWN_PACKAGES
    if name in sources or (is_own and not name.startswith(_OWN_METHODS)):
        return
    with suppress(OSError, SyntaxError, ValueError, ImportError):  # no source, or that of an import that never runs
        package = name if path.stem == "__init__" else name.rpartition(".")[0]
        sources[name], imports = _parse(path.read_bytes())
        for written in imports:
            imported = importlib.util.resolve_name(written, package)
            is_other_package = top_level(imported) != top_level(name)
            if is_other_package and (is_own or is_installed(root) or top_level(imported) in OWN_PACKAGES):
                continue
            stem = root.joinpath(*imported.split("."))
            for file in filter(Path.is_file, [stem / "__init__.py", stem.with_suffix(".py")]):
                _read_module(imported, file, root, sources)


@cache
def _parse(source: bytes) -> tuple[str, list[str]]:
    """The code without its comments, docstrings and layout, and the names of what it imports."""
    tree = ast.parse(source)
    imports = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imports += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = "." * node.level + (node.module or "")
            imports += [module, *(f"{module}{'.' if node.module else ''}{alias.name}" for alias in node.names)]
    return " ".join(_words(tree)), imports


def _words(node: Any) -> Iterator[str]:
    """Like `ast.dump`, but without the empty fields, in which Python's versions differ."""
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
        return
    if isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'":  # It only starts the run.
        return
    if isinstance(node, ast.AST):
        yield type(node).__name__
        for field, value in ast.iter_fields(node):
            if value not in (None, []):
                yield f"{field}("
                for child in value if isinstance(value, list) else [value]:
                    yield from _words(child)
                yield ")"
    else:
        yield repr(node)
