"""Gives Hydra, through its `ConfigStore`, the options that are not in `conf/`: the user's files, and named encoders.

We read the user's files ourselves, since Hydra takes only UTF-8, overlooks `# @package` after a byte-order mark, and
would copy their passwords into the records of a multirun.
"""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torchvision
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.plugins import Plugins
from hydra.errors import MissingConfigException

from equipart.common.nested import lookup, map_texts
from equipart.errors import InputError
from equipart.training.config.overrides import quote, without_typed_password
from equipart.training.config.request import CONFIG_DIR, GROUPS, USER_PROVIDER, read_yaml, read_yaml_and_package
from equipart_data import Crop
from equipart_data.sources.credentials import hide_credentials

# Not every subfolder is searched to its depth, since the folder may be a whole project.
_FILE_PATTERNS = ("*.yaml", "*/*.yaml", *(f"{group}/**/*.yaml" for group in (*GROUPS, "hydra")))

Result = TypeVar("Result")


def run_hydra(
    start: Callable[[list[str]], Result],
    arguments: Sequence[str],
    folders: Sequence[Path] = (),
    config_name: str | None = None,
) -> Result:
    """Call `start`, which runs Hydra on the arguments that it is given. Hydra's store is left as it was.

    The user's files are those in `folders`, and in the folders of `hydra.searchpath`. `config_name` names the one
    among them that takes the place of `conf/config.yaml`.
    """
    primary = _find_files(folders).get(config_name.removesuffix(".yaml")) if config_name else None
    arguments, searched = _take_search_path(arguments, primary)
    files = _find_files([*folders, *searched])
    Plugins.instance()  # They store their own options once, and those must stay.
    store = ConfigStore.instance()
    host_options = store.repo
    store.repo = _copy_groups(host_options)
    try:
        store.store("crop", Crop, group="views")
        for argument in arguments:
            if argument.startswith("encoder="):
                for name in re.findall(r"[^\s,'\"()]+", argument.removeprefix("encoder=")):  # A sweep lists several.
                    _store_encoder(f"encoder/{name}")
        for option, path in files.items():
            with suppress(InputError):  # A fault or a password counts only once Hydra asks for its file.
                content = read_yaml(path)
                if map_texts(hide_credentials, content) == content:
                    _store_file(option, path)
        asked_for = set()
        while True:
            try:
                return start(arguments)
            except MissingConfigException as error:
                option = str(error.missing_cfg_file).removesuffix(".yaml")
                if option in asked_for:
                    raise
                asked_for.add(option)
                if option in files:
                    _store_file(option, files[option])
                elif not _store_encoder(option):
                    raise
    finally:
        store.repo = host_options


def _take_search_path(arguments: Sequence[str], primary: Path | None) -> tuple[list[str], list[Path]]:
    """Take the folders out of `hydra.searchpath`, as typed or else as the user's `primary` config sets it."""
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


def _find_files(folders: Sequence[Path]) -> dict[str, Path]:
    """By option, such as `method/mine`. The first folder that has an option wins."""
    files: dict[str, Path] = {}
    for folder in folders:
        for pattern in _FILE_PATTERNS:
            for path in folder.glob(pattern):
                files.setdefault(path.relative_to(folder).with_suffix("").as_posix(), path)
    return files


def _store_file(option: str, path: Path) -> None:
    content, package = read_yaml_and_package(path)
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold lines such as `seed: 1`")
    for key, node in content.items():
        setting = "hydra.*" if key == "hydra" or option.startswith("hydra/") else str(key)
        content[key] = map_texts(partial(without_typed_password, setting), node)
    group, _, name = option.rpartition("/")
    ConfigStore.instance().store(name, content, group=group or None, package=package, provider=USER_PROVIDER)


def _store_encoder(option: str) -> bool:
    """Store `encoder/NAME` if NAME is a torchvision, timm or Hugging Face encoder, and return whether it is."""
    section, _, name = option.partition("/")
    is_from_hub = name.startswith(("timm:", "hf:"))
    if section != "encoder" or not (is_from_hub or name in torchvision.models.list_models(torchvision.models)):
        return False
    if not (CONFIG_DIR / f"{option}.yaml").exists():
        group, _, last = option.rpartition("/")
        node = {"name": name, "pretrained": is_from_hub, "weights": None, "small_stem": None}
        ConfigStore.instance().store(last, node, group=group, package="encoder")
    return True


def _copy_groups(group: dict[str, Any]) -> dict[str, Any]:
    return {name: _copy_groups(each) if isinstance(each, dict) else each for name, each in group.items()}
