"""The `equipart` command. Each subcommand imports torch itself, so that help is instant."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from equipart.errors import one_line_errors

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def _overview() -> None:
    """Self-supervised clustering of images, on any number of ranks."""


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True, "help_option_names": []})
def train(context: typer.Context) -> None:
    """Train an encoder and cluster its images. Takes the overrides of train.py; --help lists them."""
    from equipart.training.main import main as train_main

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


def main() -> None:
    with one_line_errors():
        app(prog_name="equipart")
