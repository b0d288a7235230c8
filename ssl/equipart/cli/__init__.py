"""The `equipart` command and `train.py`. Commands import torch lazily, so that `--help` is instant."""

import sys

import typer

from equipart.cli.clusters import cluster, compare, export, predict, select, similar
from equipart.cli.launch import check, status, sweep
from equipart.cli.training import evaluate, train, train_main
from equipart.common.allocator import keep_freed_memory
from equipart.errors import one_line_errors
from equipart_data.sources.locations import is_url, without_credentials

__all__ = ["app", "main", "train_main"]

_PASS_TO_HYDRA = {"allow_extra_args": True, "ignore_unknown_options": True, "help_option_names": []}

app = typer.Typer(
    help="Self-supervised clustering of images, on any number of ranks.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
app.command()(cluster)
app.command()(predict)
app.command()(similar)
app.command()(compare)
app.command()(select)
app.command()(export)
app.command()(check)
app.command(context_settings=_PASS_TO_HYDRA)(train)
app.command("eval")(evaluate)
app.command()(sweep)
app.command()(status)


def main() -> None:
    keep_freed_memory()
    # Typer would print the URLs that it has no place for, as when the shell has expanded {0..9}.
    sys.argv[1:] = [without_credentials(each) if is_url(each) or each[:2] == "--" else each for each in sys.argv[1:]]
    with one_line_errors():
        app(prog_name="equipart")
