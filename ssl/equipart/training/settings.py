"""A run's settings, typed and checked. `conf/config.yaml` holds the defaults and explains each key."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from equipart.arguments import Natural, Several
from equipart.methods import Method, Setup
from equipart.models import Encoder
from equipart.schema import EvalSettings, FitSettings, OptimSettings, ParallelSettings, TrainSettings
from equipart.training.request import Request
from equipart_data import Crop, Source


@dataclass(frozen=True)
class Settings:
    run_dir: str | None
    seed: Natural
    clusters: Several | None
    data: Callable[[], Source]
    views: list[Crop]  # the global ones first
    encoder: Callable[..., Encoder]  # takes size= and channels=
    method: Callable[[Encoder, Setup], Method]
    optim: OptimSettings
    train: TrainSettings
    eval: EvalSettings
    parallel: ParallelSettings
    config: dict[str, Any]  # all of the above as plain values, to store and to compare
    request: Request
    fit: FitSettings | None = None  # None once the settings have been fitted to the data
