"""What the user asked for, as opposed to what the defaults gave: in overrides, and in YAML files of their own."""

import copy
import io
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, Self

from hydra.core.config_store import ConfigStore
from hydra.core.object_type import ObjectType
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError
from yaml.reader import Reader, ReaderError

from equipart.common.nested import flatten
from equipart.errors import InputError
from equipart.training.config.overrides import GROUPS, exact_path

_PACKAGE = Path(__file__).resolve().parents[2]
# Inside the package in a wheel, and at the top of the repository in a checkout.
CONFIG_DIR = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parents[1] / "conf"
SHIPPED, USERS = "conf", "user"  # the `provider` of a file in Hydra's store

Config = dict[str, Any]  # nested plain values, as in `config.yaml`
Choices = dict[str, str | None]  # the option of each group, as {"method": "dino"}
Differences = dict[str, tuple[Any, Any]]  # dotted key -> (stored value, new value)
_Content = tuple[Any, str | None, bool]  # of a file: its values, its package, and whether it is the user's

_PACKAGE_LINE = re.compile(r"\s*#\s*@package\s+(\S+)")
_HEADER_LINE = re.compile(r"\s*(#|---|$)")


@dataclass(frozen=True)
class Request:
    """A config, and what in it the user asked for. Only that wins over a stored run."""

    config: Config
    keys: frozenset[str] = frozenset()  # dotted; one that `config` lacks was deleted, as by ~views.small
    groups: frozenset[str] = frozenset()
    choices: Choices = field(default_factory=dict)  # of every group, asked for or not; empty if unknown
    retuned: Differences = field(default_factory=dict)  # stored values in `config` that today's defaults differ from

    @classmethod
    def of_whole(cls, config: Config) -> Self:
        """Ask for every key of a complete config, except those still to be fitted to the data."""
        values = flatten({name: section for name, section in config.items() if name != "fit"})
        return cls(config, frozenset(values.keys() - config.get("fit", {}).get("keys", [])))


@dataclass(frozen=True)
class ConfigFile:
    """One option of a group, such as `method/dino.yaml`."""

    group: str
    name: str
    is_users: bool  # outside `conf/`
    values: dict[str, Any]  # by dotted key
    chosen_groups: list[str]  # in its defaults list


@dataclass(frozen=True)
class Sources:
    """Where the values of a composed config came from."""

    asked_keys: frozenset[str]
    asked_groups: frozenset[str]
    choices: Choices
    files: list[ConfigFile]

    @classmethod
    def of(cls, hydra: Any) -> Self:
        """Read the overrides and the chosen files from Hydra's own node of a config. Call it inside `run_hydra`."""
        choices = {group: hydra.runtime.choices.get(group) for group in GROUPS}
        chosen = [(group, name) for group, name in choices.items() if name]
        files = [file for group, name in chosen for file in _read_with_bases(_read_stored, group, name)]
        overrides: Any = OmegaConf.to_container(hydra.overrides.task)
        keys = {key for override in overrides for key in _keys_of(override)}
        for file in files:
            if file.is_users:
                keys |= {key for key, value in file.values.items() if value != "???"}
                keys |= set(file.chosen_groups) & set(GROUPS)
        return cls(frozenset(keys - set(GROUPS)), frozenset(keys & set(GROUPS)), choices, files)

    @property
    def base_method(self) -> str | None:
        """The method whose tuned settings apply: SwAV for a variant whose file has `defaults: [swav, _self_]`."""
        return next((file.name for file in self.files if file.group == "method"), self.choices["method"])

    def request(self, config: Config) -> Request:
        keys = frozenset(key.removeprefix(f"by_method.{self.base_method}.") for key in self.asked_keys)
        return Request(config, keys, self.asked_groups, self.choices)


def search_path_override(folder: Path) -> str:
    """The override that adds `folder` to Hydra's search path, as `--config-dir` does."""
    return f"hydra.searchpath=[{exact_path(f'file://{folder.absolute()}')}]"


def is_shipped(path: Path) -> bool:
    """Whether a YAML file is in `conf/`, and so holds defaults."""
    return path.resolve().is_relative_to(CONFIG_DIR.resolve())


def shipped_values(group: str, name: str) -> dict[str, Any]:
    """The values in `conf/GROUP/NAME.yaml` and in the files that it extends, by dotted key."""
    return {key: value for file in _read_with_bases(_read_shipped, group, name) for key, value in file.values.items()}


def read_yaml(path: Path) -> Any:
    """The plain content of a file in UTF-8, or in UTF-16 with a byte-order mark. `${...}` is left unresolved."""
    return read_yaml_and_package(path)[0]


def read_yaml_and_package(path: Path) -> tuple[Any, str | None]:
    """Also return the NAME of a `# @package NAME` among the comments at the top of the file."""
    try:
        return copy.deepcopy(_parse_yaml(path.read_bytes()))
    except (YAMLError, OmegaConfBaseException, OSError) as error:
        advice = "save it as UTF-8 text: " if isinstance(error, ReaderError) else ""
        raise InputError(f"cannot read {path}: {advice}{' '.join(str(error).split())}") from error


@lru_cache(maxsize=256)  # Parsing is slow.
def _parse_yaml(content: bytes) -> tuple[Any, str | None]:
    plain = OmegaConf.to_container(OmegaConf.load(io.BytesIO(content)))
    text = Reader(content).prefix(len(content))  # The parser drops comments, so use PyYAML's decoder directly.
    for line in text.removeprefix("\ufeff").splitlines():
        if match := _PACKAGE_LINE.match(line):
            return plain, match[1]
        if not _HEADER_LINE.match(line):
            break
    return plain, None


def _keys_of(override: str) -> list[str]:
    """The key or group that an override sets, or the keys inside a value such as `train={epochs:5}`."""
    key, _, value = override.lstrip("+~").partition("=")
    if value.lstrip().startswith("{"):
        return list(flatten({key: OverridesParser.create().parse_override(override).value()}))
    return [key.partition("@")[0]]


def _read_with_bases(read: Callable[[str], _Content | None], group: str, name: str) -> Iterator[ConfigFile]:
    """Yield the files of `group` that the option `name` extends, then its own. Nothing if it has no file."""
    found = read(f"{group}/{name.removesuffix('.yaml')}.yaml")
    if found is None:
        return
    content, package, is_users = found
    chosen_groups = []
    for entry in content.pop("defaults", []):
        if isinstance(entry, dict):  # such as `override /method: dino`
            chosen_groups += [key.split()[-1].lstrip("/") for key in entry]
        elif entry != "_self_" and "@" not in entry:
            yield from _read_with_bases(read, group, entry.removeprefix(f"/{group}/"))
    prefix = f"{package or group}.".removeprefix("_global_.")
    yield ConfigFile(group, name, is_users, flatten(content, prefix), chosen_groups)


def _read_stored(file: str) -> _Content | None:
    store = ConfigStore.instance()
    if store.get_type(file) != ObjectType.CONFIG or (stored := store.load(file)).provider not in (SHIPPED, USERS):
        return None
    return OmegaConf.to_container(stored.node), stored.package, stored.provider == USERS


def _read_shipped(file: str) -> _Content | None:
    return (*read_yaml_and_package(CONFIG_DIR / file), False) if (CONFIG_DIR / file).is_file() else None
