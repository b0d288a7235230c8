"""Sweeps of small runs, and what `equipart status` says of them."""

import io
import json
from contextlib import redirect_stdout

from equipart import cli
from small_runs import small_overrides


def sweep_overrides(data, *overrides):
    return [each for each in small_overrides(data, None, *overrides) if not each.startswith("run_dir=")]


def printed(*arguments):
    """What a command prints, when it is run in this process."""
    with redirect_stdout(io.StringIO()) as output:
        cli.app(list(map(str, arguments)), standalone_mode=False)
    return output.getvalue()


def rows(folder):
    return json.loads(printed("status", folder, "--json"))


def column(folder, key):
    return [row[key] for row in rows(folder)]
