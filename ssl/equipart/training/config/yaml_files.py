"""A Hydra config source that reads YAML files as users' editors save them.

Hydra's `file://` source reads only UTF-8, ignores `# @package` after a byte-order mark, a comment or `---`, and does
not name a faulty file. This source has its own scheme, so a host program's Hydra is unaffected.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from pathlib import Path

from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.object_type import ObjectType
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigResult, ConfigSource
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import DictConfig, ListConfig, OmegaConf
from yaml import YAMLError
from yaml.reader import Reader, ReaderError

from equipart.common.passwords import map_texts
from equipart.errors import InputError
from equipart.training.config.overrides import without_typed_password

SCHEME = "equipart"

_PACKAGE_LINE = re.compile(r"\s*#\s*@package\s+(\S+)")
_HEADER_LINE = re.compile(r"\s*(#|---|$)")

# The folders to add to Hydra's search path. None outside `use_file_source`.
_extra_folders: ContextVar[Sequence[Path] | None] = ContextVar("extra_folders", default=None)


def read_yaml(path: Path) -> tuple[DictConfig | ListConfig, str | None]:
    """Return the file's settings, and the NAME of a `# @package NAME` among the comments above them."""
    try:
        with path.open("rb") as file:
            config = OmegaConf.load(file)
    except (YAMLError, OSError) as error:
        advice = "save it as UTF-8 text: " if isinstance(error, ReaderError) else ""
        raise InputError(f"cannot read {path}: {advice}{' '.join(str(error).split())}") from error
    return config, _read_package(path.read_bytes())


def _read_package(content: bytes) -> str | None:
    text = Reader(content).prefix(len(content))  # The parser drops comments, so use PyYAML's decoder directly.
    for line in text.removeprefix("\ufeff").splitlines():
        if match := _PACKAGE_LINE.match(line):
            return match[1]
        if not _HEADER_LINE.match(line):
            break
    return None


def _remove_passwords(config: DictConfig | ListConfig, prefix: str) -> None:
    """Hydra writes the config of a multirun to files of its own. Changes `config`."""
    content = OmegaConf.to_container(config)
    for key, node in content.items() if isinstance(content, dict) else ():
        name = "hydra.*" if key == "hydra" else f"{prefix}{key!s}"
        if (public := map_texts(partial(without_typed_password, name), node)) != node:
            config[key] = public  # type: ignore[index]


class FileConfigSource(ConfigSource):
    """The YAML files under the folder `equipart://FOLDER`."""

    @staticmethod
    def scheme() -> str:
        return SCHEME

    def load_config(self, config_path: str) -> ConfigResult:
        config, package = read_yaml(self._file(config_path))
        _remove_passwords(config, "hydra/" if config_path.startswith("hydra/") else "")
        search_path = OmegaConf.select(config, "hydra.searchpath") if isinstance(config, DictConfig) else None
        if isinstance(search_path, ListConfig):  # The primary config of `--config-name` may have one.
            OmegaConf.update(config, "hydra.searchpath", [_redirect(str(entry)) for entry in search_path])
        return ConfigResult(self.provider, self.full_path(), config, {"package": package})

    def available(self) -> bool:
        return self.is_group("")

    def is_group(self, config_path: str) -> bool:
        return Path(self.path, config_path).is_dir()

    def is_config(self, config_path: str) -> bool:
        return self._file(config_path).is_file()

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        names = set()
        for path in Path(self.path, config_path).iterdir():
            if path.is_dir():
                if results_filter != ObjectType.CONFIG and path.name != "__pycache__":
                    names.add(path.name)
            elif path.suffix == ".yaml" and results_filter != ObjectType.GROUP:
                names.add(path.stem)
        return sorted(names)

    def _file(self, config_path: str) -> Path:
        return Path(self.path, f"{config_path.removesuffix('.yaml')}.yaml")


class _RedirectPlugin(SearchPathPlugin):
    """Hydra cannot unregister a plugin, so this one does nothing outside `use_file_source`."""

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        folders = _extra_folders.get()
        if folders is None:
            return
        for element in search_path.get_path():
            element.path = _redirect(element.path)
        for folder in folders:
            search_path.append("command-line", _redirect(str(folder.absolute())))


def register_file_source() -> None:
    Plugins.instance().register(FileConfigSource)
    Plugins.instance().register(_RedirectPlugin)


@contextmanager
def use_file_source(config_dir: Path | None = None) -> Iterator[None]:
    """Make a Hydra that is initialised in this context read its folders through `FileConfigSource`.

    Hydra adds two kinds of folder after its plugins have run. Pass that of `--config-dir` here, so that it shadows
    Hydra's own entry, and pass the overrides through `redirect_search_path`.
    """
    register_file_source()
    token = _extra_folders.set([] if config_dir is None else [config_dir])
    try:
        yield
    finally:
        _extra_folders.reset(token)


def redirect_search_path(arguments: Sequence[str]) -> list[str]:
    """Point the folders of a `hydra.searchpath=[...]` override at `FileConfigSource`."""
    redirected = list(arguments)
    for index, argument in enumerate(arguments):
        if not argument.startswith("hydra.searchpath="):
            continue
        entries = OverridesParser.create().parse_overrides([argument])[0].value()
        if isinstance(entries, list) and all(isinstance(entry, str) for entry in entries):  # Hydra reports the rest.
            quoted = [QuotedString(_redirect(entry), Quote.single).with_quotes() for entry in entries]
            redirected[index] = f"hydra.searchpath=[{','.join(quoted)}]"
    return redirected


def _redirect(entry: str) -> str:
    """`file://FOLDER` and a bare `FOLDER` become `equipart://FOLDER`. Other schemes, such as `pkg://`, stay."""
    folder = entry.removeprefix("file://")
    return entry if "://" in folder else f"{SCHEME}://{folder}"
