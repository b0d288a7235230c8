"""This process's rank and rendezvous address, read from the variables that torchrun or srun set."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass

from equipart.errors import InputError

# The ports of srun steps lie below Linux's ephemeral range.
_MIN_SRUN_PORT = 15000
_NUM_SRUN_PORTS = 14000


@dataclass(frozen=True)
class RankInfo:
    """A rank within its job. `address` and `port` are those of the rendezvous store."""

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


def read_rank_info(variables: Mapping[str, str] = os.environ) -> RankInfo | None:
    """None for a plain single process. torchrun's variables take precedence, since srun may have started torchrun."""
    if "RANK" in variables and "WORLD_SIZE" in variables:
        rank = integer_variable(variables, "RANK")
        world_size = integer_variable(variables, "WORLD_SIZE")
        if world_size == 1 and "MASTER_ADDR" not in variables:
            return None
        local_rank = integer_variable(variables, "LOCAL_RANK", 0)
        address = _require_variable(variables, "MASTER_ADDR")
        port = integer_variable(variables, "MASTER_PORT")
        return RankInfo(rank, world_size, local_rank, address, port)
    # An sbatch shell has SLURM_NTASKS and SLURM_PROCID too, but only an srun step has this variable.
    if integer_variable(variables, "SLURM_STEP_NUM_TASKS", 1) > 1:
        return _read_srun_variables(variables)
    return None


def _read_srun_variables(variables: Mapping[str, str]) -> RankInfo:
    # Jobs and steps that share a node need different ports.
    job_id = integer_variable(variables, "SLURM_JOB_ID")
    step_id = integer_variable(variables, "SLURM_STEP_ID")
    default_port = _MIN_SRUN_PORT + (job_id * 31 + step_id) % _NUM_SRUN_PORTS
    return RankInfo(
        rank=integer_variable(variables, "SLURM_PROCID"),
        world_size=integer_variable(variables, "SLURM_STEP_NUM_TASKS"),
        local_rank=integer_variable(variables, "SLURM_LOCALID"),
        address=variables.get("MASTER_ADDR") or _first_host(_require_variable(variables, "SLURM_STEP_NODELIST")),
        port=integer_variable(variables, "MASTER_PORT", default_port),
    )


def _first_host(nodes: str) -> str:
    """The first host of a SLURM node list: gpu07 for `gpu[07-09,12],cpu1`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).split(",")[0]


def _require_variable(variables: Mapping[str, str], name: str) -> str:
    if not variables.get(name):
        raise InputError(f"this process is one rank of several, but the environment variable {name} is not set")
    return variables[name]


def integer_variable(variables: Mapping[str, str], name: str, default: int | None = None) -> int:
    """Parse an environment variable as an integer. It is required unless there is a `default`."""
    if default is not None and not variables.get(name):
        return default
    text = _require_variable(variables, name)
    try:
        return int(text)
    except ValueError:
        raise InputError(f"the environment variable {name} must be a whole number, not {text!r}") from None
