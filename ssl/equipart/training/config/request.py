"""Tracks which settings the user set explicitly, and which came from the defaults."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig, OmegaConf

from equipart.storage.records import flatten
from equipart.training.config.overrides import exact_path
from equipart.training.config.yaml_files import SCHEME, read_yaml

_PACKAGE = Path(__file__).resolve().parents[2]
# Inside the package in a wheel, and at the top of the repository in a checkout.
CONFIG_DIR = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parents[1] / "conf"
GROUPS = ("data", "views", "augment", "encoder", "method", "optim", "preset", "experiment", "logger")


@dataclass(frozen=True)
class Request:
    """A composed config, and what in it is explicit: set by an override, or in a YAML file outside `conf/`."""

    config: dict[str, Any]  # the overrides applied to the current defaults
    keys: frozenset[str]  # the explicit keys, dotted
    groups: frozenset[str] = frozenset()  # the explicitly chosen groups
    choices: dict[str, str | None] = field(default_factory=dict)  # the option of every group, explicit or not

    @classmethod
    def of_whole(cls, config: dict[str, Any]) -> "Request":
        """For a complete config without overrides: every key is explicit, except those still to be fitted."""
        values = flatten({name: section for name, section in config.items() if name != "fit"})
        to_fit = config.get("fit", {}).get("keys", [])
        return cls(config, frozenset(values.keys() - to_fit))


@dataclass(frozen=True)
class ConfigFile:
    group: str
    name: str
    is_own: bool  # the user's own file, outside `conf/`
    values: dict[str, Any]  # by dotted key
    chosen_groups: list[str]  # in its defaults list


@dataclass(frozen=True)
class Sources:
    """Where the values of a composed config came from."""

    typed_keys: frozenset[str]
    typed_groups: frozenset[str]
    choices: dict[str, str | None]
    files: list[ConfigFile]

    @classmethod
    def of(cls, hydra: Any) -> "Sources":
        """Read the overrides and the chosen files from the `hydra` node of a composed config."""
        choices = {group: hydra.runtime.choices.get(group) for group in (*GROUPS, "tuned")}
        keys: set[str] = set()
        groups: set[str] = set()
        typed: Any = OmegaConf.to_container(hydra.overrides.task)
        for override in OverridesParser.create().parse_overrides(typed):
            key = override.key_or_group
            value = override.value()
            if isinstance(value, dict):
                keys |= flatten(value, f"{key}.").keys()
            elif key in choices:
                groups.add(key)
            else:
                keys.add(key)
        folders = [Path(source.path) for source in hydra.runtime.config_sources if source.schema in (SCHEME, "file")]
        files: list[ConfigFile] = []
        for group, name in choices.items():
            if name:
                files += _read_with_bases(folders, group, name)
        return cls(frozenset(keys), frozenset(groups), choices, files)

    @property
    def base_method(self) -> str | None:
        """The method whose tuned settings apply: SwAV for a variant whose file has `defaults: [swav, _self_]`."""
        for file in self.files:
            if file.group == "method":
                return file.name
        return self.choices["method"]

    @property
    def asked_groups(self) -> frozenset[str]:
        groups = self.typed_groups
        for file in self.files:
            if file.is_own:
                groups = groups.union(file.chosen_groups)
        return groups

    @property
    def asked_keys(self) -> frozenset[str]:
        keys = self.typed_keys
        for file in self.files:
            if file.is_own:
                keys = keys.union(key for key, value in file.values.items() if value != "???")
        return keys

    def request(self, config: dict[str, Any]) -> Request:
        choices = {group: self.choices[group] for group in GROUPS}
        keys = frozenset(key.removeprefix(f"by_method.{self.base_method}.") for key in self.asked_keys)
        return Request(config, keys, self.asked_groups & set(GROUPS), choices)


def search_path_override(folder: Path) -> str:
    """The override that adds `folder` to Hydra's search path, as `--config-dir` does."""
    return f"hydra.searchpath=[{exact_path(f'file://{folder.absolute()}')}]"


def shipped_values(group: str, name: str) -> dict[str, Any]:
    """The values in `conf/GROUP/NAME.yaml` and in the files that it extends, by dotted key."""
    values: dict[str, Any] = {}
    for file in _read_with_bases([CONFIG_DIR], group, name):
        values |= file.values
    return values


def _read_with_bases(folders: Sequence[Path], group: str, name: str) -> Iterator[ConfigFile]:
    """Yield the files of `group` that the option `name` extends, then its own. Nothing if it has no file."""
    paths = (folder / group / f"{name.removesuffix('.yaml')}.yaml" for folder in folders)
    path = next((path for path in paths if path.is_file()), None)
    if path is None:
        return
    config, package = read_yaml(path)
    content: Any = OmegaConf.to_container(config) if isinstance(config, DictConfig) else {}
    chosen_groups = []
    for entry in content.pop("defaults", []):
        if isinstance(entry, dict):  # such as `override /method: dino`
            chosen_groups += [key.split()[-1].lstrip("/") for key in entry]
        elif entry != "_self_" and "@" not in entry:
            yield from _read_with_bases(folders, group, entry.removeprefix(f"/{group}/"))
    prefix = f"{package or group}.".removeprefix("_global_.")
    is_own = not path.resolve().is_relative_to(CONFIG_DIR.resolve())
    yield ConfigFile(group, name, is_own, flatten(content, prefix), chosen_groups)
