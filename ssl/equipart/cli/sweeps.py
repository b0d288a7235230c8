"""The `equipart` command. Each subcommand imports torch itself, so that help is instant."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from equipart.allocator import keep_freed_memory
from equipart.cluster_commands import cluster, export, predict
from equipart.errors import InputError, one_line_errors
from equipart.launch.check_command import check

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def _overview() -> None:
    """Self-supervised clustering of images, on any number of ranks."""


for command in (cluster, predict, export, check):
    app.command()(command)


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True, "help_option_names": []})
def train(context: typer.Context) -> None:
    """Train an encoder and cluster its images. Takes the overrides of train.py; --help lists them."""
    sys.argv[1:] = context.args
    train_main()


@app.command("eval")
def evaluate(
    run_dir: Annotated[Path, typer.Argument(help="A run, finished or not.")],
    data_root: Annotated[Path | None, typer.Option(help="Where the run's data is, if it has moved.")] = None,
    device: Annotated[str, typer.Option(help="auto, cpu or cuda.")] = "auto",
) -> None:
    """Score a run against its labels: matched accuracy, NMI, AMI, ARI, kNN and a linear probe."""
    from equipart.distributed import destroy_process_group
    from equipart.training.evaluate import evaluate as evaluate_run

    evaluate_run(run_dir, data_root=data_root, device=device)
    destroy_process_group()


@app.command()
def sweep(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Where the runs go.")],
    overrides: Annotated[
        list[str] | None, typer.Argument(help="Those of train.py, with a,b,c or range(3); slurm=NAME submits to SLURM.")
    ] = None,
    samples: Annotated[int | None, typer.Option(min=1, help="Draw this many settings, each for every seed.")] = None,
    at_once: Annotated[int | None, typer.Option(min=1, help="Runs side by side on this machine.")] = None,
    ranks: Annotated[int | None, typer.Option(min=1, help="Ranks per run on this machine.")] = None,
    config_dir: Annotated[Path | None, typer.Option(help="More YAML files, laid out like conf/.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check and list the runs, and start none.")] = False,
    cancel: Annotated[bool, typer.Option("--cancel", help="Stop all runs in DIR, each with a checkpoint.")] = False,
) -> None:
    """Train every combination of values, here or on SLURM. The same command again starts only what is unfinished."""
    if cancel:
        from equipart.launch.cancel import cancel as cancel_sweep

        if dry_run:
            raise InputError("--cancel has no dry run; equipart status lists what it would stop")
        cancel_sweep(folder)
        return
    from equipart.launch.sweep import sweep as run_sweep

    if not run_sweep(
        folder, overrides or [], samples=samples, at_once=at_once, ranks=ranks, config_dir=config_dir, dry_run=dry_run
    ):
        raise typer.Exit(1)


@app.command()
def status(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A sweep, a run, or any folder with runs under it.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print a list with an object for each run.")] = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print the means and deviations over seeds.")] = False,
) -> None:
    """Show each run's state, scores and first error, and compare settings over their seeds."""
    from equipart.launch import tables
    from equipart.launch.status import find_runs, survey

    if as_json and as_csv:
        raise InputError("choose one of --json and --csv")
    states = survey(find_runs(folder))
    if as_json:
        tables.print_json(states)
    elif not states:
        raise InputError(f"there are no runs under {folder}")
    elif as_csv:
        tables.print_csv(states)
    else:
        tables.print_tables(folder, states)


def train_main() -> None:
    """What `train.py` runs."""
    from equipart.launch.sagemaker import start_sagemaker_ranks

    with one_line_errors():
        start_sagemaker_ranks()
    keep_freed_memory()
    from equipart.training.main import main as hydra_main

    hydra_main()


def main() -> None:
    keep_freed_memory()
    with one_line_errors():
        app(prog_name="equipart")
