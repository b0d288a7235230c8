"""The subsets and splits that the README.md of a Hugging Face data set declares."""

import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import yaml
from fsspec.utils import glob_translate

from equipart_data.ids import printable
from equipart_data.sources.layout import declared_splits

CARD_NAME = "README.md"
MAX_CARD_BYTES = 2**22

_FRONT_MATTER = re.compile(r"\s*---\r?\n(.*?)\n---", re.DOTALL)

Patterns = list[tuple[str | None, str]]  # (split, pattern)


@dataclass(frozen=True)
class Subset:
    splits: dict[str, str | None]  # of its shards, where the card gives one
    skipped: list[tuple[str, str]]  # the other shards
    notes: list[str]


def find_default_subset(card: bytes, folder: str, shards: Sequence[str]) -> Subset | None:
    """The subset that is marked as the default, or else the first that has any of `shards`. None without one."""
    try:
        header = _FRONT_MATTER.match(card.decode("utf-8-sig"))
        configs = yaml.safe_load(header[1])["configs"] if header else []
        configs = sorted(configs, key=lambda config: not (config.get("default") or config["config_name"] == "default"))
        members = {str(config["config_name"]): _members(_patterns(config), shards) for config in configs}
    except (yaml.YAMLError, ValueError, TypeError, KeyError, AttributeError, RecursionError):  # It is no such card.
        return None
    members = {name: splits for name, splits in members.items() if splits}
    if not members:
        return None
    name, *others = members
    owners = {shard: other for other in reversed(others) for shard in members[other]}
    skipped = []
    for shard in shards:
        if shard not in members[name]:
            reason = f"in the subset {owners[shard]}, and {name} is read" if shard in owners else f"not in {CARD_NAME}"
            skipped.append((printable(shard), reason))
    notes = []
    if other := next(iter(owners.values()), None):
        start = posixpath.commonprefix(list(members[other]))
        notes.append(
            f"{folder} has the subsets {', '.join(list(members)[:9])}, and only {name} is read. "
            f"For {other}, type '{folder}/{start}*' as the source; for all together, '{folder}/**'"
        )
    titles = declared_splits({title for title in members[name].values() if title})
    return Subset({shard: title and titles[title] for shard, title in members[name].items()}, skipped, notes)


def _patterns(config: dict[str, Any]) -> Patterns:
    files = config.get("data_files", "**")
    patterns: Patterns = []
    for entry in [files] if isinstance(files, str) else files:
        # As in `datasets`, files that are listed without a split are for training.
        split, paths = (str(entry["split"]), entry["path"]) if isinstance(entry, dict) else ("train", entry)
        for path in [paths] if isinstance(paths, str) else paths:
            pattern = posixpath.normpath(posixpath.join(config.get("data_dir", ""), path))
            patterns.append((split if "data_files" in config else None, pattern))
    return patterns


def _members(patterns: Patterns, shards: Sequence[str]) -> dict[str, str | None]:
    members: dict[str, str | None] = {}
    for split, pattern in patterns:
        for shard in filter(re.compile(glob_translate(pattern)).match, shards):
            members.setdefault(shard, split)
    return members
