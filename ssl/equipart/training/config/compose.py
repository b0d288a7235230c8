"""From overrides to `Settings`. A setting passes these steps in order:

1. `overrides.py` quotes paths as they were typed, and takes out passwords.
2. Hydra composes the files that `hydra_options.py` gives it, and `request.py` notes what the user asked for.
3. `recipe.py` fills in the preset's values for the chosen method.
4. `merge.py` joins the result with the settings of an earlier run, which `stored.py` reads.
5. `settings.py` validates it.
6. Once the run has opened its data, `fit_to_data.py` resolves what depends on the images or the hardware.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import hydra
import torch
from hydra.core.global_hydra import GlobalHydra
from hydra.core.utils import JobRuntime
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.version import VersionBase
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from equipart.common.console import warn
from equipart.common.nested import flatten, lookup, map_texts, put
from equipart.common.schema import OptimSettings, section_values
from equipart.common.validation import unknown_key
from equipart.errors import InputError
from equipart.storage.records import has_progress
from equipart.training.config.fit_to_data import resolve_precision
from equipart.training.config.hydra_options import run_hydra
from equipart.training.config.merge import fill_missing_keys, merge_with_init_from, merge_with_run
from equipart.training.config.overrides import ENCODER_KEYS, GROUPS, PATH_KEYS, as_typed, names_data, typed_runs
from equipart.training.config.recipe import apply_recipe, check_weights_to_keep
from equipart.training.config.request import CONFIG_DIR, Config, Request, Sources
from equipart.training.config.settings import Settings, check_sections, fill_view_roles
from equipart.training.config.stored import check_stored_names, read_stored_run, stored_config
from equipart_data.decoding.decoder import decoder_options
from equipart_data.sources.locations import absolute, hide_credentials, is_pattern, is_url, without_credentials

PASSED_DATA = "equipart_data.passed_from_python"
_NO_PACKAGE_MESSAGE = "an experiment's file must begin with the line `# @package _global_`"


def compose_settings(overrides: Sequence[str] = ()) -> Settings:
    """Compose and validate the settings that `train.py` would run with.

    Args:
        overrides: Hydra overrides as on the command line, such as `["method=dino", "train.epochs=50"]`. To use your
            own YAML files, add `"hydra.searchpath=['file://FOLDER']"`.

    Returns:
        The settings to pass to `train`. If `run_dir` holds a run, they are its stored settings with the overrides
        applied. Otherwise `train` will still adapt the keys in `fit.keys` to the data.

    Raises:
        InputError: A key, a value or a YAML file is invalid. The message is one line that names it.
    """
    return make_settings(compose_request(overrides))


def compose_request(overrides: Sequence[str]) -> Request:
    """What `overrides` ask for, without validation, and without the settings of a run in `run_dir`."""
    with plain_errors(overrides):
        return to_request(*_compose(complete_overrides(as_typed(overrides))))


def to_request(config: DictConfig, sources: Sources) -> Request:
    """Apply the recipe and `init_from` to a `config` that Hydra has composed."""
    if "experiment" in config:
        raise InputError(_NO_PACKAGE_MESSAGE)
    apply_recipe(config, sources)
    plain: Any = OmegaConf.to_container(config, resolve=True)  # `???` stays, since a stored run may supply the value.
    return merge_with_init_from(sources.request(_normalise(plain)))


def make_settings(request: Request) -> Settings:
    """Merge `request` with the run in its `run_dir`, if there is one, and validate the result."""
    run_dir = request.config.get("run_dir")
    merged = merge_with_run(request, Path(run_dir)) if run_dir else request
    config = merged.config
    for key, value in flatten(config).items():
        if value == "???":
            raise InputError(f"{key} needs a value: add {key}=...")
    check_inputs_exist(config)
    if not (config.get("init_from") or (run_dir and has_progress(Path(run_dir)))):  # A checkpoint has the weights.
        _check_exists(config, "encoder.weights")
    settings = Settings.from_request(merged)
    if merged is request:
        check_weights_to_keep(request)
    return settings


def to_settings(config: Config) -> Settings:
    """The settings of a complete config, such as a sweep's job has. Its names must be the user's, or checked."""
    return make_settings(Request.of_whole(_normalise(config)))


def stored_settings(
    run_dir: Path, device: torch.device, data_root: str | Path | None = None, *, opens_data: bool = True
) -> Settings:
    """The settings of the run in `run_dir`, to evaluate it. `data_root` says where its data has moved to.

    The parts that only training needs are left out, so that they need not be installed. So is the loader, unless the
    caller `opens_data`; the section `data` then only says how images are read.
    """
    stored, damage = stored_config(run_dir)
    if damage:
        warn(f"{damage}; the settings are taken from the checkpoint")
    config: Config = fill_missing_keys(stored) | {"run_dir": str(run_dir)}
    check_sections(config)
    config |= {"logger": {"_target_": None}, "augment": {"_target_": None}}
    if lookup(config, "optim._target_") is not None:
        ours = section_values(OptimSettings()).keys() - {"_target_"}
        config["optim"] = {key: value for key, value in config["optim"].items() if key in ours} | {"name": "adamw"}
    if not opens_data:
        column = config["data"].get("image_column")
        config["data"] = {"_target_": PASSED_DATA, "image_column": column} | decoder_options(config["data"])
    check_stored_names(config, run_dir)
    if data_root is not None:
        put(config, "data.root", str(data_root))
    put(config, "train.precision", resolve_precision(lookup(config, "train.precision"), device, is_resumed=True))
    return Settings.from_request(Request(_normalise(config)))


def check_inputs_exist(config: Config) -> None:
    """Refuse a missing folder of images now, before any ranks are started or files are written."""
    if not lookup(config, "data.download"):
        _check_exists(config, "data.root")
        _check_exists(config, "data.image_root")


def _check_exists(config: Config, key: str) -> None:
    path = lookup(config, key)
    if path is not None and not (Path(path).exists() or is_url(path) or is_pattern(path)):
        raise InputError(f"{key}: {path} does not exist")


def _normalise(config: Config) -> Config:
    """A copy without passwords, with each view's role, and with absolute paths, so that they hold in any folder."""
    config = map_texts(without_credentials, config)
    for group in ("augment", "logger"):
        config.setdefault(group, {"_target_": None})
    check_sections(config)
    fill_view_roles(config.get("views", {}))
    for key in PATH_KEYS:
        path = lookup(config, key)
        if path in (None, "???") or (key == "data.cache" and isinstance(path, bool)):
            continue
        if key == "method.teacher" and not isinstance(path, str):  # A user's method may mean something else by it.
            continue
        if path == "":
            raise InputError(f"{key} is empty: give a path")
        if not isinstance(path, str):  # YAML has read 1.10 as 1.1, and 010 as 8.
            raise InputError(f"{key} must be a path, and was read as {path!r}: quote it, as in '...'")
        if key not in ENCODER_KEYS or Path(path).expanduser().exists():
            put(config, key, absolute(path))
    return config


def complete_overrides(arguments: Sequence[str], *, has_own_defaults: bool = False) -> list[str]:
    """Allow the keys that the defaults lack: those that a run stored, and `data.root`, which alone means a folder.

    `arguments` are from `as_typed`.
    """
    stored_keys: set[str] = set()
    for stored in filter(None, map(read_stored_run, typed_runs(arguments))):
        stored_keys |= flatten(fill_missing_keys(stored.config)).keys() - {"run_dir", "init_from"}
    completed = []
    for argument in arguments:
        key = argument.partition("=")[0]
        if key == "data.root" and not (stored_keys or has_own_defaults or names_data(arguments)):
            completed.append("data=folder")
        completed.append(f"++{argument}" if key in stored_keys else argument)
    return completed


@contextmanager
def plain_errors(overrides: Sequence[str] = ()) -> Iterator[None]:
    """Convert Hydra and OmegaConf exceptions to a one-line `InputError` that names the key."""
    try:
        yield
    except MissingMandatoryValue as error:
        raise InputError(f"{error.full_key} needs a value: add {error.full_key}=...") from error
    except OmegaConfBaseException as error:
        raise InputError(f"{error.full_key}: {str(error).splitlines()[0]}") from error
    except MissingConfigException as error:
        group, _, option = str(error.missing_cfg_file).rpartition("/")
        raise InputError(f"{group}={option} is not one of: {', '.join(error.options or [])}") from error
    except OverrideParseException as error:
        raise InputError(
            f"cannot read {hide_credentials(error.override)}: quote unusual values, as in \"key='a, b'\""
        ) from None
    except HydraException as error:
        if re.match(r"In 'experiment/.*': Could not override '\w+@experiment\.", str(error)):
            raise InputError(_NO_PACKAGE_MESSAGE) from error
        if misspelt := re.match(r"Could not override '([\w.]+)'", str(error)):
            raise unknown_key(misspelt[1], _known_keys(overrides)) from error
        cause = f": {str(error.__cause__).splitlines()[0]}" if error.__cause__ else ""
        raise InputError(" ".join(str(error).split()) + cause) from error


def _known_keys(overrides: Sequence[str]) -> list[str]:
    """The valid keys, given the group choices in `overrides`."""
    try:
        overrides = complete_overrides(as_typed(overrides))
        config, _ = _compose([choice for choice in overrides if choice.partition("=")[0] in GROUPS])
    except HydraException:  # A list of values to sweep, or an option from the user's --config-dir.
        config, _ = _compose([])
    plain: Any = OmegaConf.to_container(config)
    return [*(key for key in flatten(plain) if not key.startswith("by_method.")), *GROUPS]


def _compose(overrides: Sequence[str]) -> tuple[DictConfig, Sources]:
    def compose(arguments: list[str]) -> tuple[DictConfig, Sources]:
        config = hydra.compose("config", arguments, return_hydra_config=True)
        with open_dict(config):
            hydra_node = config.pop("hydra")
        return config, Sources.of(hydra_node)

    # Hydra's state is global, and the calling program may be a Hydra application itself, so it is restored.
    host = GlobalHydra.instance()
    host_hydra = host.hydra
    version_base = VersionBase.instance().version_base
    job_name = JobRuntime().get("name")
    host.clear()
    try:
        with hydra.initialize(None, job_name, version_base="1.3"):
            return run_hydra(compose, overrides, [CONFIG_DIR])
    finally:
        host.hydra = host_hydra
        GlobalHydra.set_instance(host)
        VersionBase.instance().version_base = version_base
