"""Self-supervised clustering of images, on any number of ranks. docs/python.md lists the interface."""

import importlib
from typing import Any

__all__ = ["Clusterer", "TrainResult", "train"]

# Imported on first use, so that the `equipart` command starts without torch.
_MODULES = {
    "Clusterer": "equipart.clusters.commands.estimator",
    "TrainResult": "equipart.training.train_result",
    "train": "equipart.training.python_interface",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
