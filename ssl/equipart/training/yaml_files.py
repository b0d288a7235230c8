"""Reading the YAML files that users write, as their editors save them."""

import io
import json
import re
from pathlib import Path

from hydra._internal.core_plugins import file_config_source
from hydra._internal.sources_registry import SourcesRegistry
from hydra.plugins.config_source import ConfigResult
from omegaconf import DictConfig, ListConfig, OmegaConf
from yaml import YAMLError

from equipart.errors import InputError

_PACKAGE_LINE = re.compile(r"(?:[ \t]*(?:#.*|---.*)?\n)*?[ \t]*#[ \t]*@package[ \t]+(\S+)")


def read_yaml(path: Path) -> tuple[DictConfig | ListConfig, str | None]:
    """The file's settings, and the NAME of a `# @package NAME` among the comments above them."""
    content = path.read_bytes()
    try:
        text = io.StringIO(content.decode(json.detect_encoding(content)), newline=None)
        text.name = str(path)
        config = OmegaConf.load(text)
    except UnicodeError as error:
        raise InputError(f"cannot read {path}: save it as UTF-8") from error
    except (YAMLError, OSError) as error:
        raise InputError(f"cannot read {path}: {' '.join(str(error).split())}") from error
    package = _PACKAGE_LINE.match(text.getvalue())
    return config, package[1] if package else None


class FileConfigSource(file_config_source.FileConfigSource):
    """Hydra's own ignores `# @package` after a byte-order mark, a comment or `---`, and names no faulty file.

    The class keeps its name, since Hydra refuses a second source for `file://` under another.
    """

    def load_config(self, config_path: str) -> ConfigResult:
        path = Path(self.path) / self._normalize_file_name(config_path)
        if not path.is_file():
            return super().load_config(config_path)
        config, package = read_yaml(path)
        return ConfigResult(self.provider, self.full_path(), config, {"package": package})


def register_file_source() -> None:
    SourcesRegistry.instance().types["file"] = FileConfigSource
