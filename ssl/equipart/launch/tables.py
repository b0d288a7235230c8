"""`equipart status`: runs and their comparison as tables, as JSON or as CSV."""

import csv
import json
import re
import sys
from collections import Counter
from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

from equipart.launch.comparison import SCORES, Group, compare, figures, ranked_by
from equipart.launch.status import RunState

_COLOURS = {
    "done": "green",
    "running": "cyan",
    **dict.fromkeys(["failed", "collapsed", "worse"], "red"),
    **dict.fromkeys(["stalled", "drifted"], "yellow"),
}
_WIDTH_IN_A_FILE = 10_000


def print_json(states: list[RunState]) -> None:
    rows = [
        {
            "run_dir": str(state.run_dir),
            "status": state.status,
            "reason": state.reason,
            "step": state.summary.get("step", 0),
            "steps": state.summary.get("steps"),
            "restarts": state.summary.get("restarts", 0),
            "health": state.summary.get("health", {}).get("verdict"),
            **figures(state.summary),
            "overrides": state.job and state.job.overrides,
            "slurm_job": state.job and state.job.slurm_job,
        }
        for state in states
    ]
    print(json.dumps(rows, indent=2))


def print_csv(states: list[RunState]) -> None:
    groups = compare(states)
    keys, names = _columns(groups)
    writer = csv.writer(sys.stdout, lineterminator="\n")
    spreads = [f"{name}_{part}" for name in names for part in ("mean", "std")]
    further = groups[0].also if groups else {}
    writer.writerow([*map(_as_text, keys), "runs", "scored", "collapsed", *spreads, *map(_as_text, further)])
    for group in groups:
        numbers = [number for name in names for number in group.figures.get(name, (None, None))]
        settings, also = map(_as_text, group.settings.values()), map(_as_text, group.also.values())
        writer.writerow([*settings, group.runs, group.scored, group.collapsed, *numbers, *also])


def print_tables(folder: Path, states: list[RunState]) -> None:
    names = [name for name in SCORES if any(name in state.summary for state in states)] or ["rank"]
    rows = []
    for state in states:
        summary, known = state.summary, figures(state.summary)
        progress = (
            [f"{summary['step']}/{summary['steps']}", str(summary["restarts"])] if "steps" in summary else ["", ""]
        )
        scores = [_figure(name, known[name]) if name in known else "" for name in names]
        rows.append(
            [_name(folder, state), state.status, *progress, summary.get("health", {}).get("verdict", ""), *scores]
        )
    _print_table(["run", "status", "step", "restarts", "health", *names], rows)
    print(", ".join(f"{count} {status}" for status, count in Counter(state.status for state in states).items()))

    affected: dict[str, list[str]] = {}
    for state in states:
        if state.reason:
            affected.setdefault(f"{state.status}: {state.reason}", []).append(_name(folder, state))
    for reason, runs in affected.items():
        print(f"\n{runs[0]}{f' and {len(runs) - 1} more' * (len(runs) > 1)}\n  {reason}")
    if len(codes := {state.job.code for state in states if state.job}) > 1:
        print(f"\nThese runs used {len(codes)} versions of the code; each job.json names its own.")
    groups = compare(states)
    if len(states) > 1 and any(group.scored for group in groups):
        _print_comparison(groups)


def _print_comparison(groups: list[Group]) -> None:
    keys, names = _columns(groups)
    labelled = ranked_by(groups) == "acc"
    names = [name for name in names if (name in SCORES) == labelled]
    rows = []
    for group in groups:
        cells = [_figure(name, *group.figures[name]) if name in group.figures else "" for name in names]
        seeds = f"{group.scored}/{group.runs}" + f" ({group.collapsed} collapsed)" * bool(group.collapsed)
        rows.append([*group.settings.values(), seeds, *cells])
    order = "accuracy" if labelled else "the embeddings' effective rank, since there are no labels"
    print(f"\nMean ± deviation over seeds, best first by {order}:")
    _print_table([*keys, "seeds", *names], rows)
    if groups[0].also:
        print("\nThese rows also differ in:")
        titles = [" ".join(group.settings.values()) for group in groups]
        _print_table(["setting", *titles], [[key, *(group.also[key] for group in groups)] for key in groups[0].also])


def _print_table(header: list[str], rows: list[list[str]]) -> None:
    table = Table(box=None, pad_edge=False)
    for title in header:
        table.add_column(Text(title), overflow="fold")
    for row in rows:
        table.add_row(*(Text(cell, _COLOURS.get(cell, "")) for cell in row))  # Text, so that [4,8] is not markup.
    Console(width=None if sys.stdout.isatty() else _WIDTH_IN_A_FILE).print(table)


def _columns(groups: list[Group]) -> tuple[list[str], list[str]]:
    """The settings that differ, and the figures that any group has."""
    names = {name: None for group in groups for name in group.figures}
    return list(groups[0].settings) if groups else [], list(names)


def _name(folder: Path, state: RunState) -> str:
    return str(folder if state.run_dir == folder.absolute() else state.run_dir.relative_to(folder.absolute()))


def _figure(name: str, value: float, deviation: float | None = None) -> str:
    digits = 1 if name == "rank" else 4
    return f"{value:.{digits}f}" + ("" if deviation is None else f" ± {deviation:.{digits}f}")


def _as_text(cell: str) -> str:
    """An apostrophe keeps a spreadsheet from running the cell as a formula."""
    is_formula = cell.startswith(("=", "+", "-", "@", "\t", "\r")) and not re.fullmatch(r"-[\d.]+(e[-+]?\d+)?", cell)
    return f"'{cell}" if is_formula else cell
