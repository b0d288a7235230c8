"""Importing the function or class that a `_target_` names."""

import importlib.util
import pkgutil
import re
import sys
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

OWN_PACKAGES = ("equipart", "equipart_data")

resolved_names: set[str] = set()  # The user typed each, or it has passed the checks in `storage/trust.py`.


def resolve_target(name: str) -> Any:
    """Import `name`, from an installed package or else from the working folder."""
    make_importable(top_level(name))
    target = pkgutil.resolve_name(name)
    resolved_names.add(name)
    return target


def top_level(name: str) -> str:
    """`mine` for `mine.nets.Small` and for `mine:Small`."""
    return re.split("[.:]", name)[0]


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
