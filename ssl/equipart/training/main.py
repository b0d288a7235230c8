"""The Hydra entry point behind `train.py` and `equipart train`."""

import os
import sys
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from equipart.distributed import destroy_process_group
from equipart.errors import InputError, one_line_errors
from equipart.training.config import CONFIG_DIR, plain_errors, register_configs, to_settings
from equipart.training.loop import train

_TORCHRUN_FLAGS = ("--nproc", "--nnodes", "--standalone", "--rdzv", "--max-restarts", "--master", "--node-rank")


def main() -> None:
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Otherwise Hydra prints errors itself, with a traceback.
    sys.path.append(str(Path.cwd()))  # A `_target_` may be a module in the user's folder.
    with one_line_errors(), plain_errors():
        _check_flags(sys.argv[1:])
        register_configs(sys.argv[1:])
        run_job()
    destroy_process_group()


@hydra.main(str(CONFIG_DIR), "config", version_base="1.3")
def run_job(config: DictConfig) -> float:
    """Return a score for Hydra's sweepers to maximise: cluster accuracy, or without labels the effective rank."""
    job = HydraConfig.get()
    if job.mode == RunMode.MULTIRUN:
        config.run_dir = job.runtime.output_dir if config.run_dir is None else f"{config.run_dir}/{job.job.num}"
    summary = train(to_settings(config))
    return summary.get("acc", summary.get("health", {}).get("rank", 0.0))


def _check_flags(arguments: list[str]) -> None:
    for argument in arguments:
        if argument.replace("_", "-").startswith(_TORCHRUN_FLAGS):
            raise InputError(
                f"{argument} is torchrun's flag: type it before train.py, as in torchrun {argument} ... train.py"
            )
        if argument in ("-m", "--multirun") and "TORCHELASTIC_RUN_ID" in os.environ:
            raise InputError(
                "torchrun starts one run, not a sweep: type python train.py -m ..., "
                "or equipart sweep DIR ... for several ranks per run"
            )
