"""What `equipart.train` returns."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from PIL import Image

from equipart.clusters.embed import Features, collect, embed
from equipart.clusters.folder.output import CLUSTERS_FILE
from equipart.clusters.folder.tables import read_clusters, safe_id
from equipart.clusters.inputs import Inputs, check_mostly_readable, decoder_from, images_for, load_source
from equipart.clusters.model import ClusterModel
from equipart.clusters.normalisation import check_bands
from equipart.clusters.stored_levels import find_misfits, reading_for_model
from equipart.common.console import warn
from equipart.common.precision import Precision
from equipart.distributed import generalized_all_gather, initialize
from equipart.errors import InputError
from equipart.models import Encoder
from equipart_data import Source, open_source
from equipart_data.decoding.decoder import Decoder
from equipart_data.sources.python import as_source, is_array, to_numpy


@dataclass(frozen=True, eq=False)
class TrainResult:
    """A run's outcome. A run that was stopped before its final clustering has only `run_dir` and `summary`.

    Attributes:
        run_dir: The run's folder.
        summary: The content of its `summary.json`.
    """

    run_dir: Path
    summary: dict[str, Any] = field(repr=False)
    _model: ClusterModel | None = field(default=None, repr=False)
    _labels: np.ndarray | None = field(default=None, repr=False)

    @classmethod
    def open(cls, run_dir: Path, summary: dict[str, Any], source: Source, device: str) -> Self:
        """Read the results of the run in `run_dir`, which was trained on `source`, onto `device`."""
        if "clusters" not in summary:
            return cls(run_dir, summary)
        model = ClusterModel.load(run_dir).to(initialize(device=device))
        clusters = dict(read_clusters(run_dir / CLUSTERS_FILE))
        labels = np.array([clusters.get(safe_id(name), -1) for name in source.splits["train"].images.ids])
        return cls(run_dir, summary, model, labels)

    @property
    def labels(self) -> np.ndarray:
        """The cluster [N] of each training image, in the data's order, with -1 for one that was skipped."""
        if self._labels is None:
            raise self._unfinished()
        return self._labels

    @property
    def encoder(self) -> Encoder:
        """The trained encoder, in evaluation mode."""
        encoder = self._finished_model().encoder
        assert encoder is not None
        return encoder

    def embed(self, images: Any) -> np.ndarray:
        """Compute the encoder's features.

        Args:
            images: One image, or any `data` that `equipart.train` takes. Several splits are joined, with train first.

        Returns:
            float32 [N, D], with a row of NaN for an image that was skipped.
        """
        features, count = self._features(images)
        return _gather_rows(features.rows, features.values.cpu().numpy(), count, np.nan)

    def predict(self, images: Any) -> np.ndarray:
        """Give images the run's cluster numbers.

        Args:
            images: As for `embed`.

        Returns:
            The clusters [N], with -1 for an image that was skipped.
        """
        features, count = self._features(images)
        clusters, _ = self._finished_model().assign(features.values)
        return _gather_rows(features.rows, clusters.cpu().numpy(), count, -1)

    def _features(self, images: Any) -> tuple[Features, int]:
        """This rank's shard of the features, and the number of images."""
        model = self._finished_model()
        reading = reading_for_model(model.reading)
        if isinstance(images, str | os.PathLike):
            source = load_source(lambda: open_source(os.fspath(images), **reading))
        else:
            if is_array(images) and images.ndim == 3:
                images = images_for(to_numpy(images), reading)
            source = as_source([images] if isinstance(images, Image.Image) else images, _decoder_for(reading))
        inputs = Inputs.from_source(source)
        check_bands(self.encoder, inputs.images["train"])
        find_misfits(inputs)
        precision = Precision(model.centroids.device, torch.float32)
        features = collect(embed(self.encoder.eval(), inputs, np.arange(len(inputs)), precision), len(inputs))
        failures = sorted(failure for part in generalized_all_gather(features.failures) for failure in part)
        check_mostly_readable(inputs.ids, failures, len(inputs))
        if failures:
            row, reason = failures[0]
            warn(f"{len(failures):,} images were skipped; the first is {inputs.ids[row]}: {reason}")
        return features, len(inputs)

    def _finished_model(self) -> ClusterModel:
        if self._model is None:
            raise self._unfinished()
        return self._model

    def _unfinished(self) -> InputError:
        return InputError(
            f"the run was stopped by {self.summary.get('stopped_by')} before its final clustering; "
            f"call train again with run_dir={self.run_dir} to resume it"
        )


def _decoder_for(reading: dict[str, Any]) -> Decoder:
    """A model that was trained on an array knows only its number of channels."""
    if reading.get("bands") is None and reading.get("channels", 3) not in (1, 3):
        return Decoder(bands="all")
    return decoder_from(reading)


def _gather_rows(rows: np.ndarray, values: np.ndarray, count: int, missing: float) -> np.ndarray:
    """[count, ...] from each rank's `values` [n, ...] at its `rows` [n]. Collective."""
    whole = np.full((count, *values.shape[1:]), missing, values.dtype)
    for their_rows, their_values in generalized_all_gather((rows, values)):
        whole[their_rows] = their_values
    return whole
