"""The commands `sweep` and `status`."""

from pathlib import Path
from typing import Annotated

import typer

from equipart.errors import InputError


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
    from equipart.launch.sweep.start import sweep as run_sweep

    succeeded = run_sweep(
        folder, overrides or [], samples=samples, at_once=at_once, ranks=ranks, config_dir=config_dir, dry_run=dry_run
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
        str | None, typer.Option(help="Best first by acc, nmi, ami, ari, knn, linear, rank or agreement.")
    ] = None,
) -> None:
    """Show each run's state, scores and first error, and compare settings over their seeds."""
    from equipart.launch.sweep import status_tables
    from equipart.launch.sweep.status import find_runs, survey

    if sum([as_json, as_csv, markdown, latex]) > 1:
        raise InputError("choose one of --json, --csv, --markdown and --latex")
    states = survey(find_runs(folder))
    if as_json:
        status_tables.print_json(states, sort)
    elif not states:
        raise InputError(f"there are no runs under {folder}")
    elif as_csv:
        status_tables.print_csv(states, sort)
    elif markdown:
        status_tables.print_markdown(states, sort)
    elif latex:
        status_tables.print_latex(states, sort)
    else:
        status_tables.print_tables(folder, states, sort)
