"""Checks the classes and functions that a stored config names, before anything imports or calls them."""

from pathlib import Path
from typing import Any

from torch.optim import Optimizer

from equipart.common.trust import check_nested_targets, check_stored_target
from equipart.methods import Method
from equipart.models.stored_encoders import check_stored_encoder
from equipart.training.trackers.tracker import Tracker
from equipart_data import Source

_RETURN_TYPES = {"data": Source, "method": Method, "optim": Optimizer, "logger": Tracker}


def check_stored_config(config: dict[str, Any], run_dir: Path, asked: dict[str, Any] | None = None) -> None:
    """Check all of `config`, from `run_dir`, apart from the values that the user's own config `asked` has too."""
    for section, node in config.items():
        if not isinstance(node, dict):
            continue
        asked_node = (asked or {}).get(section) or {}
        stored = {key: value for key, value in node.items() if key not in asked_node or asked_node[key] != value}
        if section == "encoder":
            _check_encoder(stored, node, run_dir)
            continue
        if section in _RETURN_TYPES and stored.get("_target_") is not None:
            check_stored_target(stored.pop("_target_"), _RETURN_TYPES[section], run_dir)
        check_nested_targets(stored, run_dir)


def _check_encoder(stored: dict[str, Any], node: dict[str, Any], run_dir: Path) -> None:
    name = f"class:{node['_target_']}" if "_target_" in node else str(node.get("name"))
    # `weights` is read as plain tensors.
    options = {key: value for key, value in stored.items() if key not in ("_target_", "name", "weights")}
    if options or stored.keys() & {"_target_", "name"}:
        check_stored_encoder(name, options, run_dir)
