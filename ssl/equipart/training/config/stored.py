"""Reads the settings and the summary that a run's folder holds, and checks the names in them.

The checkpoint's copy stands in for a `config.yaml` or `summary.json` that is lost or damaged.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from torch.optim import Optimizer

from equipart.common.nested import ABSENT, flatten
from equipart.errors import InputError
from equipart.methods import Method
from equipart.storage import migrate
from equipart.storage.files import write_json, write_text
from equipart.storage.records import (
    CONFIG_FILE,
    FORMAT_VERSION,
    SUMMARY_FILE,
    UnusableRecord,
    has_progress,
    read_config,
    read_record,
    read_summary,
)
from equipart.storage.result_folder import ResultFolder
from equipart.storage.trust import (
    check_encoder_options,
    check_nested_targets,
    check_stored_encoder,
    check_stored_target,
)
from equipart.training.checkpoints import Checkpoints
from equipart.training.config.request import Choices, Config, Request
from equipart.training.logging.sinks import Tracker
from equipart_data import Source

REQUEST_FILE = ".request.json"  # stands in for `config.yaml` while the data is opened

_TARGET_TYPES = {"data": Source, "method": Method, "optim": Optimizer, "logger": Tracker}


@dataclass(frozen=True)
class StoredRun:
    """The settings that a folder holds."""

    folder: Path
    config: Config
    choices: Choices
    has_progress: bool = False  # It has a checkpoint, or is finished.
    has_failed: bool = False
    is_done: bool = False


class Stored(NamedTuple):
    content: dict[str, Any]
    damage: str | None = None  # why the checkpoint's copy was taken in place of the file


def read_stored_run(run_dir: Path) -> StoredRun | None:
    """None if no run was started or queued in `run_dir`."""
    if has_progress(run_dir):
        summary = stored_summary(run_dir).content
        config, is_done = stored_config(run_dir).content, summary.get("status") == "done"
        return StoredRun(run_dir, config, summary.get("choices", {}), has_progress=True, is_done=is_done)
    if stored := _read_request(run_dir / REQUEST_FILE):
        return stored
    summary = read_summary(run_dir)
    path = run_dir / CONFIG_FILE
    if not (path.exists() and (summary or ResultFolder(run_dir).is_own(CONFIG_FILE))):
        return _read_request(run_dir / "job.json")  # of a sweep
    config = stored_config(run_dir).content
    if not _is_whole(config):
        raise InputError(f"{path} has lost settings; delete it, and type the whole command again")
    return StoredRun(run_dir, config, summary.get("choices", {}), has_failed=summary.get("status") == "failed")


def stored_summary(run_dir: Path) -> Stored:
    """The run's summary. It is empty for a run that has not begun."""
    checkpoints = Checkpoints(run_dir)
    try:
        summary = read_summary(run_dir)
        if "status" in summary or not checkpoints.steps():
            return Stored(summary)
        damage = f"{run_dir / SUMMARY_FILE} is missing or incomplete"
    except UnusableRecord as error:
        if not checkpoints.steps():
            raise
        damage = str(error)
    return Stored(checkpoints.newest_header().get("summary", {}), damage)


def stored_config(run_dir: Path) -> Stored:
    """The run's config, with the user's edits. One that has lost settings counts as damaged."""
    path = run_dir / CONFIG_FILE
    original = _read_original(run_dir)
    try:
        config = read_config(run_dir)
    except InputError as error:
        if original is None:
            raise
        return Stored(migrate.upgrade_config(original), str(error) if path.exists() else f"{path} is missing")
    if original is not None and (lost := _lost_settings(config, original)):
        return Stored(migrate.upgrade_config(original), f"{path} has lost {len(lost)} settings, such as {lost[0]}")
    return Stored(migrate.upgrade_config(config))


def config_before_edits(run_dir: Path) -> Config | None:
    """What `stored_config` was when the run last saved. None if the file is untouched, or no checkpoint has a copy."""
    original = _read_original(run_dir)
    return original and migrate.upgrade_config(original)


def _read_original(run_dir: Path) -> Config | None:
    text = None if ResultFolder(run_dir).is_own(CONFIG_FILE) else Checkpoints(run_dir).newest_header().get("config")
    return migrate.upgrade_config_texts(yaml.safe_load(text)) if text else None


def _lost_settings(config: Config, original: Config) -> list[str]:
    """The keys that only `original` has. A section that now names another class has other keys, and lost none."""
    now = flatten(config)
    before = flatten(original)
    naming_keys = [key for key in now if key.endswith("._target_") or key == "encoder.name"]
    replaced = tuple(key.rpartition(".")[0] + "." for key in naming_keys if now[key] != before.get(key))
    return sorted(key for key in before.keys() - now.keys() if not key.startswith(replaced))


@contextmanager
def request_kept(run_dir: Path, request: Request) -> Iterator[None]:
    """Store `request` at once, as opening the data may take minutes. An error leaves the folder as it was."""
    path = run_dir / REQUEST_FILE
    earlier = path.read_text(encoding="utf-8") if path.exists() else None
    write_json(path, {"version": FORMAT_VERSION, "config": request.config, "choices": request.choices})
    try:
        yield
    except Exception:
        if earlier is None:
            path.unlink(missing_ok=True)
        elif path.exists():
            write_text(path, earlier)
        raise


def _read_request(path: Path) -> StoredRun | None:
    with suppress(UnusableRecord):
        record = read_record(path)
        if _is_whole(record.get("config")):
            return StoredRun(path.parent, record["config"], record.get("choices") or {})
    return None


def _is_whole(config: Any) -> bool:
    sections = ("data", "views", "encoder", "method")
    return isinstance(config, dict) and all(isinstance(config.get(name), dict) for name in sections)


def check_stored_names(config: Config, run_dir: Path, asked: Config | None = None) -> None:
    """Check the classes and functions in `config`, from `run_dir`, except those that the user's `asked` has too."""
    for section, node in config.items():
        if not isinstance(node, dict):
            continue
        asked_node = (asked or {}).get(section) or {}
        stored = {key: value for key, value in node.items() if asked_node.get(key, ABSENT) != value}
        if section == "encoder":
            stored.pop("weights", None)  # They are read as plain tensors.
            name = f"class:{node['_target_']}" if "_target_" in node else str(node.get("name"))
            options = {key: value for key, value in stored.items() if key not in ("_target_", "name")}
            is_typed = stored.keys().isdisjoint({"_target_", "name"})
            (check_encoder_options if is_typed else check_stored_encoder)(name, options, run_dir)
            continue
        if section in _TARGET_TYPES and stored.get("_target_") is not None:
            check_stored_target(stored.pop("_target_"), _TARGET_TYPES[section], run_dir)
        check_nested_targets(stored, run_dir)
