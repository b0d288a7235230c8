"""What the user asked for, as opposed to what the defaults filled in."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from omegaconf import DictConfig, OmegaConf

from equipart.run_files import flatten
from equipart.training.yaml_files import read_yaml

_PACKAGE = Path(__file__).resolve().parents[1]
CONFIG_DIR = next(folder for folder in (_PACKAGE / "conf", _PACKAGE.parents[1] / "conf") if folder.is_dir())
GROUPS = ("data", "views", "encoder", "method", "optim", "preset", "experiment")


@dataclass(frozen=True)
class Request:
    """A key or a group counts as asked for if it was typed, or is set in a YAML file outside `conf/`."""

    config: dict[str, Any]  # what the command gives with today's defaults
    keys: frozenset[str]  # dotted
    groups: frozenset[str] = frozenset()
    choices: dict[str, str | None] = field(default_factory=dict)  # of every group, asked for or not

    @classmethod
    def of_whole(cls, config: dict[str, Any]) -> "Request":
        """For a config that no command line stands behind: all that it settles was asked for."""
        settled = {name: part for name, part in config.items() if name != "fit"}
        return cls(config, frozenset(flatten(settled).keys() - config.get("fit", {}).get("keys", [])))


@dataclass(frozen=True)
class ConfigFile:
    group: str
    name: str
    is_own: bool  # outside `conf/`
    values: dict[str, Any]  # by dotted key
    chosen_groups: list[str]


@dataclass(frozen=True)
class Sources:
    """Where the values of a composed config came from."""

    typed_keys: frozenset[str]
    typed_groups: frozenset[str]
    choices: dict[str, str | None]
    files: list[ConfigFile]

    @classmethod
    def of(cls, hydra: Any) -> "Sources":
        """`hydra` is the node of that name in a composed config."""
        choices = {group: hydra.runtime.choices.get(group) for group in (*GROUPS, "tuned")}
        keys: set[str] = set()
        groups: set[str] = set()
        for override in OverridesParser.create().parse_overrides(list(hydra.overrides.task)):
            key, value = override.key_or_group, override.value()
            if isinstance(value, dict):
                keys |= flatten(value, f"{key}.").keys()
            elif key in choices:
                groups.add(key)
            else:
                keys.add(key)
        folders = [Path(source.path) for source in hydra.runtime.config_sources if source.schema == "file"]
        files = [file for group, name in choices.items() if name for file in _read_with_bases(folders, group, name)]
        return cls(frozenset(keys), frozenset(groups), choices, files)

    @property
    def base_method(self) -> str | None:
        """The method whose tuning applies. A variant's file, with `defaults: [swav, _self_]`, gets SwAV's."""
        return next((file.name for file in self.files if file.group == "method"), self.choices["method"])

    @property
    def asked_groups(self) -> frozenset[str]:
        return self.typed_groups.union(*(file.chosen_groups for file in self.files if file.is_own))

    @property
    def asked_keys(self) -> frozenset[str]:
        own = [key for file in self.files if file.is_own for key, value in file.values.items() if value != "???"]
        return self.typed_keys.union(own)

    def request(self, config: dict[str, Any]) -> Request:
        choices = {group: self.choices[group] for group in GROUPS}
        keys = frozenset(key.removeprefix(f"by_method.{self.base_method}.") for key in self.asked_keys)
        return Request(config, keys, self.asked_groups & set(GROUPS), choices)


def search_path_override(folder: Path) -> str:
    """What lets Hydra find the YAML files in `folder`, as `--config-dir` does."""
    address = QuotedString(f"file://{folder.absolute()}", Quote.single).with_quotes()
    return f"hydra.searchpath=[{address}]"


def shipped_values(group: str, name: str) -> dict[str, Any]:
    """The values in `conf/GROUP/NAME.yaml` and in the files that it builds on, by dotted key."""
    files = _read_with_bases([CONFIG_DIR], group, name)
    return {key: value for file in files for key, value in file.values.items()}


def _read_with_bases(folders: Sequence[Path], group: str, name: str) -> Iterator[ConfigFile]:
    """The files of this group that a choice builds on, then its own. Nothing for a choice without a file."""
    paths = (folder / group / f"{name.removesuffix('.yaml')}.yaml" for folder in folders)
    path = next((path for path in paths if path.is_file()), None)
    if path is None:
        return
    config, package = read_yaml(path)
    content: Any = OmegaConf.to_container(config) if isinstance(config, DictConfig) else {}
    chosen_groups = []
    for entry in content.pop("defaults", []):
        if isinstance(entry, dict):
            chosen_groups += [key.split()[-1].lstrip("/") for key in entry]
        elif entry != "_self_" and "@" not in entry:
            yield from _read_with_bases(folders, group, entry.removeprefix(f"/{group}/"))
    prefix = f"{package or group}.".removeprefix("_global_.")
    is_own = not path.resolve().is_relative_to(CONFIG_DIR.resolve())
    yield ConfigFile(group, name, is_own, flatten(content, prefix), chosen_groups)
