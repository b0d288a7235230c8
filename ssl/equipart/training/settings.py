"""A run's settings, typed and checked. `conf/config.yaml` holds the defaults and explains each key."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from equipart.arguments import Count, Fraction, Natural, NonNegative, Positive, Several
from equipart.devices import PrecisionName
from equipart.errors import InputError
from equipart.methods import Method, Setup
from equipart.models import Encoder
from equipart_data import Crop, Source


@dataclass(frozen=True)
class TrainSettings:
    epochs: Count
    batch_size: Several
    drop_last: bool
    micro_batch_size: Several | None
    precision: PrecisionName
    device: Literal["auto", "cpu", "cuda"]
    compile: bool
    cuda_graphs: bool
    workers: Natural | None
    profile: bool
    max_steps: Count | None
    max_minutes: Positive | None
    collapse_patience: Count | None
    timeout_minutes: Positive
    log_every: Count
    checkpoint_every: Count | None
    checkpoint_minutes: Positive | None
    keep_checkpoints: Count

    def __post_init__(self) -> None:
        if self.cuda_graphs and not self.compile:
            raise InputError("train.cuda_graphs needs train.compile=true")
        if self.cuda_graphs and self.micro_batch_size is not None:
            raise InputError("train.cuda_graphs cannot be combined with train.micro_batch_size")


@dataclass(frozen=True)
class OptimSettings:
    name: Literal["adamw", "lars", "sgd"]
    lr: NonNegative
    final_lr_fraction: Fraction
    encoder_lr_factor: NonNegative
    warmup_epochs: NonNegative
    weight_decay: NonNegative
    final_weight_decay: NonNegative | None
    exempt_biases_and_norms: bool
    momentum: Fraction
    trust: Positive
    trust_clip: bool
    grad_clip: Positive | None


@dataclass(frozen=True)
class EvalSettings:
    every: Natural | None
    cluster_on: Literal["head", "encoder"]
    kmeans_restarts: Count
    knn_k: Count
    knn_temperature: Positive
    linear_probe: bool


@dataclass(frozen=True)
class ParallelSettings:
    spatial: Count
    exchanger: Literal["send_recv", "all_gather", "peer_memory"]


@dataclass(frozen=True)
class Settings:
    run_dir: str | None
    seed: Natural
    clusters: Several | None
    data: Callable[[], Source]
    views: list[Crop]
    encoder: Callable[..., Encoder]  # takes size= and channels=
    method: Callable[[Encoder, Setup], Method]
    optim: OptimSettings
    train: TrainSettings
    eval: EvalSettings
    parallel: ParallelSettings
    config: dict[str, Any]  # all of the above as plain values, to store and to compare
