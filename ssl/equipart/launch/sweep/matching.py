"""Matches jobs to the runs already in a sweep's folder, by their explicit settings and not by the defaults."""

import copy
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from equipart.common.run_files import flatten, put
from equipart.common.schema import defining_settings, mark_of
from equipart.launch.sweep.jobs import Job
from equipart.training.config.request import GROUPS, Request
from equipart.training.config.resume import completed, makes_same_choices
from equipart.training.config.stored_names import check_stored_config


def place_jobs(sweep_dir: Path, jobs: Sequence[Job], earlier: Mapping[Path, Job]) -> dict[Path, Job]:
    """Assign each job a folder. A job that repeats an earlier run, or adds a seed to it, inherits its settings."""
    runs = {run_dir: _RunIdentity(job) for run_dir, job in earlier.items()}
    placed: dict[Path, Job] = {}
    for job in jobs:
        identity = _RunIdentity(job)
        matches = [run_dir for run_dir, run in runs.items() if identity.matches(run)]
        matches.sort(key=lambda run_dir: runs[run_dir].settings != identity.settings)  # exact matches first
        same_seed = [run_dir for run_dir in matches if runs[run_dir].seed == identity.seed and run_dir not in placed]
        if matches:
            best = same_seed[0] if same_seed else matches[0]
            inherited = _inherit_config(earlier[best].config, job)
            check_stored_config(inherited, best, asked=job.config)
            job.config = inherited
        run_dir = same_seed[0] if same_seed else sweep_dir / job.folder_name
        placed[run_dir] = job
    return placed


class _RunIdentity:
    def __init__(self, job: Job) -> None:
        self.config = job.config
        self.settings = defining_settings(completed(job.config), job.swept)
        self.seed = self.settings.pop("seed", None)
        # A job.json of format 1 may have only the overrides, without `asked` and `choices`.
        overrides = {key.lstrip("+~"): value for key, value in job.overrides.items()}
        explicit = set(overrides if job.asked is None else job.asked)
        self.keys = explicit - set(GROUPS)
        self.groups = frozenset(explicit & set(GROUPS))
        if job.choices:
            self.choices = job.choices
        else:
            self.choices = {"experiment": None, "optim": None} | {key: overrides[key] for key in self.groups}

    def matches(self, earlier: "_RunIdentity") -> bool:
        """Whether the two runs agree on every setting that is explicit in either, apart from the seed."""
        if self.settings == earlier.settings:
            return True
        if any(self._value(key) != earlier._value(key) for key in self.keys | earlier.keys):
            return False
        request = Request(self.config, frozenset(self.keys), self.groups | earlier.groups, dict(self.choices))
        return makes_same_choices(earlier.config, earlier.choices, request)

    def _value(self, key: str) -> Any:
        """The value of `key`. If it names a whole view, as in `~views.small`, all of that view's settings."""
        is_whole_view = key.startswith("views.") and key.count(".") == 1
        if key in self.settings or not is_whole_view:
            return self.settings.get(key)
        return {name: value for name, value in self.settings.items() if name.startswith(f"{key}.")}


def _inherit_config(stored: dict[str, Any], job: Job) -> dict[str, Any]:
    """`stored`, with the job's seed and its settings for speed, logging and stopping."""
    config = copy.deepcopy(stored)
    config.pop("logger", None)  # Its arguments may be for another class than the job's.
    for key, value in flatten(job.config).items():
        if key == "seed" or not mark_of(key).changes_result:
            put(config, key, value)
    return config
