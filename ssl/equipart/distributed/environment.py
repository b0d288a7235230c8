"""This process's place in the job, read from the variables that torchrun or srun set."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass

from equipart.errors import InputError


@dataclass(frozen=True)
class Placement:
    rank: int
    world_size: int
    local_rank: int
    address: str
    port: int

    def __post_init__(self) -> None:
        if not 0 <= self.rank < self.world_size:
            raise InputError(f"RANK={self.rank} does not fit WORLD_SIZE={self.world_size}")
        if not 0 < self.port < 2**16:
            raise InputError(f"MASTER_PORT must be between 1 and 65535, not {self.port}")


def read_placement(variables: Mapping[str, str] = os.environ) -> Placement | None:
    """None for a plain single process. torchrun's variables win, since srun may have started torchrun."""
    if "RANK" in variables and "WORLD_SIZE" in variables:
        rank, world_size = integer_variable(variables, "RANK"), integer_variable(variables, "WORLD_SIZE")
        if world_size == 1 and "MASTER_ADDR" not in variables:
            return None
        local_rank = integer_variable(variables, "LOCAL_RANK", 0)
        address, port = _required(variables, "MASTER_ADDR"), integer_variable(variables, "MASTER_PORT")
        return Placement(rank, world_size, local_rank, address, port)
    # An sbatch shell has SLURM_NTASKS and SLURM_PROCID too, but only a step has this.
    if integer_variable(variables, "SLURM_STEP_NUM_TASKS", 1) > 1:
        return _from_srun(variables)
    return None


def _from_srun(variables: Mapping[str, str]) -> Placement:
    # Jobs and steps that share a node need different ports. These lie below Linux's ephemeral range.
    port = (
        15000
        + (integer_variable(variables, "SLURM_JOB_ID") * 31 + integer_variable(variables, "SLURM_STEP_ID")) % 14000
    )
    return Placement(
        rank=integer_variable(variables, "SLURM_PROCID"),
        world_size=integer_variable(variables, "SLURM_STEP_NUM_TASKS"),
        local_rank=integer_variable(variables, "SLURM_LOCALID"),
        address=variables.get("MASTER_ADDR") or _first_host(_required(variables, "SLURM_STEP_NODELIST")),
        port=integer_variable(variables, "MASTER_PORT", port),
    )


def _first_host(nodes: str) -> str:
    """`gpu[07-09,12],cpu1` starts with gpu07."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).split(",")[0]


def _required(variables: Mapping[str, str], name: str) -> str:
    if not variables.get(name):
        raise InputError(f"this process is one rank of several, but the environment variable {name} is not set")
    return variables[name]


def integer_variable(variables: Mapping[str, str], name: str, default: int | None = None) -> int:
    if default is not None and not variables.get(name):
        return default
    text = _required(variables, name)
    try:
        return int(text)
    except ValueError:
        raise InputError(f"the environment variable {name} must be a whole number, not {text!r}") from None
