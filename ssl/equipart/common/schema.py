"""The settings common to all runs: their types, and what changing each one means. Does not import torch.

`conf/config.yaml` explains each key and holds the defaults for new runs. The defaults here fill in keys that a stored
config lacks: they give the behaviour from before the key existed, and must never change. An unmarked key is FIXED.
"""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, fields
from typing import Annotated, Any, Literal

from equipart.common.nested import flatten
from equipart.common.validation import Count, Fraction, Natural, NonNegative, Positive, Several
from equipart.errors import InputError

PrecisionName = Literal["auto", "bf16", "fp16", "fp32", "fp64"]


@dataclass(frozen=True)
class Mark:
    """How resuming, sweeps and TensorBoard's HParams treat a setting."""

    changes_result: bool  # even if only by rounding
    # fixed: cannot change. kept: the stored value, unless overridden. reset: the default, unless overridden.
    on_resume: Literal["fixed", "kept", "reset"]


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
    shuffle: Annotated[Literal["auto", "all", "blocks"], ADJUSTABLE] = "auto"
    shuffle_window: Annotated[Count | None, ADJUSTABLE] = None
    micro_batch_size: Annotated[Several | None, ADJUSTABLE] = None
    cache_images: Annotated[bool, ADJUSTABLE] = False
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
    activation_checkpointing: Annotated[bool, INCIDENTAL] = False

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
    betas: list[Fraction] | None = None
    layer_decay: Fraction = 1.0
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    first_lr_fraction: Fraction = 0.0
    _target_: str | None = None
    arguments: dict[str, Any] = field(default_factory=dict)  # for `_target_`; in a config, keys beside the others

    def __post_init__(self) -> None:
        if self.betas is not None and (len(self.betas) != 2 or max(self.betas) >= 1):
            raise InputError(f"optim.betas must be two numbers below 1, such as [0.9,0.95], not {self.betas}")
        if self.betas is not None and self._target_ is None and self.name in ("lars", "sgd"):
            raise InputError(f"optim.betas is for adamw and muon; {self.name} has optim.momentum")

    def adamw_betas(self, default_first: float = 0.9) -> tuple[float, float]:
        first, second = self.betas or (default_first, 0.999)
        return float(first), float(second)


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
    split: Annotated[str | None, ADJUSTABLE] = None  # None prefers the test split
    frozen_encoder: Annotated[str | None, ADJUSTABLE] = None

    @property
    def fits_as_cluster_does(self) -> bool:
        return self.cluster_method != "kmeans" or self.frozen_encoder is not None


@dataclass(frozen=True)
class ParallelSettings:
    spatial: Annotated[Count, RANK_LAYOUT] = 1
    exchanger: Annotated[Literal["send_recv", "all_gather", "peer_memory"], RANK_LAYOUT] = "send_recv"
    batch_norm_ranks: Annotated[Count | None, ADJUSTABLE] = None
    shard: Annotated[bool, ADJUSTABLE] = False

    def __post_init__(self) -> None:
        if self.batch_norm_ranks is not None and self.spatial > 1:
            raise InputError("parallel.batch_norm_ranks cannot be combined with parallel.spatial")
        if self.shard and self.spatial > 1:
            raise InputError("parallel.shard cannot be combined with parallel.spatial")


@dataclass(frozen=True)
class FitSettings:
    """A preset's rules for adapting settings to the data. Applied once, and not stored with the run."""

    keys: list[str]  # the keys left at their defaults, which the rules may change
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


def section_values(section: Any) -> dict[str, Any]:
    """One of the `SECTIONS`, as a config has it."""
    values = asdict(section)
    arguments = values.pop("arguments", {})
    return values | arguments


def _collect_marks() -> dict[str, Mark]:
    # The keys under data, views, encoder and method are function arguments. All but these are FIXED.
    marks = {
        "run_dir": PER_LAUNCH,
        "init_from": ADJUSTABLE,
        "data.root": ADJUSTABLE,
        "data.image_root": ADJUSTABLE,
        "data.download": PER_LAUNCH,
        "data.cache": INCIDENTAL,
        "encoder.weights": ADJUSTABLE,
        "method.teacher": ADJUSTABLE,  # It may move. A checkpoint has the checksum of its weights.
    }
    for name, section in SECTIONS.items():
        for setting in fields(section):
            for annotation in getattr(setting.type, "__metadata__", ()):
                if isinstance(annotation, Mark):
                    marks[f"{name}.{setting.name}"] = annotation
    return marks


_MARKS = _collect_marks()


def mark_of(key: str) -> Mark:
    """The mark of a dotted key, such as `train.epochs`."""
    if key.startswith("logger."):
        return INCIDENTAL
    return _MARKS.get(key, FIXED)


def defining_settings(config: dict[str, Any], swept: Iterable[str] = ()) -> dict[str, Any]:
    """The settings that identify a run, by dotted key. Those still to be fitted to the data are `auto`."""
    swept = {key.lstrip("+") for key in swept}
    flat = flatten(config)
    fitted = flat.pop("fit.keys", [])
    if isinstance(fitted, list):  # A stored file may hold anything.
        flat |= dict.fromkeys(map(str, fitted), "auto")
    return {key: value for key, value in flat.items() if mark_of(key).changes_result or key in swept}
