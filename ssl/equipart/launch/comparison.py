"""Runs that differ only in their seed, taken together and ranked."""

import json
import statistics
from dataclasses import dataclass
from typing import Any

from equipart.launch.status import RunState
from equipart.run_files import score
from equipart.schema import defining_settings

SCORES = ("acc", "nmi", "ari", "knn", "linear")
_LABEL_FREE = ("rank", "agreement")


@dataclass(frozen=True)
class Group:
    settings: dict[str, str]  # enough to tell it from the other groups
    also: dict[str, str]  # the further settings in which the groups differ
    runs: int
    scored: int
    collapsed: int
    figures: dict[str, tuple[float, float | None]]  # over the scored runs: the mean, and the sample deviation


def figures(summary: dict[str, Any]) -> dict[str, float]:
    """A run's scores and, whether or not it has labels, the health figures that compare between runs."""
    known = summary | summary.get("health", {})
    return {name: known[name] for name in (*SCORES, *_LABEL_FREE) if known.get(name) is not None}


def compare(states: list[RunState]) -> list[Group]:
    """Best first: by accuracy, or without labels by effective rank. Groups with a collapsed run come last."""
    members: dict[str, list[RunState]] = {}
    for state in states:
        if state.config:
            members.setdefault(json.dumps(_settings(state), sort_keys=True), []).append(state)
    labels = _labels([runs[0] for runs in members.values()])
    further = _further_differences(list(members.values()), shown=set(labels[0]) if labels else set())
    groups = [_group(*each) for each in zip(labels, further, members.values(), strict=True)]
    by = ranked_by(groups)
    return sorted(
        groups, key=lambda group: (by not in group.figures, group.collapsed > 0, -group.figures.get(by, (0,))[0])
    )


def ranked_by(groups: list[Group]) -> str:
    return "acc" if any("acc" in group.figures for group in groups) else "rank"


def _group(settings: dict[str, str], also: dict[str, str], runs: list[RunState]) -> Group:
    scored = [run.summary for run in runs if run.status in ("done", "stopped") and score(run.summary) is not None]
    # A run that train.max_steps cut short has scores too, which must not be averaged with longer runs'.
    furthest = max((summary["step"] for summary in scored), default=0)
    each = [figures(summary) for summary in scored if summary["step"] == furthest]
    columns = {name: [run[name] for run in each if name in run] for name in (*SCORES, *_LABEL_FREE)}
    spreads = {
        name: (statistics.fmean(values), statistics.stdev(values) if len(values) > 1 else None)
        for name, values in columns.items()
        if values
    }
    collapsed = sum(run.summary.get("health", {}).get("verdict") == "collapsed" for run in runs)
    return Group(settings, also, len(runs), len(each), collapsed, spreads)


def _settings(state: RunState) -> dict[str, Any]:
    settings = defining_settings(state.config, state.job.swept if state.job else [])
    return {key: value for key, value in settings.items() if key != "seed"}


def _labels(states: list[RunState]) -> list[dict[str, str]]:
    """The keys that were swept, then as few others as tell the runs apart: `method` rather than all that it sets."""
    swept = dict.fromkeys(key.lstrip("+") for state in states if state.job for key in state.job.swept if key != "seed")
    typed = [
        {key.lstrip("+"): text for key, text in (state.job.overrides if state.job else {}).items()} for state in states
    ]
    resolved = [{key: _text(key, value) for key, value in _settings(state).items()} for state in states]
    rows = [given | settings for given, settings in zip(typed, resolved, strict=True)]
    others = sorted({key: None for settings in resolved for key in settings}, key=lambda key: not _is_choice(key))
    keys = list(swept)

    def distinct(keys: list[str]) -> int:
        return len({tuple(row.get(key) for key in keys) for row in rows})

    for key in others:
        if distinct([*keys, key]) > distinct(keys):
            keys.append(key)
    return [{key: row.get(key, "") for key in keys} for row in rows]


def _further_differences(groups: list[list[RunState]], shown: set[str]) -> list[dict[str, str]]:
    """For each group, its value of every other setting that is not the same in all, as its runs resolved it."""
    rows = []
    for runs in groups:
        config = next((run.resolved for run in runs if run.resolved), runs[0].config)
        rows.append({key: _text(key, value) for key, value in defining_settings(config).items()})
    keys = [key for key in {key: None for row in rows for key in row} if key not in shown | {"seed"}]
    differing = [key for key in keys if len({row.get(key) for row in rows}) > 1]
    return [{key: row.get(key, "") for key in differing} for row in rows]


def _is_choice(key: str) -> bool:
    return key.endswith(("._target_", ".name"))


def _text(key: str, value: Any) -> str:
    if isinstance(value, str):
        return value.rpartition(".")[2] if key.endswith("._target_") else value
    return json.dumps(value, separators=(",", ":"))
