"""What `equipart.train` returns."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np

from equipart.clusters.commands.predict import Predictor, check_value_range, name_first_skipped
from equipart.clusters.embed import collect
from equipart.clusters.folder.tables import CLUSTERS_FILE, read_clusters, safe_id
from equipart.clusters.inputs import InMemory, Inputs, check_mostly_readable
from equipart.distributed import broadcast_object, generalized_all_gather, initialize
from equipart.distributed.sources import load_source
from equipart.errors import InputError
from equipart.models import Encoder
from equipart_data import Source


@dataclass(frozen=True, eq=False)
class TrainResult:
    """A run's outcome. A run that was stopped before its final clustering has only `run_dir` and `summary`.

    Attributes:
        run_dir: The run's folder.
        summary: The content of its `summary.json`.
    """

    run_dir: Path
    summary: dict[str, Any] = field(repr=False)
    _predictor: Predictor | None = field(default=None, repr=False)
    _labels: np.ndarray | None = field(default=None, repr=False)

    @classmethod
    def open(cls, run_dir: Path, summary: dict[str, Any], data: Callable[[], Source], device: str) -> Self:
        """Read the results of the run in `run_dir`, which was trained on what `data` opens, onto `device`."""
        if "clusters" not in summary:
            return cls(run_dir, summary)
        predictor = Predictor.load(run_dir, initialize(device=device))
        clusters = dict(read_clusters(run_dir / CLUSTERS_FILE))
        labels = np.array([clusters.get(safe_id(name), -1) for name in load_source(data).splits["train"].images.ids])
        return cls(run_dir, summary, predictor, labels)

    @property
    def labels(self) -> np.ndarray:
        """The cluster [N] of each training image, in the data's order, with -1 for one that was skipped."""
        if self._labels is None:
            raise self._unfinished()
        return self._labels

    @property
    def encoder(self) -> Encoder:
        """The trained encoder, in evaluation mode."""
        encoder = self._finished().model.encoder
        assert encoder is not None
        return encoder

    def embed(self, images: Any) -> np.ndarray:
        """Compute the encoder's features.

        Args:
            images: One image, or any `data` that `equipart.train` takes. Several splits are joined, with train first.

        Returns:
            float32 [N, D], with a row of NaN for an image that was skipped.
        """
        inputs = self._open(images)
        mine = collect(self._finished().embed(inputs), len(inputs))
        features = np.full((len(inputs), mine.values.shape[1]), np.nan, np.float32)
        failures = []
        for rows, values, unusable in generalized_all_gather((mine.rows, mine.values.cpu().numpy(), mine.failures)):
            features[rows] = values
            failures += unusable
        check_mostly_readable(inputs.ids, failures, len(inputs))
        name_first_skipped(inputs.list_skipped(sorted(failures)), inputs.noun)
        return features

    def predict(self, images: Any) -> np.ndarray:
        """Give images the run's cluster numbers.

        Args:
            images: As for `embed`.

        Returns:
            The clusters [N], with -1 for an image that was skipped.
        """
        result = self._finished().assign(self._open(images))
        name_first_skipped(result.skipped, result.inputs.noun)
        clusters = np.full(len(result.inputs), -1)
        clusters[result.rows] = result.assignments.clusters.numpy()
        return broadcast_object(clusters)

    def _open(self, images: Any) -> Inputs:
        origin = os.fspath(images) if isinstance(images, str | os.PathLike) else InMemory(images)
        inputs = self._finished().open(origin)
        check_value_range(inputs)
        return inputs

    def _finished(self) -> Predictor:
        if self._predictor is None:
            raise self._unfinished()
        return self._predictor

    def _unfinished(self) -> InputError:
        return InputError(
            f"the run was stopped by {self.summary.get('stopped_by')} before its final clustering; "
            f"call train again with run_dir={self.run_dir} to resume it"
        )
