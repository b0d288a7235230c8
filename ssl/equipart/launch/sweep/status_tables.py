"""`equipart status`: prints runs and their comparison as tables, JSON, CSV, Markdown or LaTeX. Text stays text."""

import csv
import itertools
import json
import math
import re
import shutil
import sys
from collections import Counter
from pathlib import Path

from equipart.common.console import print_table
from equipart.errors import InputError
from equipart.launch.sweep.comparison import (
    LABEL_FREE,
    Group,
    compare,
    data_of,
    get_metrics,
    list_metrics,
    match_metrics,
    ranking_metric,
)
from equipart.launch.sweep.status import RunState
from equipart.storage.scores import SCORES

_USUAL_SCORES = ("acc", "knn", "linear")  # of each data set, so that several fit side by side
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
        "\r": " ",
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
            **{name: value for name, value in get_metrics(state).items() if not data_of(name)},
            "split": state.summary.get("split"),
            "evaluations": state.evaluations,
            "extended_from": state.summary.get("extended_from", []),
            "code": state.code or None,
            "overrides": state.job.overrides if state.job else None,
            "slurm_job": state.job.slurm_job if state.job else None,
        }
        for state in _sort_runs(states, sort)
    ]
    print(json.dumps(rows, indent=2))


def print_csv(states: list[RunState], sort: str | None, scores: str | None) -> None:
    groups = compare(states, sort)
    keys = groups[0].settings if groups else {}
    other_keys = groups[0].other_settings if groups else {}
    names = choose_metrics(states, scores) or list_metrics(group.metrics for group in groups)
    data_sets = list(dict.fromkeys(filter(None, map(data_of, names))))
    header = [*keys, "runs", "scored", "collapsed"]
    for name in names:
        header += [f"{name}_mean", f"{name}_std"]
    header += ["split", *(f"{data}/scored" for data in data_sets), *other_keys]
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(map(_escape_formula, header))
    for group in groups:
        row: list[object] = [*map(_escape_formula, group.settings.values()), group.runs, group.scored, group.collapsed]
        for name in names:
            row += group.metrics.get(name, (None, None))
        row += [_escape_formula(group.split), *(group.evaluated.get(data, 0) for data in data_sets)]
        row += map(_escape_formula, group.other_settings.values())
        writer.writerow(row)


def print_markdown(states: list[RunState], sort: str | None, scores: str | None) -> None:
    def print_row(cells: list[str]) -> None:
        escaped = [_MARKDOWN_SYNTAX.sub(r"\\\g<0>", re.sub(r"[\r\n]", " ", cell)) for cell in cells]
        print(f"| {' | '.join(escaped)} |")

    header, rows = _comparison_table(states, compare(states, sort), sort, scores)
    print_row(header)
    print("|---" * len(header) + "|")
    for row in rows:
        print_row(row)


def print_latex(states: list[RunState], sort: str | None, scores: str | None) -> None:
    """A `tabular` that needs no package."""

    def line(cells: list[str]) -> str:
        return " & ".join(cell.translate(_LATEX_ESCAPES) for cell in cells) + r" \\"

    header, rows = _comparison_table(states, compare(states, sort), sort, scores)
    begin = r"\begin{tabular}{" + "l" * len(header) + "}"
    print(begin, r"\hline", line(header), r"\hline", *map(line, rows), r"\hline", r"\end{tabular}", sep="\n")


def print_tables(folder: Path, states: list[RunState], sort: str | None = None, scores: str | None = None) -> None:
    _print_runs(folder, _sort_runs(states, sort), sort, scores)
    _print_reasons(folder, states)
    snapshots = {state.job.code for state in states if state.job}
    if len(snapshots) > 1:
        print(f"\nThese runs used {len(snapshots)} versions of the code; each job.json names its own.")
    groups = compare(states, sort)
    if len(states) > 1 and any(group.scored for group in groups):
        _print_comparison(states, groups, sort, scores)


def _sort_runs(states: list[RunState], sort: str | None) -> list[RunState]:
    """Best first by `sort`, and without it in the order of their folders."""
    if sort is None:
        return states
    metric = ranking_metric(_available(states), sort)
    return sorted(states, key=lambda state: -get_metrics(state).get(metric, -math.inf))


def _available(states: list[RunState]) -> list[str]:
    return list_metrics(map(get_metrics, states))


def choose_metrics(states: list[RunState], scores: str | None) -> list[str]:
    """Those that --scores names, if it was given."""
    if scores is None:
        return []
    return list_metrics(match_metrics(each.strip(), _available(states), "--scores") for each in scores.split(","))


def _usual_metrics(states: list[RunState], sort: str | None) -> list[str]:
    """All scores from the runs' ends, the main ones from `eval`, and what the runs are ranked by."""
    available = _available(states)
    names = [name for name in available if name in SCORES or name.rpartition("/")[2] in _USUAL_SCORES]
    return list_metrics([names, [ranking_metric(available, sort)] if sort or not names else []])


def _print_runs(folder: Path, states: list[RunState], sort: str | None, scores: str | None) -> None:
    names = choose_metrics(states, scores) or _usual_metrics(states, sort)
    own = [name for name in names if not data_of(name)]
    titles = [*own, *["split"] * any(name in SCORES for name in own), *filter(data_of, names)]
    rows = []
    for state in states:
        summary = state.summary
        step = ""
        restarts = ""
        if "steps" in summary:
            step = f"{summary.get('step', 0)}/{summary['steps']}"
            restarts = str(summary.get("restarts", 0))
        health = summary.get("health", {}).get("verdict", "")
        cells = {name: _format_metric(name, value) for name, value in get_metrics(state).items()}
        cells["split"] = str(summary.get("split", ""))
        figures = [cells.get(title, "") for title in titles]
        rows.append([_display_name(folder, state), state.status, step, restarts, health, *figures])
    _print_side_by_side(["run", "status", "step", "restarts", "health", *titles], rows, 1)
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


def _print_comparison(states: list[RunState], groups: list[Group], sort: str | None, scores: str | None) -> None:
    metric = ranking_metric(_available(states), sort)
    order = "accuracy" if metric == "acc" else metric
    if metric == "rank" and sort is None:
        order = "the embeddings' effective rank, since there are no labels"
    splits = {group.split for group in groups if group.split}
    if metric in SCORES and splits:
        order += f" on the {' and '.join(sorted(splits))} split"
    print(f"\nMean ± deviation over seeds, best first by {order}:")
    _print_side_by_side(*_comparison_table(states, groups, sort, scores), len(groups[0].settings))
    if groups[0].other_settings:
        _print_other_settings(groups)


def _print_side_by_side(header: list[str], rows: list[list[str]], naming_columns: int) -> None:
    """Each data set's name goes above its columns. Those that do not fit the terminal go into a further table."""
    room = shutil.get_terminal_size().columns if sys.stdout.isatty() else math.inf
    columns = [list(column) for column in zip(header, *rows, strict=True)]
    names = columns[:naming_columns]
    tables: list[list[list[str]]] = []
    for data, members in itertools.groupby(columns[naming_columns:], lambda column: data_of(column[0])):
        block = [[title.rpartition("/")[2], *cells] for title, *cells in members]
        block[0][0] = f"{data}\n{block[0][0]}".lstrip("\n")
        if tables and sum(2 + max(map(len, "\n".join(each).split("\n"))) for each in tables[-1] + block) <= room:
            tables[-1] += block
        else:
            tables.append(names + block)
    for table in tables:
        if table is not tables[0]:
            print()
        titles, *cells = map(list, zip(*table, strict=True))
        print_table(titles, cells, _COLOURS)


def _comparison_table(
    states: list[RunState], groups: list[Group], sort: str | None, scores: str | None
) -> tuple[list[str], list[list[str]]]:
    """The header and the rows: the scores, or the label-free figures if the groups are ranked by one of those."""
    if not groups:
        raise InputError("none of these runs has its settings yet")
    names = choose_metrics(states, scores)
    if not names:
        is_label_free = ranking_metric(_available(states), sort) in LABEL_FREE
        usual = LABEL_FREE if is_label_free else _usual_metrics(states, sort)
        names = [name for name in usual if any(name in group.metrics for group in groups)]
    titles = ["seeds"]
    for data, members in itertools.groupby(names, data_of):
        columns = list(members)
        titles += [f"{data}/seeds", *columns] if data else [*columns, *["split"] * (columns[0] in SCORES)]
    rows = []
    for group in groups:
        cells = {name: _format_metric(name, *values) for name, values in group.metrics.items()}
        cells |= {f"{data}/seeds": f"{group.evaluated.get(data, 0)}/{group.runs}" for data in map(data_of, names)}
        cells |= {"seeds": f"{group.scored}/{group.runs}", "split": group.split}
        if group.collapsed:
            cells["seeds"] += f" ({group.collapsed} collapsed)"
        if group.diverged:
            cells["seeds"] += f" ({group.diverged} diverged)"
        rows.append([*group.settings.values(), *(cells.get(title, "") for title in titles)])
    return [*groups[0].settings, *titles], rows


def _print_other_settings(groups: list[Group]) -> None:
    titles = [" ".join(group.settings.values()) for group in groups]
    rows = [[key, *(group.other_settings[key] for group in groups)] for key in groups[0].other_settings]
    print("\nThese rows also differ in:")
    print_table(["setting", *titles], rows)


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
