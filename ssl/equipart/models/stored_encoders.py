"""What a stored file may ask of an encoder's class or library."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from equipart.common.trust import check_nested_targets, check_stored_module, is_foreign, is_trusted, refusal, walk

# With these, transformers and the libraries built on it run code that comes with a model.
_REMOTE_CODE_OPTIONS = ("trust_remote_code", "allow_all_kernels", "use_kernels")


def check_stored_encoder(name: str, options: Mapping[str, Any], folder: Path | None) -> None:
    """Refuse an architecture from `folder` that would run code of its choosing. `make_backbone` checks the class."""
    library, _, path = name.partition(":")
    if library == "class":
        check_stored_module(path, folder)
    check_nested_targets(dict(options), folder)
    for key, value in _risky_options(dict(options), folder):
        if not is_trusted(key):
            raise refusal(key, folder, f"is set to {value} and may make the encoder {name} run other code")


def _risky_options(options: dict[str, Any], folder: Path | None) -> list[tuple[str, Any]]:
    risky = []
    for key, value in walk(options):
        runs_remote_code = key in _REMOTE_CODE_OPTIONS and bool(value)
        allows_pickles = key == "weights_only" and not value
        # transformers takes `owner/repository` for a kernel to download. A model of several parts has its own under "".
        is_hub_kernel = ("_implementation" in key or key == "") and "/" in str(value)
        if runs_remote_code or allows_pickles or is_hub_kernel or _names_foreign_file(key, value, folder):
            risky.append((key, value))
    return risky


def _names_foreign_file(key: str, value: Any, folder: Path | None) -> bool:
    """A constructor may unpickle the file that it is given. transformers never reads its `_name_or_path`."""
    if folder is None or not isinstance(value, str) or key == "_name_or_path":
        return False
    return os.path.exists(value) and is_foreign(Path(value), folder)  # noqa: PTH110 (Path fails on long text)
