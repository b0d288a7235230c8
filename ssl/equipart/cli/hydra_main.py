"""The Hydra entry point behind `train.py` and `equipart train`."""

import argparse
import os
import sys
from contextlib import suppress
from functools import partial
from importlib.machinery import all_suffixes
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from equipart.cli.hyperparameters import to_overrides
from equipart.common.nested import lookup
from equipart.common.signals import Stopped, run_or_exit
from equipart.common.targets import add_working_folder
from equipart.distributed import destroy_process_group, on_rank0
from equipart.errors import InputError, one_line_errors
from equipart.launch.sagemaker import copy_results, sagemaker_model_dir
from equipart.storage.records import has_checkpoint, score
from equipart.training.config.compose import (
    complete_overrides,
    compose_request,
    make_settings,
    plain_errors,
    to_request,
)
from equipart.training.config.hydra_options import run_hydra
from equipart.training.config.merge import is_longer
from equipart.training.config.overrides import (
    GROUPS,
    as_typed,
    escape_interpolations,
    exact_path,
    typed_path,
    typed_runs,
)
from equipart.training.config.request import CONFIG_DIR, Sources, search_path_override
from equipart.training.config.settings import COMPONENTS
from equipart.training.config.stored import stored_config
from equipart.training.logging.messages import run_dir_override
from equipart.training.loop import train
from equipart_data.sources.locations import hide_credentials

_TORCHRUN_FLAG_PREFIXES = (
    *("--nproc", "--nnodes", "--node-rank", "--standalone", "--rdzv", "--master", "--local-", "--max-restarts"),
    *("--monitor-interval", "--signals-to-handle", "--log-dir", "--tee", "--redirects"),
)
_MULTIRUN_FLAGS = ("-m", "--multirun", "hydra.mode=MULTIRUN")


def main() -> None:
    """Rewrite the arguments for Hydra, which composes each job's config and calls `run_job` with it."""
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Otherwise Hydra prints errors itself, with a traceback.
    arguments = sys.argv[1:]
    with one_line_errors(), plain_errors(arguments), suppress(Stopped):
        _check_flags(arguments)
        if sagemaker_model_dir() or "SM_HPS" in os.environ:
            arguments = to_overrides(arguments)
        is_multirun = any(flag in arguments for flag in _MULTIRUN_FLAGS)
        arguments = as_typed(arguments, is_sweep=is_multirun)
        if not any(map(_is_near_working_folder, typed_runs(arguments))):
            add_working_folder()  # for Hydra's plugins and callbacks
        flags, arguments = _parse_flags(arguments)
        has_own_defaults = bool(flags.config_name or flags.config_path)
        if flags.cfg == "job" and not has_own_defaults and not any(each.startswith("-") for each in arguments):
            _print_config(flags, arguments)
            return
        arguments = complete_overrides(arguments, has_own_defaults=has_own_defaults)
        if is_multirun:
            arguments = _allow_keys_of_swept_groups(arguments)
        arguments = _keep_multirun_in_run_dir(arguments)
        folders = [folder for folder in (flags.config_path or CONFIG_DIR, flags.config_dir) if folder]
        run_hydra(partial(_start_hydra, flags), arguments, folders, flags.config_name or "config")
    destroy_process_group()


def _start_hydra(flags: argparse.Namespace, arguments: list[str]) -> None:
    """Hydra reads `sys.argv`, and so do trackers. It gets all YAML files from `run_hydra`."""
    values = {"--cfg": flags.cfg, "--package": flags.package, "--config-name": flags.config_name}
    passed = [f"{flag}={value}" for flag, value in values.items() if value]
    sys.argv[1:] = [*arguments, *passed, *["--resolve"] * flags.resolve]
    run_job()


@hydra.main(None, "config", version_base="1.3")
def run_job(config: DictConfig) -> float:
    """Train, and return a score for Hydra's sweepers to maximise: cluster accuracy, or else the effective rank."""
    job = HydraConfig.get()
    model_dir = sagemaker_model_dir()
    if config.run_dir is None and model_dir:
        config.run_dir = escape_interpolations(str(model_dir))
    if job.mode != RunMode.MULTIRUN:
        with one_line_errors(), plain_errors():  # Catch errors before Hydra does: it would print all the overrides.
            return _train(config, model_dir)
    repeatable = job.sweeper._target_.endswith(".BasicSweeper")  # Other sweepers sample new values each time.
    if config.run_dir is None and job.job.num == 0 and repeatable:
        print(f"to resume this multirun later, repeat the command with {run_dir_override(job.sweep.dir)}")
    if config.run_dir is None:
        config.run_dir = job.runtime.output_dir
    else:
        config.run_dir = escape_interpolations(f"{config.run_dir}/{job.job.num}")
    return _train(config, model_dir and model_dir / str(job.job.num))


def _train(config: DictConfig, model_dir: Path | None) -> float:
    def start() -> dict[str, Any]:
        settings = make_settings(to_request(config, Sources.of(HydraConfig.get())))
        run_dir = Path(str(settings.run_dir))
        if HydraConfig.get().mode == RunMode.MULTIRUN:
            _refuse_to_extend(run_dir, settings.train.epochs)
        summary = train(settings)
        if model_dir and not run_dir.resolve().is_relative_to(model_dir.resolve()):
            on_rank0(copy_results, run_dir, model_dir)
        return summary

    summary = run_or_exit(start)
    return score(summary) or 0.0


def _refuse_to_extend(run_dir: Path, epochs: int) -> None:
    """A multirun's folders are numbered, so a job with more epochs may have met another job's run."""
    if has_checkpoint(run_dir) and is_longer(was := lookup(stored_config(run_dir).content, "train.epochs"), epochs):
        raise InputError(
            f"{run_dir} is a run of {was} epochs, not {epochs}; give the multirun another folder. "
            f"To extend that run, type {run_dir_override(str(run_dir))} train.epochs={epochs} without -m"
        )


def _is_near_working_folder(run_dir: Path) -> bool:
    """Whether an import from the working folder, such as Hydra's search for plugins, could reach into `run_dir`."""
    folder = run_dir.resolve()
    is_near = Path.cwd().is_relative_to(folder) or folder.parent == Path.cwd()
    return is_near and any(path.suffix in all_suffixes() for path in folder.rglob("*"))


def _parse_flags(arguments: list[str]) -> tuple[argparse.Namespace, list[str]]:
    """Return those of Hydra's flags that matter here, and all other arguments."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--cfg", "-c")
    parser.add_argument("--package", "-p")
    parser.add_argument("--config-dir", "-cd", type=Path)
    parser.add_argument("--config-path", "-cp", type=Path)
    parser.add_argument("--config-name", "-cn")
    parser.add_argument("--resolve", action="store_true")
    flags, others = parser.parse_known_args(arguments)
    for flag, folder in {"--config-dir": flags.config_dir, "--config-path": flags.config_path}.items():
        if folder is not None and not folder.is_dir():
            raise InputError(f"{flag} {folder} is not a folder")
    return flags, others


def _print_config(flags: argparse.Namespace, overrides: list[str]) -> None:
    """Handle `--cfg job`. Hydra itself would print the config before the recipe is applied."""
    if flags.config_dir is not None:
        overrides.append(search_path_override(flags.config_dir))
    node = compose_request(overrides).config
    if flags.package not in (None, "_global_"):
        node = OmegaConf.select(OmegaConf.create(node), flags.package)
        if not OmegaConf.is_config(node):
            raise InputError(f"--package {flags.package} is not a group of settings")
        print(f"# @package {flags.package}")
    print(OmegaConf.to_yaml(node), end="")


def _check_flags(arguments: list[str]) -> None:
    for argument in map(hide_credentials, arguments):
        if argument.replace("_", "-").startswith(_TORCHRUN_FLAG_PREFIXES):
            raise InputError(
                f"{argument} is torchrun's flag: type it before train.py, as in torchrun {argument} ... train.py"
            )
        if argument in _MULTIRUN_FLAGS and "TORCHELASTIC_RUN_ID" in os.environ:
            raise InputError(
                "torchrun starts one run, not a sweep: type python train.py -m ..., "
                "or equipart sweep DIR --ranks N ... for several ranks per run"
            )
        if argument.lstrip("+").startswith(("slurm=", "slurm.")):
            raise InputError(
                f"{argument} is for sweeps, which may have one run: type equipart sweep DIR {argument} ..."
            )


def _keep_multirun_in_run_dir(arguments: list[str]) -> list[str]:
    """Set `hydra.sweep.dir` to `run_dir`, or Hydra writes its logs and an empty folder per job to `multirun/`."""
    run_dir = typed_path(arguments, "run_dir")
    if run_dir is None or any(argument.startswith("hydra.sweep.dir=") for argument in arguments):
        return arguments
    index = next(index for index, each in enumerate(arguments) if each.lstrip("+").startswith("run_dir="))
    return [*arguments[:index], f"hydra.sweep.dir={exact_path(run_dir)}", *arguments[index:]]


def _allow_keys_of_swept_groups(arguments: list[str]) -> list[str]:
    """Hydra tries the overrides on the default of a swept group first. Each job checks these keys for itself."""
    choices = OverridesParser.create().parse_overrides([each for each in arguments if each.split("=")[0] in GROUPS])
    swept = {each.key_or_group for each in choices if each.is_sweep_override()}
    if swept & {"data", "experiment", "preset"}:  # They choose other groups.
        swept |= set(COMPONENTS)
    prefixes = tuple(f"{group}." for group in swept.intersection(COMPONENTS))
    return [f"++{argument}" if argument.startswith(prefixes) else argument for argument in arguments]
