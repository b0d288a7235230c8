"""A run's settings, typed and validated. `conf/config.yaml` holds the defaults and explains each key."""

import copy
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from equipart.common.run_files import flatten, put
from equipart.common.schema import (
    SECTIONS,
    EvalSettings,
    FitSettings,
    OptimSettings,
    ParallelSettings,
    TrainSettings,
    section_values,
)
from equipart.common.validation import Natural, Several
from equipart.errors import InputError
from equipart.methods import Method, Setup
from equipart.models import Encoder
from equipart.training.config.components import Bound, build_crops
from equipart.training.config.request import Request
from equipart.training.trackers.tracker import Tracker
from equipart_data import Crop, Source
from equipart_data.augment.views import Augmentation

COMPONENTS = ("data", "encoder", "method", "augment", "logger")  # the fields that are constructors


@dataclass(frozen=True)
class Settings:
    """The typed fields hold the values, and `config` and `request` follow them, also after `dataclasses.replace`.

    The exception is a constructor that was not made from a config: a config has no way to name it.
    """

    run_dir: str | None
    seed: Natural
    clusters: Several | None
    data: Callable[[], Source]
    views: list[Crop]  # global views first
    encoder: Callable[..., Encoder]  # takes size= and channels=
    method: Callable[[Encoder, Setup], Method]
    optim: OptimSettings
    train: TrainSettings
    eval: EvalSettings
    parallel: ParallelSettings
    config: dict[str, Any]  # all of the above as plain values, to store and to compare
    request: Request
    fit: FitSettings | None = None  # None once the settings have been fitted to the data
    augment: Callable[[], Augmentation] | None = None
    init_from: str | None = None
    logger: Callable[[], Tracker] | None = None

    def __post_init__(self) -> None:
        if self.parallel.shard and self.train.cuda_graphs:
            raise InputError("parallel.shard cannot be combined with train.cuda_graphs")
        if self.parallel.shard and self.optim._target_ is not None:
            raise InputError("parallel.shard needs a built-in optimiser, since optim._target_ may need whole weights")
        for name in ("run_dir", "init_from"):
            if (path := getattr(self, name)) is not None:
                object.__setattr__(self, name, str(Path(path).expanduser().absolute()))
        changes = self._changes()
        if not changes:
            return
        # A replaced value counts as typed: it is not fitted to the data, and a stored run must agree with it.
        keys = frozenset(flatten(changes))
        request = replace(self.request, config=_changed(self.request.config, changes), keys=self.request.keys | keys)
        object.__setattr__(self, "request", request)
        object.__setattr__(self, "config", _changed(self.config, changes))
        if self.fit is not None:
            object.__setattr__(self, "fit", replace(self.fit, keys=self.config["fit"]["keys"]))

    def _changes(self) -> dict[str, Any]:
        """The values that differ from those in `config`, by dotted key."""
        config = self.config
        changes: dict[str, Any] = {}
        for name in ("run_dir", "seed", "clusters", "init_from"):
            if getattr(self, name) != config.get(name):
                changes[name] = getattr(self, name)
        for name, section in SECTIONS.items():
            stated = section_values(section()) | config[name]
            for key, value in section_values(getattr(self, name)).items():
                if key not in stated or value != stated[key]:
                    changes[f"{name}.{key}"] = value
        for name in COMPONENTS:
            constructor = getattr(self, name)
            if isinstance(constructor, Bound) and constructor.node != config.get(name):
                changes[name] = constructor.node
        if self.views != build_crops(config["views"]):
            changes["views"] = {f"view_{number}": asdict(crop) for number, crop in enumerate(self.views)}
        return changes


def _changed(config: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """A copy of `config` with the `changes`, which are then no longer to be fitted to the data."""
    config = copy.deepcopy(config)
    for key, value in changes.items():
        put(config, key, copy.deepcopy(value))
    if "fit" in config:
        to_fit = config["fit"]["keys"]
        config["fit"]["keys"] = [key for key in to_fit if key not in changes and key.split(".")[0] not in changes]
    return config
