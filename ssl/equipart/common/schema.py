"""The settings that every run has: their types, and what a change to each one means. Free of torch.

`conf/config.yaml` explains each key and holds today's defaults. The values here are for stored configs that lack a
key, so they give the behaviour from before the key existed, and never change. A key without a mark is FIXED.
"""

from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Annotated, Any, Literal

from equipart.arguments import Count, Fraction, Natural, NonNegative, Positive, Several
from equipart.errors import InputError
from equipart.run_files import flatten

PrecisionName = Literal["auto", "bf16", "fp16", "fp32", "fp64"]


@dataclass(frozen=True)
class Mark:
    """Resuming, sweeps and TensorBoard's HParams all read this."""

    changes_result: bool  # if only by rounding
    on_resume: Literal["fixed", "kept", "reset"]  # A kept value may be typed anew; a reset one must be.


FIXED = Mark(changes_result=True, on_resume="fixed")
ADJUSTABLE = Mark(changes_result=True, on_resume="kept")
RANK_LAYOUT = Mark(changes_result=True, on_resume="reset")
INCIDENTAL = Mark(changes_result=False, on_resume="kept")
PER_LAUNCH = Mark(changes_result=False, on_resume="reset")


@dataclass(frozen=True)
class TrainSettings:
    epochs: Count = 100
    batch_size: Several = 256
    drop_last: bool = True
    micro_batch_size: Annotated[Several | None, ADJUSTABLE] = None
    precision: Annotated[PrecisionName, ADJUSTABLE] = "auto"
    device: Annotated[Literal["auto", "cpu", "cuda"], PER_LAUNCH] = "auto"
    compile: Annotated[bool, PER_LAUNCH] = False
    cuda_graphs: Annotated[bool, PER_LAUNCH] = False
    workers: Annotated[Natural | None, PER_LAUNCH] = None
    profile: Annotated[bool, PER_LAUNCH] = False
    max_steps: Annotated[Count | None, PER_LAUNCH] = None
    max_minutes: Annotated[Positive | None, PER_LAUNCH] = None
    collapse_patience: Annotated[Count | None, PER_LAUNCH] = None
    timeout_minutes: Annotated[Positive, PER_LAUNCH] = 30
    log_every: Annotated[Count, INCIDENTAL] = 20
    checkpoint_every: Annotated[Count | None, INCIDENTAL] = None
    checkpoint_minutes: Annotated[Positive | None, INCIDENTAL] = 10
    keep_checkpoints: Annotated[Count, INCIDENTAL] = 2

    def __post_init__(self) -> None:
        if self.cuda_graphs and not self.compile:
            raise InputError("train.cuda_graphs needs train.compile=true")
        if self.cuda_graphs and self.micro_batch_size is not None:
            raise InputError("train.cuda_graphs cannot be combined with train.micro_batch_size")


@dataclass(frozen=True)
class OptimSettings:
    name: Literal["adamw", "lars", "sgd", "muon"] = "adamw"
    lr: NonNegative = 0.001
    final_lr_fraction: Fraction = 0.001
    encoder_lr_factor: NonNegative = 1.0
    frozen_fraction: Fraction = 0.0
    frozen_batch_norm: bool = False
    warmup_epochs: NonNegative = 1
    weight_decay: NonNegative = 0.01
    final_weight_decay: NonNegative | None = None
    exempt_biases_and_norms: bool = True
    momentum: Fraction = 0.9
    trust: Positive = 0.001
    trust_clip: bool = False
    grad_clip: Positive | None = None


@dataclass(frozen=True)
class EvalSettings:
    every: Annotated[Natural | None, INCIDENTAL] = None
    cluster_on: Annotated[Literal["head", "encoder"], ADJUSTABLE] = "head"
    cluster_method: Annotated[Literal["kmeans", "neighbours", "auto"], ADJUSTABLE] = "kmeans"
    size_factor: Annotated[Positive, ADJUSTABLE] = 1.0
    kmeans_restarts: Annotated[Count, ADJUSTABLE] = 10
    knn_k: Annotated[Count, ADJUSTABLE] = 20
    knn_temperature: Annotated[Positive, ADJUSTABLE] = 0.1
    linear_probe: Annotated[bool, ADJUSTABLE] = False


@dataclass(frozen=True)
class ParallelSettings:
    spatial: Annotated[Count, RANK_LAYOUT] = 1
    exchanger: Annotated[Literal["send_recv", "all_gather", "peer_memory"], RANK_LAYOUT] = "send_recv"


@dataclass(frozen=True)
class FitSettings:
    """A preset's rules for following the data. They are applied once, and are not stored with a run."""

    keys: list[str]  # those that nobody has set, and the rules may change
    view_size: list[Count] | None = None
    steps_per_epoch: Count | None = None
    images_per_prototype: Count | None = None
    images: Count | None = None
    rate_with_batch_norm: Positive | None = None
    rate_without_batch_norm: Positive | None = None


SECTIONS: dict[str, type[Any]] = {
    "train": TrainSettings,
    "optim": OptimSettings,
    "eval": EvalSettings,
    "parallel": ParallelSettings,
}

# The keys of data, views, encoder and method are their functions' arguments. All but these are fixed.
_MARKS = {
    "run_dir": PER_LAUNCH,
    "data.root": ADJUSTABLE,
    "data.download": PER_LAUNCH,
    "data.cache": INCIDENTAL,
    "encoder.weights": ADJUSTABLE,
} | {
    f"{name}.{field.name}": mark
    for name, section in SECTIONS.items()
    for field in fields(section)
    for mark in getattr(field.type, "__metadata__", ())
    if isinstance(mark, Mark)
}


def mark_of(key: str) -> Mark:
    """`key` is dotted, as in `train.epochs`."""
    return _MARKS.get(key, FIXED)


def defining_settings(config: dict[str, Any], swept: Iterable[str] = ()) -> dict[str, Any]:
    """The flat settings that tell one run from another. Those that will be fitted to the data read `auto`."""
    swept = {key.lstrip("+") for key in swept}
    flat = flatten(config)
    flat |= dict.fromkeys(flat.pop("fit.keys", []), "auto")
    return {key: value for key, value in flat.items() if mark_of(key).changes_result or key in swept}
