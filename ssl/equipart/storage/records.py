"""Reading the folder of a run or of `cluster`. Free of torch, so that `equipart status` is instant."""

import json
from pathlib import Path
from typing import Any

import yaml

from equipart.errors import InputError
from equipart.storage import migrate

FORMAT_VERSION = 2  # of a folder's layout and its tensor files
SUMMARY_FILE = "summary.json"
CONFIG_FILE = "config.yaml"
MODEL_FILE = "model.safetensors"
ENCODER_FILE = "encoder.safetensors"
BASELINE_FILE = "baseline.safetensors"


class UnusableRecord(InputError):
    """A JSON file is damaged, or is someone else's."""


def read_config(run_dir: Path) -> dict[str, Any]:
    path = run_dir / CONFIG_FILE
    if not path.is_file():
        raise InputError(f"{run_dir} is not a run: it has no config.yaml")
    try:
        config = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError as error:
        raise InputError(f"{path} is damaged: {' '.join(str(error).split())}") from error
    if not isinstance(config, dict):
        raise InputError(f"{path} is damaged: it holds no settings")
    return migrate.upgrade_config_texts(config)


def read_summary(folder: Path, *, strict: bool = True) -> dict[str, Any]:
    """The summary of a run or of `cluster`'s output. Empty if there is none, or without `strict` if it is unusable."""
    try:
        return read_record(folder / SUMMARY_FILE)
    except (UnusableRecord, OSError):
        if strict:
            raise
        return {}


def has_progress(run_dir: Path) -> bool:
    """Whether the folder holds a run that is finished, or can be resumed."""
    return has_checkpoint(run_dir) or read_summary(run_dir).get("status") == "done"


def is_run_folder(folder: Path) -> bool:
    return (folder / CONFIG_FILE).is_file() or has_checkpoint(folder)


def has_checkpoint(run_dir: Path) -> bool:
    return any(run_dir.glob("checkpoints/step_*.safetensors"))


def read_record(path: Path) -> dict[str, Any]:
    """A JSON object with a format version; empty if there is no such file."""
    try:
        record = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except ValueError as error:
        raise UnusableRecord(f"{path} is damaged: {error}") from error
    if not isinstance(record, dict) or not isinstance(record.get("version"), int):
        raise UnusableRecord(f"{path} was not written by equipart")
    if record["version"] > FORMAT_VERSION:
        raise InputError(f"{path} has format version {record['version']}, from a newer equipart; upgrade to read it")
    return migrate.upgrade_record(path.name, record) if record["version"] == 1 else record


def score(summary: dict[str, Any]) -> float | None:
    """What runs are ranked by: cluster accuracy, or without labels the effective rank. None without final clusters."""
    if "clusters" not in summary:
        return None
    figure: float | None = summary.get("acc", summary.get("health", {}).get("rank"))
    return figure
