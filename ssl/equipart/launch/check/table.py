"""The tables of `equipart check`."""

import sys

from rich import box
from rich.console import Console
from rich.table import Table


def print_table(headings: list[str], lines: list[list[str]]) -> None:
    table = Table(*headings, box=box.SIMPLE_HEAD)
    for line in lines:
        table.add_row(*line)
    Console(markup=False, highlight=False, width=None if sys.stdout.isatty() else 200).print(table)
