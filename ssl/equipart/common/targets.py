"""Importing the function or class that a `_target_` names."""

import importlib.util
import pkgutil
import re
import sys
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

OWN_PACKAGES = ("equipart", "equipart_data")

# A name under one of the public packages, by way of an internal module.
_INTERNAL_PATH = re.compile(r"(?P<package>equipart_data|equipart\.\w+)(\.\w+)+[.:](?P<name>\w+)")


def resolve_target(path: str) -> Any:
    """Import `path`, from an installed package or else from the working folder.

    A public name is found even if the internal module in `path` has moved, since stored configs may hold such paths:
    `equipart_data.folder.load_folder` gives `equipart_data.load_folder`.
    """
    make_importable(top_level(path))
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        match = _INTERNAL_PATH.fullmatch(path)
        if match is None:
            raise
        package = pkgutil.resolve_name(match["package"])
        if match["name"] not in getattr(package, "__all__", ()):
            raise
        return getattr(package, match["name"])


def top_level(path: str) -> str:
    """`mine` for `mine.nets.Small` and for `mine:Small`."""
    return re.split("[.:]", path)[0]


def add_working_folder() -> None:
    """Let Python import from the working folder, after all installed packages."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))


def make_importable(module: str) -> None:
    """Add the working folder only if `module` is there and nowhere else: it may be someone else's run."""
    if not module.isidentifier() or module in sys.modules or importlib.util.find_spec(module):
        return
    if PathFinder.find_spec(module, [str(Path.cwd())]):
        add_working_folder()
