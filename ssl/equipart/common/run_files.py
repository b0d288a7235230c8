"""Reading a run's folder. Free of torch, so that looking at runs is instant."""

import json
from pathlib import Path
from typing import Any

import yaml

from equipart.errors import InputError

FORMAT_VERSION = 1  # of a folder's layout, kept in its JSON files


def read_config(run_dir: Path) -> dict[str, Any]:
    path = run_dir / "config.yaml"
    if not path.is_file():
        raise InputError(f"{run_dir} is not a run: it has no config.yaml")
    try:
        config = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError as error:
        raise InputError(f"{path} is damaged: {' '.join(str(error).split())}") from error
    if not isinstance(config, dict):
        raise InputError(f"{path} is damaged: it holds no settings")
    return config


def read_summary(run_dir: Path) -> dict[str, Any]:
    """Empty if the run has not begun."""
    return read_record(run_dir / "summary.json")


def has_progress(run_dir: Path) -> bool:
    """Whether the folder holds a run that is finished, or can be resumed."""
    return any(run_dir.glob("checkpoints/step_*.safetensors")) or read_summary(run_dir).get("status") == "done"


def read_record(path: Path) -> dict[str, Any]:
    """A JSON object with a format version; empty if there is no such file."""
    try:
        record = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except ValueError as error:
        raise InputError(f"{path} is damaged: {error}") from error
    if not isinstance(record, dict) or not isinstance(record.get("version"), int):
        raise InputError(f"{path} was not written by equipart")
    if record["version"] > FORMAT_VERSION:
        raise InputError(f"{path} has format version {record['version']}, from a newer equipart; upgrade to read it")
    return record


def score(summary: dict[str, Any]) -> float | None:
    """What runs are ranked by: cluster accuracy, or without labels the effective rank. None without final clusters."""
    if "clusters" not in summary:
        return None
    figure: float | None = summary.get("acc", summary.get("health", {}).get("rank"))
    return figure


def flatten(config: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """{"a": {"b": 1}} -> {"a.b": 1}"""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


def put(config: dict[str, Any], key: str, value: Any) -> None:
    """Set the dotted `key` in a nested `config`."""
    *parents, last = key.split(".")
    for name in parents:
        config = config.setdefault(name, {})
    config[last] = value
