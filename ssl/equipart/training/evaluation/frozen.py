"""`eval.frozen_encoder`: a run's clusters are those of `equipart cluster`, unless its own features add to them."""

from dataclasses import asdict, replace
from typing import Any

from equipart.clusters.features import Features
from equipart.clusters.model import ClusterModel, unfitted_model
from equipart.evaluation.gain import gain_over_frozen
from equipart.training.evaluation.scoring import make_scorer
from equipart.training.run import Run


def compare_with_frozen(run: Run, features: Features, model: ClusterModel, scores: dict[str, float]) -> dict[str, Any]:
    """The fields to add to the summary. `model` was fitted to the joined `features`, and has `scores`. Collective."""
    assert run.frozen is not None
    frozen_dim = run.frozen.dim
    is_used = model.blend is None or model.blend.spans[-1].stop > frozen_dim
    initial: dict[str, float] = {}
    if scores:
        with run.stop_request.honoured():
            frozen_features = replace(features, values=features.values[:, :frozen_dim])
            scorer = make_scorer(run)
            if is_used:
                _, initial = scorer.cluster_and_score(unfitted_model(None, None), frozen_features, linear_probe=False)
            else:  # The clusters are the same.
                initial = {name: score for name, score in scores.items() if name != "linear"}
                initial |= scorer.classifier_scores(frozen_features, linear_probe=False)
    fields = {"gain": asdict(gain_over_frozen(is_used, initial, scores))}
    return fields | {"initial": initial} if initial else fields
