"""The Hydra entry point behind `train.py` and `equipart train`."""

import argparse
import os
import re
import sys
from contextlib import suppress
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from equipart.distributed import destroy_process_group
from equipart.errors import InputError, one_line_errors
from equipart.run_files import score
from equipart.stopping import Stopped, run_or_exit
from equipart.training.announcements import run_dir_override
from equipart.training.config import (
    allow_stored_keys,
    compose_request,
    plain_errors,
    register_configs,
    settings_for,
    to_request,
    with_any_encoder,
)
from equipart.training.loop import train
from equipart.training.request import CONFIG_DIR, search_path_override

_TORCHRUN_FLAGS = (
    *("--nproc", "--nnodes", "--node-rank", "--standalone", "--rdzv", "--master", "--local-"),
    *("--max-restarts", "--monitor-interval", "--signals-to-handle", "--log-dir", "--tee", "--redirects"),
)
_MULTIRUN_FLAGS = ("-m", "--multirun", "hydra.mode=MULTIRUN")


def main() -> None:
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Otherwise Hydra prints errors itself, with a traceback.
    sys.path.append(str(Path.cwd()))  # A `_target_` may be a module in the user's folder.
    with one_line_errors(), plain_errors(sys.argv[1:]), suppress(Stopped):
        _check_flags(sys.argv[1:])
        if _print_config_if_asked(sys.argv[1:]):
            return
        _keep_multirun_in_run_dir(sys.argv)
        sys.argv[1:] = allow_stored_keys(sys.argv[1:])
        register_configs(sys.argv[1:])
        with_any_encoder(run_job)
    destroy_process_group()


@hydra.main(str(CONFIG_DIR), "config", version_base="1.3")
def run_job(config: DictConfig) -> float:
    """Return a score for Hydra's sweepers to maximise: cluster accuracy, or without labels the effective rank."""
    job = HydraConfig.get()
    if job.mode != RunMode.MULTIRUN:
        with one_line_errors(), plain_errors():  # Here, or Hydra would first print all the overrides again.
            return _train(config)
    repeatable = job.sweeper._target_.endswith(".BasicSweeper")  # Others draw new values each time.
    if config.run_dir is None and job.job.num == 0 and repeatable:
        print(f"to continue this multirun later, repeat the command with {run_dir_override(job.sweep.dir)}")
    config.run_dir = job.runtime.output_dir if config.run_dir is None else f"{config.run_dir}/{job.job.num}"
    return _train(config)


def _train(config: DictConfig) -> float:
    return score(run_or_exit(lambda: train(settings_for(to_request(config, HydraConfig.get()))))) or 0.0


def _print_config_if_asked(arguments: list[str]) -> bool:
    """Answer `--cfg job`, since Hydra would print the config before its recipe is applied."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--cfg", "-c")
    parser.add_argument("--package", "-p", default="_global_")
    parser.add_argument("--config-dir", "-cd", type=Path)
    parser.add_argument("--resolve", action="store_true")
    flags, overrides = parser.parse_known_args(arguments)
    if flags.cfg != "job" or any(override.startswith("-") for override in overrides):
        return False
    if flags.config_dir is not None:
        overrides.append(search_path_override(flags.config_dir))
    node = compose_request(overrides).config
    if flags.package != "_global_":
        node = OmegaConf.select(OmegaConf.create(node), flags.package)
        if not OmegaConf.is_config(node):
            raise InputError(f"--package {flags.package} is not a group of settings")
        print(f"# @package {flags.package}")
    print(OmegaConf.to_yaml(node), end="")
    return True


def _check_flags(arguments: list[str]) -> None:
    for argument in arguments:
        if argument.replace("_", "-").startswith(_TORCHRUN_FLAGS):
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


def _keep_multirun_in_run_dir(arguments: list[str]) -> None:
    """Otherwise Hydra puts its logs, and an empty folder for each job, under `multirun/`."""
    if any(argument.startswith("hydra.sweep.dir=") for argument in arguments):
        return
    for place, argument in enumerate(arguments):
        if re.fullmatch(r"run_dir=(?!null$|~)[^,$(]+", argument):
            arguments.insert(place, argument.replace("run_dir", "hydra.sweep.dir", 1))
            return
