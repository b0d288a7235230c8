"""`equipart check`: the command line. torch is imported only once it runs."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from equipart.errors import InputError
from equipart.launch.processes import Hosts, run_ranks

_GRACE_SECONDS = 3  # for the surviving ranks to name the one that failed


def check(
    nproc: Annotated[
        int | None,
        typer.Option(min=1, help="Ranks to start on this host.", show_default="one per GPU, and at least 2"),
    ] = None,
    rows: Annotated[int, typer.Option(min=1, help="Rows of each rank's float32 tensor.")] = 1024,
    columns: Annotated[int, typer.Option(min=1, help="Columns of each rank's tensor.")] = 1024,
    backend: Annotated[str, typer.Option(help="gloo, nccl, or auto: nccl if each rank has its own GPU.")] = "auto",
    device: Annotated[str, typer.Option(help="Where the tensors are: cpu, cuda or auto.")] = "auto",
    timeout: Annotated[float, typer.Option(min=1, help="Seconds to wait for a rank that is late.")] = 60,
) -> None:
    """Check that all ranks can reach each other and that every collective gives the right answer.

    Run it alone, under torchrun or srun, or in a SageMaker container.
    """
    success = _sagemaker_success_file()
    if success:
        success.unlink(missing_ok=True)

    from equipart.distributed.environment import read_placement
    from equipart.distributed.setup import usable_gpus
    from equipart.launch.sagemaker import sagemaker_hosts, start_sagemaker_ranks

    chosen = None if backend == "auto" else backend
    gpus = usable_gpus(device, chosen)
    if read_placement() is None and not sagemaker_hosts():
        options = {"rows": rows, "columns": columns, "backend": backend, "device": device, "timeout": timeout}
        command = [sys.executable, "-m", __spec__.name, *(f"--{name}={value}" for name, value in options.items())]
        processes = nproc or max(gpus, 1 if backend == "nccl" else 2)
        raise typer.Exit(run_ranks(command, Hosts.alone(processes), grace=_GRACE_SECONDS))
    if nproc is not None:
        raise InputError("--nproc starts ranks on this host alone; leave it out under torchrun, srun and SageMaker")
    start_sagemaker_ranks(grace=_GRACE_SECONDS)

    from equipart.launch.check import run_check

    if not run_check(rows=rows, columns=columns, backend=chosen, device=device, timeout=timeout):
        raise typer.Exit(1)
    if success:
        success.parent.mkdir(parents=True, exist_ok=True)
        success.touch()


def _sagemaker_success_file() -> Path | None:
    folder = os.environ.get("SM_MODEL_DIR")
    return Path(folder, "success") if folder and "SM_HOSTS" in os.environ else None


if __name__ == "__main__":
    try:
        typer.run(check)
    except InputError as error:
        sys.exit(f"error: {error}")
