"""Which run in a sweep's folder a job stands for. A run is known by what was asked of it, not by the defaults."""

import copy
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from equipart.launch.jobs import Job
from equipart.run_files import flatten, put
from equipart.schema import defining_settings, mark_of
from equipart.training.request import GROUPS, Request
from equipart.training.stored import completed, makes_same_choices


def place_jobs(sweep_dir: Path, jobs: Sequence[Job], earlier: Mapping[Path, Job]) -> dict[Path, Job]:
    """Give each job a folder. One that repeats an earlier run, or adds a seed to it, takes that run's settings."""
    runs = {run_dir: _Run(job) for run_dir, job in earlier.items()}
    placed: dict[Path, Job] = {}
    for job in jobs:
        wanted = _Run(job)
        alike = [run_dir for run_dir, run in runs.items() if wanted.repeats(run)]
        alike.sort(key=lambda run_dir: runs[run_dir].settings != wanted.settings)
        same = [run_dir for run_dir in alike if runs[run_dir].seed == wanted.seed and run_dir not in placed]
        if alike:
            job.config = _inherited(earlier[(same or alike)[0]].config, job)
        placed[same[0] if same else sweep_dir / job.folder_name] = job
    return placed


class _Run:
    def __init__(self, job: Job) -> None:
        self.config = job.config
        self.settings = defining_settings(completed(job.config), job.swept)
        self.seed = self.settings.pop("seed")
        # A job of format 1 may have recorded only its overrides.
        typed = {key.lstrip("+~"): value for key, value in job.overrides.items()}
        asked = set(typed if job.asked is None else job.asked)
        self.keys = asked - set(GROUPS)
        self.groups = frozenset(asked & set(GROUPS))
        self.choices = job.choices or {"experiment": None, "optim": None} | {key: typed[key] for key in self.groups}

    def repeats(self, earlier: "_Run") -> bool:
        """Whether the two agree, but for the seed, in all that was asked of either."""
        if self.settings == earlier.settings:
            return True
        if any(self._value(key) != earlier._value(key) for key in self.keys | earlier.keys):
            return False
        request = Request(self.config, frozenset(self.keys), self.groups | earlier.groups, dict(self.choices))
        return makes_same_choices(earlier.config, earlier.choices, request)

    def _value(self, key: str) -> Any:
        """For a whole view, as in `~views.small`, its settings."""
        if key in self.settings or not key.startswith("views.") or key.count(".") > 1:
            return self.settings.get(key)
        return {name: value for name, value in self.settings.items() if name.startswith(f"{key}.")}


def _inherited(stored: dict[str, Any], job: Job) -> dict[str, Any]:
    """`stored`, with the job's seed and its settings for speed, logging and stopping."""
    config = copy.deepcopy(stored)
    for key, value in flatten(job.config).items():
        if key == "seed" or not mark_of(key).changes_result:
            put(config, key, value)
    return config
