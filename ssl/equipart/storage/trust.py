"""Checking the names in a stored file before they are imported or called, since a run may be someone else's.

What is installed, and what lies in the working folder, is the user's. What lies in the opened folder is not.
docs/extending.md states the rules.
"""

import importlib.util
import inspect
import os
import sys
from collections.abc import Callable, Iterator
from functools import cache, partial
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from torch import nn

from equipart.common.targets import OWN_PACKAGES, resolve_target, top_level
from equipart.errors import InputError

TRUST_VARIABLE = "EQUIPART_TRUST"
_INSTALL_FOLDERS = {"site-packages", "dist-packages"}


def check_stored_target(name: object, base: type, folder: Path | None) -> None:
    """Refuse a `name` from `folder` unless it is a subclass of `base`, or a user's function that may return one."""
    if is_trusted(name):
        return
    target = _import_stored(str(name), folder)
    if inspect.isclass(target):
        is_allowed = issubclass(target, base)
    else:
        is_allowed = is_written_for_equipart(target) and _may_return(target, base)
    if not is_allowed:
        raise refusal(name, folder, f"is neither a {base.__name__} class nor a function of yours that returns one")


def check_nested_targets(arguments: Any, folder: Path | None) -> None:
    """equipart calls no `_target_` among a class's arguments, but a user's class may pass it to Hydra."""
    for key, name in walk(arguments):
        if key != "_target_" or name is None or is_trusted(name):
            continue
        target = _import_stored(str(name), folder)
        is_module = inspect.isclass(target) and issubclass(target, nn.Module)
        is_users = is_written_for_equipart(target) and _package_of(target) not in OWN_PACKAGES
        if not (is_module or is_users):
            raise refusal(name, folder, "is neither a Module class nor code of yours")


def check_stored_module(name: str, folder: Path | None) -> None:
    """Refuse a `name` from `folder` whose import would run a file in it, or a program. Imports nothing."""
    if is_trusted(name):
        return
    parts = name.replace(":", ".").split(".")
    if not all(part.isidentifier() for part in parts) or "__main__" in parts[1:]:
        raise refusal(name, folder, "is not the name of a class or function")
    if parts[0] in sys.stdlib_module_names:
        raise refusal(name, folder, "is part of Python itself")
    for path in _paths_to_import(parts):
        if folder is not None and is_foreign(path, folder):
            raise refusal(name, folder, f"would run code from that folder, {path}")


def is_trusted(name: object) -> bool:
    """Whether the user has vouched for `name`."""
    return bool(name) and name in os.environ.get(TRUST_VARIABLE, "").split(",")


def is_foreign(path: Path, folder: Path) -> bool:
    """Whether `path` came with `folder`. This Python's own files did not, nor those that PYTHONPATH names there."""
    folder = folder.resolve()
    if (folder / "job.json").exists():  # A sweep's run comes with the whole sweep.
        folder = folder.parent
    search_path = [sys.prefix, *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    roots = [Path(entry).resolve() for entry in search_path if Path(entry).is_absolute()]
    chosen = [root for root in roots if root.is_relative_to(folder)]
    for place in (path.parent.resolve() / path.name, path.resolve()):  # a link, and where it leads
        if place.is_relative_to(folder) and not any(place.is_relative_to(root) for root in chosen):
            return True
    return False


def refusal(name: object, folder: Path | None, reason: str) -> InputError:
    origin = folder or "a stored encoder"
    return InputError(f"{origin} names {name}, which {reason}. If you trust it, set {TRUST_VARIABLE}={name}")


def walk(node: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Every plain value in nested dicts and lists, with the innermost key above it."""
    if isinstance(node, dict):
        for child_key, child in node.items():
            yield from walk(child, str(child_key))
    elif isinstance(node, list | tuple):
        for child in node:
            yield from walk(child, key)
    else:
        yield key, node


def _import_stored(name: str, folder: Path | None) -> Any:
    check_stored_module(name, folder)
    try:
        return resolve_target(name)
    except (ImportError, AttributeError) as error:
        raise InputError(
            f"{folder or 'a stored encoder'} needs {name}, which cannot be imported: {error}. "
            "Install its module, or start from the folder that has it"
        ) from error


def _paths_to_import(parts: list[str]) -> Iterator[Path]:
    """The files and package folders that the import of a dotted name would load, apart from those already loaded."""
    if parts[0] in sys.modules:
        spec = sys.modules[parts[0]].__spec__
    else:
        spec = importlib.util.find_spec(parts[0]) or PathFinder.find_spec(parts[0], [str(Path.cwd())])
    for depth in range(1, len(parts) + 1):
        if spec is None:
            return
        folders = list(spec.submodule_search_locations or [])
        if ".".join(parts[:depth]) not in sys.modules:
            yield from map(Path, [spec.origin] if spec.origin else folders)
        spec = PathFinder.find_spec(parts[depth], folders) if depth < len(parts) else None


def is_written_for_equipart(target: Any) -> bool:
    """Whether `target` is in a file of the user's, or in an installed package that mentions equipart."""
    package = _package_of(target)
    if package in sys.stdlib_module_names or package not in sys.modules:
        return False
    module = sys.modules[package]
    files = [Path(path) for path in getattr(module, "__path__", [getattr(module, "__file__", "")])]
    return any(not is_installed(path) or _mentions_equipart(path) for path in files)


def is_installed(path: Path) -> bool:
    return bool(_INSTALL_FOLDERS & set(path.parts))


@cache
def _mentions_equipart(path: Path) -> bool:
    files = path.rglob("*.py") if path.is_dir() else [path]
    return any(b"equipart" in file.read_bytes() for file in files)


def _package_of(target: Any) -> str:
    """Where `target` was defined, which is not where its name says if that module merely imported it."""
    while isinstance(target, partial):
        target = target.func
    return top_level(str(getattr(target, "__module__", None)))


def _may_return(function: Callable[..., Any], base: type) -> bool:
    """A user's function need not say what it returns, but must not say that it is something else."""
    try:
        declared = inspect.signature(function, eval_str=True).return_annotation
    except NameError:  # a type that is imported only under TYPE_CHECKING
        declared = Any
    except (TypeError, ValueError):  # not a function
        return False
    if declared is None:
        return False
    if inspect.isclass(declared) and declared not in (Any, inspect.Signature.empty):
        return issubclass(declared, base)
    return _package_of(function) not in OWN_PACKAGES
