"""A stored run's config and summary. Each checkpoint has a copy of both, which stands in for a lost or damaged file."""

from pathlib import Path
from typing import Any, NamedTuple

import yaml

from equipart.errors import InputError
from equipart.storage import migrate
from equipart.storage.ownership import is_own
from equipart.storage.records import CONFIG_FILE, SUMMARY_FILE, UnusableRecord, flatten, read_config, read_summary
from equipart.training.checkpoints import Checkpoints


class Stored(NamedTuple):
    content: dict[str, Any]
    damage: str | None = None  # why the file could not be used


def stored_config(run_dir: Path) -> Stored:
    config, damage = _config_or_its_copy(run_dir)
    return Stored(migrate.upgrade_config(config), damage)


def _config_or_its_copy(run_dir: Path) -> Stored:
    if is_own(run_dir / CONFIG_FILE):
        return Stored(read_config(run_dir))
    copy = config_in_checkpoint(run_dir)
    try:
        config = read_config(run_dir)
    except InputError as error:
        if copy is None:
            raise
        exists = (run_dir / CONFIG_FILE).exists()
        return Stored(copy, str(error) if exists else f"{run_dir / CONFIG_FILE} is missing")
    if copy is not None and (lost := _lost_settings(config, copy)):
        return Stored(copy, f"{run_dir / CONFIG_FILE} has lost {len(lost)} settings, such as {lost[0]}")
    return Stored(config)


def _lost_settings(config: dict[str, Any], copy: dict[str, Any]) -> list[str]:
    """The keys that only `copy` has. A section that now names another class has other keys, and lost none."""
    now = flatten(config)
    before = flatten(copy)
    naming_keys = [key for key in now if key.endswith("._target_") or key == "encoder.name"]
    replaced = tuple(key.rpartition(".")[0] + "." for key in naming_keys if now[key] != before.get(key))
    return sorted(key for key in before.keys() - now.keys() if not key.startswith(replaced))


def config_in_checkpoint(run_dir: Path) -> dict[str, Any] | None:
    text = Checkpoints(run_dir).newest_header().get("config")
    return migrate.upgrade_config_texts(yaml.safe_load(text)) if text else None


def stored_summary(run_dir: Path) -> Stored:
    """Empty for a run that has not begun."""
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
