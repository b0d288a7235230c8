"""Groups the runs that differ only in their seed, and ranks the groups."""

import itertools
import json
import statistics
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from equipart.common.nested import flatten
from equipart.common.schema import defining_settings
from equipart.errors import InputError
from equipart.launch.sweep.status import RunState
from equipart.storage.records import score
from equipart.storage.scores import SCORES

LABEL_FREE = ("rank", "agreement")
METRICS = (*SCORES, *LABEL_FREE)


@dataclass(frozen=True)
class Group:
    """Runs of the same code and images that differ only in their seed."""

    settings: dict[str, str]  # enough to distinguish it from the other groups
    other_settings: dict[str, str]  # all remaining settings in which the groups differ
    runs: int  # Runs of one seed count as one, here and below.
    scored: int
    collapsed: int
    diverged: int
    metrics: dict[str, tuple[float, float | None]]  # mean and sample standard deviation over the scored runs
    split: str  # that the runs' own scores are of; empty without labels
    evaluated: dict[str, int]  # how many of the scored runs have scores on each data set of `equipart eval`


def get_metrics(state: RunState) -> dict[str, float]:
    """A run's scores, the comparable label-free health metrics, and scores of `eval`, named as `flowers/test/knn`."""
    values = state.summary | state.summary.get("health", {})
    metrics = {name: values[name] for name in METRICS if values.get(name) is not None}
    for data, scores in state.evaluations.items():
        metrics |= {f"{data}/{name}": value for name, value in scores.items()}
    return metrics


def data_of(metric: str) -> str:
    """Such as `flowers/test`. Empty for a run's own metric."""
    return metric.rpartition("/")[0]


def list_metrics(metrics: Iterable[Iterable[str]]) -> list[str]:
    """Each name once: the runs' own first, and then by data set."""
    names = set(itertools.chain(*metrics))
    return sorted(names, key=lambda name: (data_of(name), METRICS.index(name.rpartition("/")[2])))


def match_metrics(typed: str, available: list[str], flag: str) -> list[str]:
    """Those whose names have the `typed` parts in order: `flowers/test/knn` for `knn`, `flowers` or `flowers/knn`."""

    def matches(name: str) -> bool:
        remaining = iter(name.split("/"))
        return all(part in remaining for part in typed.split("/"))

    if found := list(filter(matches, available)):
        return found
    raise InputError(f"{flag} {typed}: these runs have {', '.join(available)}")


def compare(states: list[RunState], sort: str | None = None) -> list[Group]:
    """Best first by `ranking_metric`. Groups with a collapsed or diverged run come last."""
    members = []
    for alike in _group_by(_settings_and_code, [state for state in states if state.config]):
        # A path may have held other images for each run. One that has not begun goes with the first that has.
        first = next(filter(None, map(_images, alike)), "")
        members += _group_by(lambda state: _images(state) or first, alike)  # noqa: B023 (called at once)
    if not members:
        return []
    labels = _distinguishing_settings([max(runs, key=_images) for runs in members])
    others = _other_differences(members, shown=set(labels[0]))
    groups = [_aggregate(*each) for each in zip(labels, others, members, strict=True)]
    metric = ranking_metric(list_metrics(map(get_metrics, states)), sort)

    def sort_key(group: Group) -> tuple[bool, bool, float]:
        mean, _ = group.metrics.get(metric, (0.0, None))
        return metric not in group.metrics, group.collapsed + group.diverged > 0, -mean

    return sorted(groups, key=sort_key)


def ranking_metric(available: list[str], sort: str | None) -> str:
    """`sort` if it is given, and else the first accuracy, or without any the effective rank."""
    if sort is None:
        return next((name for name in available if name.rpartition("/")[2] == "acc"), "rank")
    if sort in (available or METRICS):
        return sort
    metric, *others = match_metrics(sort, available or list(METRICS), "--sort")
    if others:
        raise InputError(f"--sort {sort} may mean {', '.join([metric, *others])}; type one of them")
    return metric


def _aggregate(settings: dict[str, str], other_settings: dict[str, str], runs: list[RunState]) -> Group:
    ended = [run for run in runs if run.has_ended and score(run.summary) is not None]
    # A run stopped by train.max_steps has scores too. Do not average them with those of longer runs.
    last_step = max((run.summary.get("step", 0) for run in ended), default=0)
    ended = [run for run in ended if run.summary.get("step", 0) == last_step]
    scored = [[get_metrics(run) for run in repeats] for repeats in _group_by(_seed, ended)]
    split = " and ".join(sorted({str(run.summary["split"]) for run in ended if "split" in run.summary}))
    metrics = {}
    for name in list_metrics(itertools.chain(*scored)):
        by_seed = [[run[name] for run in repeats if name in run] for repeats in scored]
        if values := [statistics.fmean(repeats) for repeats in by_seed if repeats]:
            std = statistics.stdev(values) if len(values) > 1 else None
            metrics[name] = (statistics.fmean(values), std)
    evaluated = Counter(data for data, _ in {(data, _seed(run)) for run in ended for data in run.evaluations})
    by_seed_and_verdict = {(_seed(run), run.summary.get("health", {}).get("verdict")) for run in runs}
    verdicts = Counter(verdict for _, verdict in by_seed_and_verdict)
    seeds = len(set(map(_seed, runs)))
    return Group(
        settings,
        other_settings,
        seeds,
        len(scored),
        verdicts["collapsed"],
        verdicts["diverged"],
        metrics,
        split,
        evaluated,
    )


def _group_by(key: Callable[[RunState], str], states: list[RunState]) -> list[list[RunState]]:
    groups: dict[str, list[RunState]] = {}
    for state in states:
        groups.setdefault(key(state), []).append(state)
    return list(groups.values())


def _seed(state: RunState) -> str:
    return str(state.config.get("seed", 0))


def _images(state: RunState) -> str:
    return str(state.summary.get("data", {}).get("fingerprint", ""))[:10]


def _settings_and_code(state: RunState) -> str:
    return json.dumps([_settings_without_seed(state), state.code], sort_keys=True, default=str)


def _settings_without_seed(state: RunState) -> dict[str, Any]:
    settings = defining_settings(state.config, state.job.swept if state.job else [])
    if earlier := state.summary.get("extended_from"):  # It had another schedule than a run of either length.
        settings["train.epochs"] = " then ".join(map(str, [*earlier, state.epochs]))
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
        rows.append(overrides | settings | {"code": state.code or "unknown", "images": _images(state)})

    def count_distinct(keys: list[str]) -> int:
        return len({tuple(map(row.get, keys)) for row in rows})

    if any(state.summary.get("extended_from") for state in states):
        swept.append("train.epochs")
    keys = list(dict.fromkeys(swept))
    choices_first = sorted(dict.fromkeys(candidates), key=lambda key: not key.endswith(("._target_", ".name")))
    for key in [*choices_first, "code", "images"]:
        if count_distinct([*keys, key]) > count_distinct(keys):
            keys.append(key)
    if "code" not in keys and _used_several_versions(states):
        keys.append("code")
    return _select_columns(rows, keys)


def _used_several_versions(states: list[RunState]) -> bool:
    """Whether the code differs by more than that each run has its own method."""
    snapshots = {state.code for state in states if state.job}
    sources: dict[tuple[str, str], set[str]] = {}
    for state in states:
        for part, digest in state.summary.get("code", {}).items():
            target = flatten(state.config).get(f"{part}._target_")
            sources.setdefault((part, str(target)), set()).add(str(digest))
    has_changed = any(state.code_changes for state in states)
    return has_changed or any(len(versions) > 1 for versions in [snapshots, *sources.values()])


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
