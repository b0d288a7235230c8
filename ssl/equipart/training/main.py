"""The Hydra entry point behind `train.py` and `equipart train`."""

import os
import re
import sys
from contextlib import suppress
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from equipart.distributed import destroy_process_group
from equipart.errors import InputError, one_line_errors
from equipart.run_files import score
from equipart.stopping import Stopped, run_or_exit
from equipart.training.config import CONFIG_DIR, plain_errors, register_configs, to_settings
from equipart.training.loop import run_dir_override, train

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
        _keep_multirun_in_run_dir(sys.argv)
        register_configs(sys.argv[1:])
        run_job()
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
    return score(run_or_exit(lambda: train(to_settings(config)))) or 0.0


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
