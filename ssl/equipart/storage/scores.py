"""The files in which `equipart eval` keeps a run's scores, and whether they still hold. Free of torch, for `status`."""

import hashlib
import itertools
import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from equipart.errors import InputError
from equipart.storage.records import MODEL_FILE, read_record
from equipart.storage.result_folder import PRIVATE_FOLDER

SCORES = ("acc", "nmi", "ami", "ari", "knn", "linear")
RUN_SCORES_FILE = "eval.json"

_SCORES_FILE = re.compile(r"eval(_.*_[0-9a-f]{8})?\.json")  # not a copy that was kept aside
_MAX_HEADER_BYTES = 100_000_000  # as in safetensors
_MAX_STAMPED_FILES = 20_000


def list_score_files(run_dir: Path) -> list[Path]:
    return sorted(path for path in run_dir.glob("eval*.json") if _SCORES_FILE.fullmatch(path.name))


def read_scores(path: Path) -> dict[str, Any]:
    """Empty if the file is missing or unusable."""
    with suppress(InputError, OSError):
        return read_record(path)
    return {}


def read_weights_checksum(run_dir: Path, summary: dict[str, Any]) -> str | None:
    """The checksum that the run's present networks were stored with: those of its results, or of its checkpoint."""
    paths = sorted(run_dir.glob("checkpoints/step_*.safetensors"), reverse=True)
    if "clusters" in summary:
        paths.insert(0, run_dir / MODEL_FILE)
    for path in paths:
        with suppress(OSError, ValueError, LookupError, TypeError), path.open("rb") as file:
            size = min(int.from_bytes(file.read(8), "little"), _MAX_HEADER_BYTES)
            return str(json.loads(file.read(size))["__metadata__"]["checksum"])
    return None


def stamp_source(source: str) -> str | None:
    """A quick sign that local data may have changed, from the sizes and times of its first files. None if not here."""
    path = Path(source)
    if not (path.is_absolute() and os.access(path, os.R_OK)):
        return None
    digest = hashlib.sha256()
    for file in itertools.islice(_list_files(path) if path.is_dir() else [path], _MAX_STAMPED_FILES):
        with suppress(OSError):
            status = file.stat()
            digest.update(repr((str(file), status.st_size, status.st_mtime_ns)).encode())
    return digest.hexdigest()[:16]


def _list_files(folder: Path) -> Iterator[Path]:
    """In a fixed order, and without hidden files and our results, which may lie beside the data."""
    seen: set[str] = set()
    for parent, folders, files in os.walk(folder, followlinks=True):
        real = os.path.realpath(parent)
        if real in seen or (PRIVATE_FOLDER in folders and seen):
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        yield from (Path(parent, name) for name in sorted(files) if not name.startswith("."))
