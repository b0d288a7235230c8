"""The largest sizes that a run accepts, and which settings to lower when a smaller one runs out of memory."""

from fnmatch import fnmatchcase
from typing import Any

from equipart.common.nested import flatten
from equipart.common.validation import check_limit

# Far above any recipe: they catch a slip of the keyboard before it costs memory or hours.
_LIMITS = {
    "method.prototypes": 4_000_000,
    "method.queue_length": 100_000_000,
    "method.dim": 1_000_000,
    "method.hidden_dim": 1_000_000,
    "method.heads": 1_000,
    "method.*_iters": 1_000_000,
    "*.kmeans_restarts": 10_000,
    "views.*.size": 32_768,
    "views.*.count": 1_000,
    "eval.size_factor": 100,
    "train.workers": 1_000,
}
_MODEL_KEYS = ("method.prototypes", "method.queue_length", "method.dim", "method.hidden_dim")


def check_limits(config: dict[str, Any]) -> None:
    for key, value in flatten(config).items():
        for pattern, limit in _LIMITS.items():
            if fnmatchcase(key, pattern) and isinstance(value, int | float):
                check_limit(key, value, limit)


def advice_for_encoder(config: dict[str, Any]) -> str:
    sizes = _list_values(config, "encoder.widths", "encoder.grid", *_view_size_keys(config))
    return f"choose a smaller encoder, or lower {sizes}"


def advice_for_method(config: dict[str, Any]) -> str:
    sizes = _list_values(config, *_MODEL_KEYS) or "the method's sizes"
    return f"lower {sizes}"


def advice_for_step(config: dict[str, Any]) -> str:
    at_a_time = config["train"].get("micro_batch_size") or config["train"].get("batch_size")
    sizes = _list_values(config, "train.batch_size", *_view_size_keys(config), "method.prototypes")
    return f"set train.micro_batch_size below {at_a_time}, or in a new run lower {sizes}"


def advice_for_embedding(config: dict[str, Any]) -> str:
    return f"use more ranks, or lower {_list_values(config, 'eval.size_factor', 'train.workers')}"


def advice_for_clustering(clusters: int) -> str:
    return f"use more ranks, or in a new run ask for fewer than clusters={clusters}"


def _view_size_keys(config: dict[str, Any]) -> list[str]:
    return [f"views.{name}.size" for name, crop in config["views"].items() if crop.get("count", 1)]


def _list_values(config: dict[str, Any], *keys: str) -> str:
    """Such as `a=1 or b=2`, of those `keys` that are in use."""
    values = flatten(config)
    return " or ".join(f"{key}={values[key]}" for key in keys if values.get(key))
