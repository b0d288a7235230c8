"""Gives Hydra all of its options through its `ConfigStore`: the files of `conf/`, the user's, and named encoders.

Hydra opens no folder itself, since it takes only UTF-8, overlooks `# @package` after a byte-order mark, and would copy
passwords into the records of a multirun.
"""

import copy
import glob
import re
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self, TypeVar

import torchvision
from hydra.core.config_store import ConfigNode, ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.plugins import Plugins
from hydra.errors import MissingConfigException
from omegaconf import OmegaConf

from equipart.common.nested import lookup, map_texts
from equipart.errors import InputError
from equipart.training.config.overrides import quote, without_typed_password
from equipart.training.config.request import (
    SHIPPED,
    USERS,
    Config,
    is_shipped,
    read_yaml,
    read_yaml_and_package,
)
from equipart_data import Crop

Result = TypeVar("Result")


def run_hydra(
    start: Callable[[list[str]], Result], arguments: Sequence[str], folders: Sequence[Path], config_name: str = "config"
) -> Result:
    """Call `start`, which runs Hydra on the arguments that it is given. Hydra's store is left as it was.

    The options are the files in `folders` and in the folders of `hydra.searchpath`. The first to have an option wins.
    """
    config_name = config_name.removesuffix(".yaml")
    files = _find_files(folders)
    arguments, searched = _take_search_path(arguments, files.get(config_name))
    files = _find_files(searched) | files
    Plugins.instance()  # They store their own options once, and those must stay.
    store = ConfigStore.instance()
    host_options = store.repo
    store.repo = _copy_groups(host_options)
    try:
        store.store("crop", Crop, group="views")
        for argument in arguments:
            if argument.startswith("encoder="):
                for name in re.findall(r"[^\s,'\"()]+", argument.removeprefix("encoder=")):  # A sweep lists several.
                    option = f"encoder/{name}"
                    if node := _make_encoder_node(option):
                        _store(option, node)
        for option, path in files.items():
            _store(option, _FileNode(option, path))

        missed = set()
        while True:
            try:
                return start(arguments)
            except MissingConfigException as error:  # A file may choose an encoder by its name, too.
                option = str(error.missing_cfg_file)
                node = _make_encoder_node(option)
                if node is None or option in missed:
                    raise
                missed.add(option)
                _store(option, node)
    finally:
        store.repo = host_options


def _find_files(folders: Sequence[Path]) -> dict[str, Path]:
    """By option, such as `method/mine`. Unlike `Path.rglob`, `glob` follows links and leaves out hidden folders."""
    return {
        name.removesuffix(".yaml"): folder / name
        for folder in reversed(folders)
        for name in glob.glob("**/*.yaml", root_dir=folder, recursive=True)  # noqa: PTH207
    }


def _take_search_path(arguments: Sequence[str], primary: Path | None) -> tuple[list[str], list[Path]]:
    """Take the folders out of `hydra.searchpath`, as typed or else as the `primary` config sets it."""
    typed = [argument for argument in arguments if argument.startswith("hydra.searchpath=")]
    entries: Any = None
    if typed:
        entries = OverridesParser.create().parse_override(typed[0]).value()
    elif primary is not None:
        entries = lookup(read_yaml(primary), "hydra.searchpath")
    if not isinstance(entries, list) or not all(isinstance(entry, str) for entry in entries):  # Hydra reports these.
        return list(arguments), []
    folders = {entry: folder for entry in entries if (folder := Path(entry.removeprefix("file://"))).is_dir()}
    rest = f"hydra.searchpath=[{','.join(quote(entry) for entry in entries if entry not in folders)}]"
    others = [argument for argument in arguments if argument not in typed]
    # Hydra takes no flag between two overrides.
    index = next((index for index, each in enumerate(others) if "=" in each and each[0] != "-"), 0)
    return [*others[:index], rest, *others[index:]], list(folders.values())


class _FileNode(ConfigNode):
    """A file that is read once, when Hydra first loads it. So its faults and passwords count only if it is chosen."""

    def __init__(self, option: str, path: Path) -> None:
        self._option, self._path = option, path

    @cached_property
    def _content(self) -> ConfigNode:
        values, package = read_yaml_and_package(self._path)
        if not isinstance(values, dict):
            raise InputError(f"{self._path} must hold lines such as `seed: 1`")
        for key, value in values.items():
            setting = "hydra.*" if key == "hydra" or self._option.startswith("hydra/") else str(key)
            values[key] = map_texts(partial(without_typed_password, setting), value)
        return _make_node(self._option, values, package, SHIPPED if is_shipped(self._path) else USERS)

    def __copy__(self) -> ConfigNode:  # `ConfigStore.load` gives out a copy.
        return copy.copy(self._content)

    def __deepcopy__(self, _: object) -> Self:  # Hydra copies the whole store for each composition.
        return self


def _make_encoder_node(option: str) -> ConfigNode | None:
    """None unless `option` is `encoder/NAME`, for a torchvision, timm or Hugging Face encoder."""
    group, _, name = option.partition("/")
    is_from_hub = name.startswith(("timm:", "hf:"))
    if group != "encoder" or not (is_from_hub or name in torchvision.models.list_models(torchvision.models)):
        return None
    return _make_node(option, {"name": name, "pretrained": is_from_hub, "weights": None, "small_stem": None}, group)


def _make_node(option: str, values: Config, package: str | None = None, provider: str | None = None) -> ConfigNode:
    group, _, name = option.rpartition("/")
    return ConfigNode(f"{name}.yaml", OmegaConf.create(values), group or None, package, provider)


def _store(option: str, node: ConfigNode) -> None:
    """`ConfigStore.store` takes only content that has been read."""
    *groups, name = option.split("/")
    options = ConfigStore.instance().repo
    for group in groups:
        options = options.setdefault(group, {})
    options[f"{name}.yaml"] = node


def _copy_groups(group: dict[str, Any]) -> dict[str, Any]:
    return {name: _copy_groups(each) if isinstance(each, dict) else each for name, each in group.items()}
