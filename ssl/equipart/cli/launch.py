"""The commands `sweep`, `status` and `check`."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from equipart.common.allocator import lasting_imports
from equipart.errors import InputError
from equipart.launch.processes import Hosts, run_ranks

_GRACE_SECONDS = 3  # time for the surviving ranks to report which one failed


def sweep(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The folder for the runs.")],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(help="Overrides of train.py, with a,b,c or range(3); slurm=NAME submits to SLURM."),
    ] = None,
    samples: Annotated[
        int | None, typer.Option(min=1, help="Sample this many settings; each runs with every seed.")
    ] = None,
    at_once: Annotated[int | None, typer.Option(min=1, help="Concurrent runs on this machine.")] = None,
    ranks: Annotated[int | None, typer.Option(min=1, help="Ranks per run on this machine.")] = None,
    config_dir: Annotated[Path | None, typer.Option(help="More YAML files, laid out like conf/.")] = None,
    extend: Annotated[
        int | None, typer.Option(min=1, metavar="EPOCHS", help="Train all runs in DIR on, to this many epochs.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check and list the runs, and start none.")] = False,
    cancel: Annotated[bool, typer.Option("--cancel", help="Stop all runs in DIR, each with a checkpoint.")] = False,
) -> None:
    """Train every combination of values, locally or on SLURM. Repeat the command to resume unfinished runs."""
    if cancel:
        from equipart.launch.sweep.status import cancel_sweep

        if dry_run:
            raise InputError("--cancel has no dry run; equipart status lists what it would stop")
        cancel_sweep(folder)
        return
    with lasting_imports():
        from equipart.launch.sweep.start import sweep as run_sweep

    succeeded = run_sweep(
        folder,
        overrides or [],
        samples=samples,
        at_once=at_once,
        ranks=ranks,
        config_dir=config_dir,
        extend=extend,
        dry_run=dry_run,
    )
    if not succeeded:
        raise typer.Exit(1)


def status(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A sweep, a run, or any folder with runs under it.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print a list with an object for each run.")] = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print the mean and standard deviation over seeds.")] = False,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print the comparison as a Markdown table.")] = False,
    latex: Annotated[bool, typer.Option("--latex", help="Print the comparison as a LaTeX table.")] = False,
    sort: Annotated[
        str | None,
        typer.Option(help="Best first by acc, nmi, ami, ari, knn, linear, rank or agreement; or such as flowers/knn."),
    ] = None,
    scores: Annotated[
        str | None, typer.Option(help="The columns to show, such as knn,linear or flowers or own/acc,flowers/knn.")
    ] = None,
) -> None:
    """Show each run's state, scores and first error, and compare settings over their seeds."""
    from equipart.launch.sweep import status_tables
    from equipart.launch.sweep.status import find_runs, survey

    if sum([as_json, as_csv, markdown, latex]) > 1:
        raise InputError("choose one of --json, --csv, --markdown and --latex")
    if as_json and scores is not None:
        raise InputError("--json prints all scores; leave out --scores")
    states = survey(find_runs(folder), with_scores=True)
    if states and scores is not None:
        sort = sort or status_tables.choose_metrics(states, scores)[0]
    if as_json:
        status_tables.print_json(states, sort)
    elif not states:
        raise InputError(f"there are no runs under {folder}")
    elif as_csv:
        status_tables.print_csv(states, sort, scores)
    elif markdown:
        status_tables.print_markdown(states, sort, scores)
    elif latex:
        status_tables.print_latex(states, sort, scores)
    else:
        status_tables.print_tables(folder, states, sort, scores)


def check(
    nproc: Annotated[
        int | None,
        typer.Option(min=1, help="Ranks to start on this host.", show_default="one per GPU, and at least 2"),
    ] = None,
    rows: Annotated[int, typer.Option(min=1, help="Rows of each rank's float32 tensor.")] = 1024,
    columns: Annotated[int, typer.Option(min=1, help="Columns of each rank's tensor.")] = 1024,
    backend: Annotated[str, typer.Option(help="gloo, nccl, or auto: nccl if each rank has its own GPU.")] = "auto",
    device: Annotated[str, typer.Option(help="Device of the tensors: cpu, cuda or auto.")] = "auto",
    timeout: Annotated[float, typer.Option(min=1, help="Seconds to wait for a late rank.")] = 60,
    collectives_only: Annotated[
        bool, typer.Option("--collectives-only", help="On a GPU, leave out the training steps and the kernels.")
    ] = False,
) -> None:
    """Check that all ranks can reach each other and that every collective gives the right answer.

    On a GPU, also train for a few steps, and compare each Triton kernel with plain PyTorch.

    Run it alone, under torchrun or srun, or in a SageMaker container.
    """
    success_file = _sagemaker_success_file()
    if success_file:
        success_file.unlink(missing_ok=True)

    with lasting_imports():
        from equipart.distributed.startup.initialization import usable_gpus
        from equipart.distributed.startup.rendezvous import read_rank_info
        from equipart.launch.sagemaker import sagemaker_hosts, start_sagemaker_ranks

    backend_name = None if backend == "auto" else backend
    gpus = usable_gpus(device, backend_name)
    if read_rank_info() is None and not sagemaker_hosts():
        options = {"rows": rows, "columns": columns, "backend": backend, "device": device, "timeout": timeout}
        flags = [f"--{name}={value}" for name, value in options.items()]
        if collectives_only:
            flags.append("--collectives-only")
        command = [sys.executable, "-m", "equipart", "check", *flags]
        min_processes = 1 if backend == "nccl" else 2
        processes = nproc or max(gpus, min_processes)
        raise typer.Exit(run_ranks(command, Hosts.alone(processes), grace=_GRACE_SECONDS))
    if nproc is not None:
        raise InputError("--nproc starts ranks on this host alone; leave it out under torchrun, srun and SageMaker")
    start_sagemaker_ranks(grace=_GRACE_SECONDS)

    with lasting_imports():
        from equipart.launch.check.verify import run_check

    passed = run_check(
        rows=rows,
        columns=columns,
        backend=backend_name,
        device=device,
        timeout=timeout,
        collectives_only=collectives_only,
    )
    if not passed:
        raise typer.Exit(1)
    if success_file:
        success_file.parent.mkdir(parents=True, exist_ok=True)
        success_file.touch()


def _sagemaker_success_file() -> Path | None:
    folder = os.environ.get("SM_MODEL_DIR")
    return Path(folder, "success") if folder and "SM_HOSTS" in os.environ else None
