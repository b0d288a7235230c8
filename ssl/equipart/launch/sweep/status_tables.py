"""`equipart status`: prints runs and their comparison as tables, JSON, CSV, Markdown or LaTeX. Text stays text."""

import csv
import json
import math
import re
import sys
from collections import Counter
from pathlib import Path

from equipart.common.console import print_table
from equipart.errors import InputError
from equipart.launch.sweep.comparison import Group, compare, get_metrics, ranking_metric
from equipart.launch.sweep.status import SCORES, RunState

_COLOURS = {
    "done": "green",
    "running": "cyan",
    "failed": "red",
    "collapsed": "red",
    "diverged": "red",
    "worse": "red",
    "stalled": "yellow",
    "drifted": "yellow",
}
_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "[": "{[}",  # At the start of a row, these two would be arguments of the line break before it.
        "*": "{*}",
        "±": r"$\pm$",
        "\n": " ",
    }
)
_MARKDOWN_SYNTAX = re.compile(r"[\\`*\[\]<>|&$~]|(?<![^\W_])_|_(?![^\W_])")  # An underscore within a word is text.


def print_json(states: list[RunState], sort: str | None) -> None:
    rows = [
        {
            "run_dir": str(state.run_dir),
            "status": state.status,
            "reason": state.reason,
            "step": state.summary.get("step", 0),
            "steps": state.summary.get("steps"),
            "restarts": state.summary.get("restarts", 0),
            "health": state.summary.get("health", {}).get("verdict"),
            **get_metrics(state.summary),
            "split": state.summary.get("split"),
            "code": state.code or None,
            "overrides": state.job.overrides if state.job else None,
            "slurm_job": state.job.slurm_job if state.job else None,
        }
        for state in _sort_runs(states, sort)
    ]
    print(json.dumps(rows, indent=2))


def print_csv(states: list[RunState], sort: str | None) -> None:
    groups = compare(states, sort)
    keys = groups[0].settings if groups else {}
    other_keys = groups[0].other_settings if groups else {}
    names = _metric_names(groups)
    header = [*map(_escape_formula, keys), "runs", "scored", "collapsed"]
    for name in names:
        header += [f"{name}_mean", f"{name}_std"]
    header += ["split", *map(_escape_formula, other_keys)]
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(header)
    for group in groups:
        row: list[object] = [*map(_escape_formula, group.settings.values()), group.runs, group.scored, group.collapsed]
        for name in names:
            row += group.metrics.get(name, (None, None))
        row += map(_escape_formula, [group.split, *group.other_settings.values()])
        writer.writerow(row)


def print_markdown(states: list[RunState], sort: str | None) -> None:
    def print_row(cells: list[str]) -> None:
        escaped = [_MARKDOWN_SYNTAX.sub(r"\\\g<0>", cell.replace("\n", " ")) for cell in cells]
        print(f"| {' | '.join(escaped)} |")

    header, rows = _comparison_table(compare(states, sort), sort)
    print_row(header)
    print("|---" * len(header) + "|")
    for row in rows:
        print_row(row)


def print_latex(states: list[RunState], sort: str | None) -> None:
    """A `tabular` that needs no package."""

    def line(cells: list[str]) -> str:
        return " & ".join(cell.translate(_LATEX_ESCAPES) for cell in cells) + r" \\"

    header, rows = _comparison_table(compare(states, sort), sort)
    begin = r"\begin{tabular}{" + "l" * len(header) + "}"
    print(begin, r"\hline", line(header), r"\hline", *map(line, rows), r"\hline", r"\end{tabular}", sep="\n")


def print_tables(folder: Path, states: list[RunState], sort: str | None = None) -> None:
    _print_runs(folder, _sort_runs(states, sort), sort)
    _print_reasons(folder, states)
    snapshots = {state.job.code for state in states if state.job}
    if len(snapshots) > 1:
        print(f"\nThese runs used {len(snapshots)} versions of the code; each job.json names its own.")
    groups = compare(states, sort)
    if len(states) > 1 and any(group.scored for group in groups):
        _print_comparison(groups, sort)


def _sort_runs(states: list[RunState], sort: str | None) -> list[RunState]:
    """Best first by `sort`, and without it in the order of their folders."""
    if sort is None:
        return states
    metric = ranking_metric(compare(states), sort)
    return sorted(states, key=lambda state: -get_metrics(state.summary).get(metric, -math.inf))


def _print_runs(folder: Path, states: list[RunState], sort: str | None) -> None:
    names = [name for name in SCORES if any(name in state.summary for state in states)]
    has_scores = bool(names)
    names = names or ["rank"]
    if sort is not None and sort not in names:
        names.append(sort)
    rows = []
    for state in states:
        summary = state.summary
        step = ""
        restarts = ""
        if "steps" in summary:
            step = f"{summary.get('step', 0)}/{summary['steps']}"
            restarts = str(summary.get("restarts", 0))
        health = summary.get("health", {}).get("verdict", "")
        metrics = get_metrics(summary)
        cells = [_format_metric(name, metrics[name]) if name in metrics else "" for name in names]
        if has_scores:
            cells.append(str(summary.get("split", "")))
        rows.append([_display_name(folder, state), state.status, step, restarts, health, *cells])
    score_titles = [*names, "split"] if has_scores else names
    print_table(["run", "status", "step", "restarts", "health", *score_titles], rows, _COLOURS)
    counts = Counter(state.status for state in states)
    print(", ".join(f"{count} {status}" for status, count in counts.items()))


def _print_reasons(folder: Path, states: list[RunState]) -> None:
    """Print each distinct reason once, with the runs that have it."""
    runs_by_reason: dict[str, list[str]] = {}
    for state in states:
        if state.reason:
            runs_by_reason.setdefault(f"{state.status}: {state.reason}", []).append(_display_name(folder, state))
    for reason, runs in runs_by_reason.items():
        more = f" and {len(runs) - 1} more" if len(runs) > 1 else ""
        print(f"\n{runs[0]}{more}\n  {reason}")


def _print_comparison(groups: list[Group], sort: str | None) -> None:
    metric = ranking_metric(groups, sort)
    order = "accuracy" if metric == "acc" else metric
    if metric == "rank" and sort is None:
        order = "the embeddings' effective rank, since there are no labels"
    splits = {group.split for group in groups if group.split}
    if metric in SCORES and splits:
        order += f" on the {' and '.join(sorted(splits))} split"
    print(f"\nMean ± deviation over seeds, best first by {order}:")
    print_table(*_comparison_table(groups, sort))
    if groups[0].other_settings:
        _print_other_settings(groups)


def _comparison_table(groups: list[Group], sort: str | None) -> tuple[list[str], list[list[str]]]:
    """The header and the rows: the scores, or the label-free figures if the groups are ranked by one of those."""
    if not groups:
        raise InputError("none of these runs has its settings yet")
    by_labels = ranking_metric(groups, sort) in SCORES
    names = [name for name in _metric_names(groups) if (name in SCORES) == by_labels]
    rows = []
    for group in groups:
        cells = [_format_metric(name, *group.metrics[name]) if name in group.metrics else "" for name in names]
        seeds = f"{group.scored}/{group.runs}"
        if group.collapsed:
            seeds += f" ({group.collapsed} collapsed)"
        if group.diverged:
            seeds += f" ({group.diverged} diverged)"
        if by_labels:
            cells.append(group.split)
        rows.append([*group.settings.values(), seeds, *cells])
    score_titles = [*names, "split"] if by_labels else names
    return [*groups[0].settings, "seeds", *score_titles], rows


def _print_other_settings(groups: list[Group]) -> None:
    titles = [" ".join(group.settings.values()) for group in groups]
    rows = [[key, *(group.other_settings[key] for group in groups)] for key in groups[0].other_settings]
    print("\nThese rows also differ in:")
    print_table(["setting", *titles], rows)


def _metric_names(groups: list[Group]) -> list[str]:
    """The metrics that any group has."""
    return list(dict.fromkeys(name for group in groups for name in group.metrics))


def _display_name(folder: Path, state: RunState) -> str:
    if state.run_dir == folder.absolute():
        return str(folder)
    return str(state.run_dir.relative_to(folder.absolute()))


def _format_metric(name: str, value: float, std: float | None = None) -> str:
    digits = 1 if name == "rank" else 4
    text = f"{value:.{digits}f}"
    if std is not None:
        text += f" ± {std:.{digits}f}"
    return text


def _escape_formula(cell: str) -> str:
    """Prefix an apostrophe if a spreadsheet would evaluate the cell as a formula."""
    is_negative_number = re.fullmatch(r"-[\d.]+(e[-+]?\d+)?", cell)
    if cell.startswith(("=", "+", "-", "@", "\t", "\r")) and not is_negative_number:
        return f"'{cell}"
    return cell
