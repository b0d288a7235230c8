"""Whether training improved on the weights that it started from."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from equipart.assign import spherical_kmeans
from equipart.evaluation.classifiers import knn_accuracy

MIN_IMAGES = 200  # for `support`

_MIN_SUPPORT = 0.86  # docs/measurements.md has the runs that this was checked on.
_CLUSTERS = 10
_ITERS = 30
_RESTARTS = 10


@dataclass(frozen=True)
class Gain:
    outcome: Literal["better", "level", "worse", "kept", "drifted", "joined"]  # the last three without labels
    words: str


def gain_by_labels(start: Mapping[str, float], end: Mapping[str, float], images: int) -> Gain:
    """Worse if kNN or NMI on these labelled `images` fell beyond noise, whatever the other did."""
    names = [name for name in ("knn", "nmi") if name in start and name in end]
    margins = {name: _margin(name, (start[name] + end[name]) / 2, images) for name in names}
    figures = ", ".join(f"{name} from {start[name]:.3f} to {end[name]:.3f}" for name in names)
    if any(end[name] < start[name] - margins[name] for name in names):
        return Gain("worse", f"training made the encoder worse: {figures}")
    if any(end[name] > start[name] + margins[name] for name in names):
        return Gain("better", f"training improved on the encoder's start: {figures}")
    return Gain("level", f"{images:,} labelled images show no change in the encoder beyond noise: {figures}")


def _margin(name: str, score: float, images: int) -> float:
    """What another seed changes, plus about two standard errors of a difference between two such scores."""
    if name == "nmi":
        return 0.02 + 1.5 / math.sqrt(images)
    return max(0.005, 1 / images) + 2 * math.sqrt(2 * score * (1 - score) / images)


def gain_by_support(figure: float) -> Gain:
    """`figure` is from `support`."""
    measured = f"(support {figure:.2f}, where under {_MIN_SUPPORT} is a warning)"
    if figure < _MIN_SUPPORT:
        return Gain(
            "drifted",
            f"training may have made the encoder worse: its start hardly sees the groups it formed {measured}",
        )
    return Gain("kept", f"there is no sign that training harmed the encoder {measured}; only labels can show a gain")


def gain_over_frozen(is_used: bool, frozen: Mapping[str, float], joined: Mapping[str, float]) -> Gain:
    """`is_used` says whether the clusters use the trained features. The scores are empty without labels."""
    if not is_used:
        return Gain("kept", "the trained features were not shown to help, so the clusters are the frozen encoder's")
    words = (
        "the clusters use the trained features too, as all feature spaces agree more on those than on the frozen ones"
    )
    if not joined:
        return Gain("joined", f"{words}; only labels can show a gain")
    return Gain("joined", f"{words}; against the labels, acc went from {frozen['acc']:.3f} to {joined['acc']:.3f}")


def support(start: Tensor, end: Tensor, *, seed: int) -> float:
    """How well the starting features tell the final clusters apart, as a fraction of how well they tell their own.

    `start` and `end` are the encoder's features [N, D] of the same images. Useful training sharpens groups that
    the start already sees. Harmful training forms groups by traits that the start had learnt to ignore.
    """

    def accuracy_on_clusters_of(features: Tensor) -> float:
        _, clusters, _ = spherical_kmeans(features, _CLUSTERS, _ITERS, seed=seed, restarts=_RESTARTS)
        return knn_accuracy((start, clusters.long()))

    return accuracy_on_clusters_of(end) / accuracy_on_clusters_of(start)
