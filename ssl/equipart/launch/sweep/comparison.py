"""Groups the runs that differ only in their seed, and ranks the groups."""

import itertools
import json
import statistics
from dataclasses import dataclass
from typing import Any

from equipart.common.run_files import score
from equipart.common.schema import defining_settings
from equipart.errors import InputError
from equipart.launch.sweep.status import SCORES, RunState

METRICS = (*SCORES, "rank", "agreement")  # The last two need no labels.


@dataclass(frozen=True)
class Group:
    """Runs that differ only in their seed."""

    settings: dict[str, str]  # enough to distinguish it from the other groups
    other_settings: dict[str, str]  # all remaining settings in which the groups differ
    runs: int
    scored: int
    collapsed: int
    metrics: dict[str, tuple[float, float | None]]  # mean and sample standard deviation over the scored runs
    split: str  # that the scores are of; empty without labels


def get_metrics(summary: dict[str, Any]) -> dict[str, float]:
    """A run's scores, and the label-free health metrics that are comparable between runs."""
    values = summary | summary.get("health", {})
    return {name: values[name] for name in METRICS if values.get(name) is not None}


def compare(states: list[RunState], sort: str | None = None) -> list[Group]:
    """Best first by `ranking_metric`. Groups with a collapsed run come last."""
    by_settings: dict[str, list[RunState]] = {}
    for state in states:
        if state.config:
            key = json.dumps(_settings_without_seed(state), sort_keys=True, default=str)
            by_settings.setdefault(key, []).append(state)
    members = list(by_settings.values())
    if not members:
        return []
    labels = _distinguishing_settings([runs[0] for runs in members])
    others = _other_differences(members, shown=set(labels[0]))
    groups = [_aggregate(*each) for each in zip(labels, others, members, strict=True)]
    metric = ranking_metric(groups, sort)

    def sort_key(group: Group) -> tuple[bool, bool, float]:
        mean, _ = group.metrics.get(metric, (0.0, None))
        return metric not in group.metrics, group.collapsed > 0, -mean

    return sorted(groups, key=sort_key)


def ranking_metric(groups: list[Group], sort: str | None) -> str:
    """`sort` if it is given, and else accuracy, or without labels the effective rank."""
    available = [name for name in METRICS if any(name in group.metrics for group in groups)]
    if sort is None:
        return "acc" if "acc" in available else "rank"
    if sort not in (available or METRICS):
        raise InputError(f"--sort {sort}: these runs have {', '.join(available or METRICS)}")
    return sort


def _aggregate(settings: dict[str, str], other_settings: dict[str, str], runs: list[RunState]) -> Group:
    summaries = [run.summary for run in runs if run.status in ("done", "stopped") and score(run.summary) is not None]
    # A run stopped by train.max_steps has scores too. Do not average them with those of longer runs.
    last_step = max((summary.get("step", 0) for summary in summaries), default=0)
    summaries = [summary for summary in summaries if summary.get("step", 0) == last_step]
    scored = [get_metrics(summary) for summary in summaries]
    split = " and ".join(sorted({str(summary["split"]) for summary in summaries if "split" in summary}))
    metrics = {}
    for name in METRICS:
        values = [run[name] for run in scored if name in run]
        if values:
            std = statistics.stdev(values) if len(values) > 1 else None
            metrics[name] = (statistics.fmean(values), std)
    verdicts = [run.summary.get("health", {}).get("verdict") for run in runs]
    return Group(settings, other_settings, len(runs), len(scored), verdicts.count("collapsed"), metrics, split)


def _settings_without_seed(state: RunState) -> dict[str, Any]:
    settings = defining_settings(state.config, state.job.swept if state.job else [])
    return {key: value for key, value in settings.items() if key != "seed"}


def _distinguishing_settings(states: list[RunState]) -> list[dict[str, str]]:
    """For each run, the swept keys, plus as few others as tell the runs apart: `method`, not every key that it sets."""
    swept = []
    candidates = []
    rows = []
    for state in states:
        overrides = {}
        if state.job:
            swept += [key.lstrip("+") for key in state.job.swept if key != "seed"]
            overrides = {key.lstrip("+"): text for key, text in state.job.overrides.items()}
        settings = _format_values(_settings_without_seed(state))
        candidates += list(settings)
        rows.append(overrides | settings)

    def count_distinct(keys: list[str]) -> int:
        return len({tuple(map(row.get, keys)) for row in rows})

    keys = list(dict.fromkeys(swept))
    choices_first = sorted(dict.fromkeys(candidates), key=lambda key: not key.endswith(("._target_", ".name")))
    for key in choices_first:
        if count_distinct([*keys, key]) > count_distinct(keys):
            keys.append(key)
    return _select_columns(rows, keys)


def _other_differences(groups: list[list[RunState]], shown: set[str]) -> list[dict[str, str]]:
    """For each group, its resolved value of every setting that is not `shown` and differs between the groups."""
    rows = []
    for runs in groups:
        config = next((run.resolved for run in runs if run.resolved), runs[0].config)
        rows.append(_format_values(defining_settings(config)))
    differing = []
    for key in dict.fromkeys(itertools.chain(*rows)):
        values = {row.get(key) for row in rows}
        if len(values) > 1 and key not in shown and key != "seed":
            differing.append(key)
    return _select_columns(rows, differing)


def _select_columns(rows: list[dict[str, str]], keys: list[str]) -> list[dict[str, str]]:
    return [{key: row.get(key, "") for key in keys} for row in rows]


def _format_values(settings: dict[str, Any]) -> dict[str, str]:
    texts = {}
    for key, value in settings.items():
        if not isinstance(value, str):
            texts[key] = json.dumps(value, separators=(",", ":"), default=str)  # YAML also has dates.
        elif key.endswith("._target_"):
            texts[key] = value.rpartition(".")[2]
        else:
            texts[key] = value
    return texts
