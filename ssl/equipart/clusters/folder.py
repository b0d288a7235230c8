"""The output folder of `cluster`. New results are written beside the old ones, which they replace only when whole."""

import json
import shutil
from pathlib import Path
from typing import Any

from equipart.clusters.model import MODEL_FILE
from equipart.clusters.store import EMBEDDINGS_FILE, read_stored
from equipart.errors import InputError
from equipart.files import lock_folder

FORMAT_VERSION = 1  # of the folder's layout, kept in summary.json
SUMMARY_FILE = "summary.json"
KIND = "clusters"
_RESULTS = ("clusters.csv", "skipped.csv", "duplicates.csv", "report.html", MODEL_FILE, SUMMARY_FILE)


class OutputFolder:
    """For rank 0 alone. Holds the lock until `close`."""

    def __init__(self, path: Path, *, embeds: bool) -> None:
        self.path, self.staging = path, path / ".staging"
        if path.exists() and not path.is_dir():
            raise InputError(f"--out {path} is a file, and must be a folder")
        self._check_replaceable(embeds)
        path.mkdir(parents=True, exist_ok=True)
        self._lock = lock_folder(path)
        shutil.rmtree(self.staging, ignore_errors=True)
        self.staging.mkdir()

    def commit(self) -> None:
        """Renames need no space. The summary goes last, so that a new one means that all is new."""
        for staged in sorted(self.staging.iterdir(), key=lambda path: path.name == SUMMARY_FILE):
            staged.replace(self.path / staged.name)

    def close(self) -> None:
        shutil.rmtree(self.staging, ignore_errors=True)
        self._lock.close()

    def _check_replaceable(self, embeds: bool) -> None:
        summary = read_summary(self.path)
        is_ours = summary.get("kind") == KIND or self.staging.is_dir()
        if (self.path / "config.yaml").exists() and summary and not is_ours:
            raise InputError(f"{self.path} holds a training run; give it as --encoder, and another folder as --out")
        foreign = [] if is_ours else [name for name in _RESULTS if (self.path / name).exists()]
        embeddings = self.path / EMBEDDINGS_FILE
        if embeds and embeddings.exists() and not summary.get("encoder") and read_stored(embeddings) is None:
            foreign.append(EMBEDDINGS_FILE)
        if foreign:
            raise InputError(f"{self.path / foreign[0]} is not from `cluster` and would be lost; use another --out")
        if not embeds and summary.get("encoder"):
            raise InputError(f"{self.path} holds clusters of images, whose encoder would be lost; use another --out")


def read_summary(folder: Path) -> dict[str, Any]:
    """Of a run or of `cluster`'s output. Empty if there is none that can be read."""
    try:
        summary = json.loads((folder / SUMMARY_FILE).read_text(encoding="utf-8"))
    except (OSError, ValueError):
        return {}
    if not isinstance(summary, dict):
        return {}
    if summary.get("kind") == KIND and summary["version"] > FORMAT_VERSION:
        raise InputError(f"{folder} has format version {summary['version']}, from a newer equipart; upgrade to open it")
    return summary
