"""Which names in a stored file may be imported and called, since a run may be someone else's.

A name is imported only if it is on this list:

- ours, or in `torch.optim` or `torch.nn`
- typed by the user, in this process
- in a module of the user's own: one that is not installed, and did not come in the opened folder
- allowed in the variable EQUIPART_TRUST, which also skips the next check

It is called only if it is the kind of class or function that its place in the config needs.
"""

import importlib.util
import inspect
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from torch import nn

from equipart.common.nested import walk
from equipart.common.targets import OWN_PACKAGES, resolve_target, resolved_names, top_level
from equipart.errors import InputError

TRUST_VARIABLE = "EQUIPART_TRUST"
_TRUSTED_PREFIXES = (*(f"{package}." for package in OWN_PACKAGES), "torch.optim.", "torch.nn.")
_INSTALL_FOLDERS = {"site-packages", "dist-packages"}
# With these, transformers and the libraries built on it run code that comes with a model.
_REMOTE_CODE_OPTIONS = ("trust_remote_code", "allow_all_kernels", "use_kernels")


def check_stored_target(name: object, base: type, folder: Path | None) -> None:
    """Refuse a `name` from `folder` unless it is a subclass of `base`, or a function that may return one."""
    if _is_trusted(name):
        return
    target = _import_stored(str(name), folder)
    if not (issubclass(target, base) if inspect.isclass(target) else _may_return(target, base)):
        raise _refusal(name, folder, f"is neither a {base.__name__} class nor a function of yours that returns one")


def check_stored_encoder(name: str, options: Mapping[str, Any], folder: Path | None) -> None:
    """Refuse an architecture from `folder` that would run code of its choosing. Building it checks a class's kind."""
    library, _, path = name.partition(":")
    if library == "class":
        _check_stored_module(path, folder)
    check_encoder_options(name, options, folder)


def check_encoder_options(name: str, options: Mapping[str, Any], folder: Path | None) -> None:
    """Refuse `options` from `folder` that would make the encoder `name` run other code."""
    check_nested_targets(dict(options), folder)
    for key, value in walk(dict(options)):
        if _may_run_code(key, value, folder) and not _is_trusted(key):
            raise _refusal(key, folder, f"is set to {value} and may make the encoder {name} run other code")


def check_nested_targets(arguments: Any, folder: Path | None) -> None:
    """equipart calls no `_target_` among a class's arguments, but a user's class may pass it to Hydra."""
    for key, name in walk(arguments):
        if key != "_target_" or name is None or _is_trusted(name):
            continue
        target = _import_stored(str(name), folder)
        if not ((inspect.isclass(target) and issubclass(target, nn.Module)) or _is_users_code(target)):
            raise _refusal(name, folder, "is neither a Module class nor code of yours")


def _check_stored_module(name: str, folder: Path | None) -> None:
    """Refuse a `name` from `folder` that is not on the list. Imports nothing."""
    if _is_trusted(name):
        return
    parts = name.replace(":", ".").split(".")
    if not all(part.isidentifier() for part in parts) or "__main__" in parts[1:]:
        raise _refusal(name, folder, "is not the name of a class or function")
    if parts[0] in sys.stdlib_module_names:
        raise _refusal(name, folder, "is part of Python itself")
    is_listed = ".".join(parts).startswith(_TRUSTED_PREFIXES) or name in resolved_names
    for path, is_loaded in _locate_modules(parts):
        if folder is not None and not is_loaded and _is_foreign(path, folder):
            raise _refusal(name, folder, f"would run code from that folder, {path}")
        if is_installed(path) and not is_listed:
            raise _refusal(name, folder, f"is in the installed package {parts[0]}")


def _is_trusted(name: object) -> bool:
    """Whether the user has allowed `name`."""
    return bool(name) and name in os.environ.get(TRUST_VARIABLE, "").split(",")


def _is_foreign(path: Path, folder: Path) -> bool:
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


def is_installed(path: Path) -> bool:
    return bool(_INSTALL_FOLDERS & set(path.parts))


def _is_users_code(target: Any) -> bool:
    """Whether `target` was defined in a file or a notebook of the user's, and not merely imported there."""
    package = _package_of(target)
    if package in OWN_PACKAGES or package in sys.stdlib_module_names or package not in sys.modules:
        return False
    module = sys.modules[package]
    return any(not is_installed(Path(path)) for path in getattr(module, "__path__", [getattr(module, "__file__", "")]))


def _refusal(name: object, folder: Path | None, reason: str) -> InputError:
    origin = folder or "a stored encoder"
    return InputError(f"{origin} names {name}, which {reason}. If you trust it, set {TRUST_VARIABLE}={name}")


def _import_stored(name: str, folder: Path | None) -> Any:
    _check_stored_module(name, folder)
    try:
        return resolve_target(name)
    except (ImportError, AttributeError) as error:
        raise InputError(
            f"{folder or 'a stored encoder'} needs {name}, which cannot be imported: {error}. "
            "Install its module, or start from the folder that has it"
        ) from error


def _locate_modules(parts: list[str]) -> Iterator[tuple[Path, bool]]:
    """The file or folder of each module in a dotted name, and whether that module has been imported."""
    if parts[0] in sys.modules:
        spec = sys.modules[parts[0]].__spec__
    else:
        spec = importlib.util.find_spec(parts[0]) or PathFinder.find_spec(parts[0], [str(Path.cwd())])
    for depth in range(1, len(parts) + 1):
        if spec is None:
            return
        folders = list(spec.submodule_search_locations or [])
        for path in [spec.origin] if spec.origin else folders:
            yield Path(path), ".".join(parts[:depth]) in sys.modules
        spec = PathFinder.find_spec(parts[depth], folders) if depth < len(parts) else None


def _package_of(target: Any) -> str:
    while isinstance(target, partial):
        target = target.func
    return top_level(str(getattr(target, "__module__", None)))


def _may_run_code(key: str, value: Any, folder: Path | None) -> bool:
    """Whether an encoder's option asks for remote code, for pickles, or for a file that came with `folder`."""
    runs_remote_code = key in _REMOTE_CODE_OPTIONS and bool(value)
    allows_pickles = key == "weights_only" and not value
    # transformers takes `owner/repository` for a kernel to download. A model of several parts has its own under "".
    is_hub_kernel = ("_implementation" in key or key == "") and "/" in str(value)
    # A constructor may unpickle the file that it is given. transformers never reads its `_name_or_path`.
    is_file = isinstance(value, str) and key != "_name_or_path" and os.path.exists(value)  # noqa: PTH110 (long text)
    is_foreign_file = is_file and folder is not None and _is_foreign(Path(value), folder)
    return runs_remote_code or allows_pickles or is_hub_kernel or is_foreign_file


def _may_return(function: Callable[..., Any], base: type) -> bool:
    """One of our functions must say that it returns a `base`. One of the user's must not say otherwise."""
    is_users = _is_users_code(function)
    if not is_users and _package_of(function) not in OWN_PACKAGES:
        return False
    try:
        declared = inspect.signature(function, eval_str=True).return_annotation
    except NameError:  # a type that is imported only under TYPE_CHECKING
        declared = Any
    except (TypeError, ValueError):  # not a function
        return False
    if inspect.isclass(declared) and declared not in (Any, inspect.Signature.empty):
        return issubclass(declared, base)
    return is_users and declared is not None
