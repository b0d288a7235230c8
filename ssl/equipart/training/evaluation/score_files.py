"""Where `equipart eval` writes. A result names its model and its data, and replaces only one of the same."""

import hashlib
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from equipart.clusters.inputs import Inputs
from equipart.common.ownership import adopt, replace_json
from equipart.common.run_files import UnusableRecord, read_record
from equipart.errors import InputError
from equipart_data.identity import pixel_checksums

RUN_SCORES_FILE = "eval.json"

Record = dict[str, Any]


def describe_data(inputs: Inputs, name: str) -> Record:
    """The fingerprint covers the ids, the labels and a sample's pixels, but not where the data lies."""
    digest = hashlib.sha256(inputs.labels.tobytes())
    for images in inputs.images.values():
        digest.update(images.fingerprint().encode())
        digest.update(pixel_checksums(images).tobytes())
    images_by_split = {split: len(rows) for split, rows in inputs.splits.items()}
    fingerprint = digest.hexdigest()[:16]
    return {"source": name, "images": images_by_split, "classes": len(inputs.classes), "fingerprint": fingerprint}


def choose_file(record: Record, out: Path | None, folder: Path, *, is_runs_own: bool = False) -> Path:
    """`out` if it is given, and else a file in `folder`. `record` needs no scores yet."""
    if out is not None:
        if out.is_dir():
            raise InputError(f"--out {out} is a folder, and must be a file such as scores.json")
        if out.exists() and not _is_same_evaluation(_read(out), record):
            raise InputError(f"--out {out} holds something else than these scores; use another name")
        return out
    if is_runs_own:
        stored = _read(folder / RUN_SCORES_FILE)
        if "data" not in stored or _data_key(stored) == _data_key(record):  # Format 1 did not name the data.
            return folder / RUN_SCORES_FILE
    is_in_own_folder = Path(record["model"]) == folder.resolve()
    parts = [] if is_in_own_folder else [record["model"]]
    parts += [record["data"]["source"], record["split"]]
    stem = "_".join(re.sub(r"[^\w.-]+", "-", Path(part).name)[:40] for part in parts)
    key = (_data_key(record), None if is_in_own_folder else _model_key(record))
    return folder / f"eval_{stem}_{hashlib.sha256(repr(key).encode()).hexdigest()[:8]}.json"


def write_scores(path: Path, record: Record) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.name == RUN_SCORES_FILE and "step" in _read(path):
        adopt(path)
    replace_json(path, record)


def _read(path: Path) -> Record:
    with suppress(UnusableRecord):
        return read_record(path)
    return {}


def _is_same_evaluation(stored: Record, record: Record) -> bool:
    return _data_key(stored) == _data_key(record) and _model_key(stored) == _model_key(record)


def _data_key(record: Record) -> tuple[Any, ...]:
    data = record.get("data")
    return data.get("fingerprint") if isinstance(data, dict) else None, record.get("split")


def _model_key(record: Record) -> tuple[Any, ...]:
    return record.get("model"), record.get("size")
